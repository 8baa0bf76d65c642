/* Arithmetic on single numbers, for the processor and for the GPU alike. */
#ifndef COLLECTIVES_SCALAR_H
#define COLLECTIVES_SCALAR_H

#include <convoy/types.h>
#include <string.h>

#ifdef __CUDACC__
#define SCALAR static __device__ __forceinline__
#else
#define SCALAR static inline __attribute__((always_inline))
#endif

__extension__ typedef __int128 wide_integer;

SCALAR int64_t integer_at(const void *data, convoy_dtype dtype, size_t i) {
    if (dtype == CONVOY_I64)
        return ((const int64_t *)data)[i];
    return dtype == CONVOY_I32 ? ((const int32_t *)data)[i] : ((const uint8_t *)data)[i];
}

/* The sum is wide so that a mean cannot overflow on the way. */
SCALAR int64_t integer_divide(wide_integer sum, double divisor) {
    if (divisor < 0x1p63 && divisor == (double)(int64_t)divisor)
        return (int64_t)(sum / (int64_t)divisor);
    double mean = (double)sum / divisor;
    return mean >= 0x1p63 ? INT64_MAX : mean <= -0x1p63 ? INT64_MIN : (int64_t)mean;
}

SCALAR uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SCALAR float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Drops the low `count` bits, rounding to nearest and ties to even. */
SCALAR uint32_t round_off_bits(uint32_t bits, int count) {
    return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

SCALAR float float_from_f16(uint32_t half) {
    uint32_t magnitude = (half & 0x7fff) << 13, finite = bits_of(float_of(magnitude) * 0x1p112F);
    return float_of((half & 0x8000) << 16 | ((half & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite));
}

SCALAR uint32_t float_to_f16(float value) {
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - 0x3f000000;
    uint32_t finite = magnitude < 0x38800000 ? subnormal : round_off_bits(magnitude - (112U << 23), 13);
    uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (bits_of(value) >> 16 & 0x8000) | (magnitude < 0x47800000 ? finite : special);
}

/* Of f32, f16 or bf16. */
SCALAR float float_at(const void *data, convoy_dtype dtype, size_t i) {
    if (dtype == CONVOY_F32)
        return ((const float *)data)[i];
    uint32_t half = ((const uint16_t *)data)[i];
    return dtype == CONVOY_F16 ? float_from_f16(half) : float_of(half << 16);
}

/* All NaNs become the same one. */
SCALAR void float_put(void *data, convoy_dtype dtype, size_t i, float value) {
    uint32_t bits = (bits_of(value) & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : bits_of(value);
    if (dtype == CONVOY_F32)
        ((float *)data)[i] = float_of(bits);
    else
        ((uint16_t *)data)[i] =
            (uint16_t)(dtype == CONVOY_F16 ? float_to_f16(float_of(bits)) : round_off_bits(bits, 16));
}

#endif

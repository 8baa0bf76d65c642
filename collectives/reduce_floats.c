/* The floating-point kernels, written once on the compiler's vector types and built once per instruction
 * set. KERNEL_NAME names the build. */
#include "collectives/reduce.h"

#include <math.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

/* Inlining with constant type, operation and length is what turns the general loop into tight ones. */
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

/* Values of any type travel as `words`: doubles for f64, floats for the rest. */

INLINE words pick(words mask, words yes, words no) {
    return (mask & yes) | (~mask & no);
}

INLINE words widen(halves narrow) {
#ifdef __AVX2__
    return (words)_mm256_cvtepu16_epi32((__m128i)narrow);
#else
    return __builtin_convertvector(narrow, words);
#endif
}

INLINE halves shorten(words wide) {
#ifdef __AVX2__
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)wide),
                                    _mm256_extracti128_si256((__m256i)wide, 1));
#else
    return __builtin_convertvector(wide, halves);
#endif
}

INLINE words from_f16(halves narrow) {
#ifdef __AVX2__
    return (words)_mm256_cvtph_ps((__m128i)narrow);
#else
    /* The fields, moved into place, are the value over 2^112: that holds for subnormals too. */
    words bits = widen(narrow), magnitude = (bits & 0x7fff) << 13;
    words finite = (words)((floats)magnitude * 0x1p112F);
    return (bits & 0x8000) << 16 | pick((words)((bits & 0x7c00) == 0x7c00), magnitude | 0x7f800000, finite);
#endif
}

/* Drops the low `count` bits, rounding to nearest and ties to even. */
INLINE words round_off(words bits, int count) {
    return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

INLINE halves to_f16(words bits) {
#ifdef __AVX2__
    return (halves)_mm256_cvtps_ph((__m256)bits, _MM_FROUND_TO_NEAREST_INT);
#else
    words magnitude = bits & 0x7fffffff, zero = {0};
    /* Floats near 0.5 are spaced like f16 subnormals, so the addition does the rounding. */
    words subnormal = (words)((floats)magnitude + 0.5F) - 0x3f000000;
    words normal = round_off(magnitude - (112U << 23), 13);
    words special = pick((words)(magnitude > 0x7f800000), zero + 0x7e00, zero + 0x7c00);
    words finite = pick((words)((floats)magnitude < 0x1p-14F), subnormal, normal);
    return shorten((bits >> 16 & 0x8000) | pick((words)((floats)magnitude < 0x1p16F), finite, special));
#endif
}

INLINE words load(const char *from, size_t bytes, convoy_dtype dtype) {
    if (dtype == CONVOY_F32 || dtype == CONVOY_F64) {
        words value = {0};
        memcpy(&value, from, bytes);
        return value;
    }
    halves narrow = {0};
    memcpy(&narrow, from, bytes);
    return dtype == CONVOY_F16 ? from_f16(narrow) : widen(narrow) << 16;
}

INLINE words is_nan(words value, convoy_dtype dtype) {
    words same = value;
    return dtype == CONVOY_F64 ? (words)((doubles)value != (doubles)same)
                               : (words)((floats)value != (floats)same);
}

INLINE void store(char *to, size_t bytes, words value, convoy_dtype dtype) {
    /* Processors differ in which NaN they pass on, so all become the same one. */
    words zero = {0}, nan = dtype == CONVOY_F64 ? (words)((doubles)zero + (double)NAN) : zero + 0x7fc00000;
    value = pick(is_nan(value, dtype), nan, value);
    if (dtype == CONVOY_F32 || dtype == CONVOY_F64) {
        memcpy(to, &value, bytes);
        return;
    }
    halves narrow = dtype == CONVOY_F16 ? to_f16(value) : shorten(round_off(value, 16));
    memcpy(to, &narrow, bytes);
}

INLINE words is_less(words a, words b, convoy_dtype dtype) {
    return dtype == CONVOY_F64 ? (words)((doubles)a < (doubles)b) : (words)((floats)a < (floats)b);
}

INLINE words combine(words a, words b, convoy_dtype dtype, convoy_reduction operation) {
    if (operation == CONVOY_MIN)
        return pick(is_less(b, a, dtype) | is_nan(b, dtype), b, a);
    if (operation == CONVOY_MAX)
        return pick(is_less(a, b, dtype) | is_nan(b, dtype), b, a);
    return dtype == CONVOY_F64 ? (words)((doubles)a + (doubles)b) : (words)((floats)a + (floats)b);
}

INLINE void reduce_vector(const struct reduction *r, size_t offset, size_t bytes, convoy_dtype dtype,
                          convoy_reduction operation) {
    words value = load((const char *)r->sources[0] + offset, bytes, dtype);
    for (size_t s = 1; s < r->source_count; s++)
        value = combine(value, load((const char *)r->sources[s] + offset, bytes, dtype), dtype, operation);
    if (operation == CONVOY_MEAN)
        value = dtype == CONVOY_F64 ? (words)((doubles)value / r->divisor)
                                    : (words)((floats)value / (float)r->divisor);
    store((char *)r->output + offset, bytes, value, dtype);
}

INLINE void reduce_all(struct reduction r, convoy_dtype dtype, convoy_reduction operation) {
    size_t element = dtype == CONVOY_F64 ? 8 : dtype == CONVOY_F32 ? 4 : 2;
    size_t stride = element == 2 ? VECTOR_BYTES / 2 : VECTOR_BYTES, total = r.count * element, offset = 0;
    for (; offset + stride <= total; offset += stride)
        reduce_vector(&r, offset, stride, dtype, operation);
    if (offset < total)
        reduce_vector(&r, offset, total - offset, dtype, operation);
}

INLINE void reduce_type(const struct reduction *r, convoy_dtype dtype) {
    if (r->operation == CONVOY_SUM)
        reduce_all(*r, dtype, CONVOY_SUM);
    else if (r->operation == CONVOY_MEAN)
        reduce_all(*r, dtype, CONVOY_MEAN);
    else if (r->operation == CONVOY_MIN)
        reduce_all(*r, dtype, CONVOY_MIN);
    else
        reduce_all(*r, dtype, CONVOY_MAX);
}

void KERNEL_NAME(const struct reduction *reduction) {
    if (reduction->dtype == CONVOY_F32)
        reduce_type(reduction, CONVOY_F32);
    else if (reduction->dtype == CONVOY_F64)
        reduce_type(reduction, CONVOY_F64);
    else if (reduction->dtype == CONVOY_F16)
        reduce_type(reduction, CONVOY_F16);
    else
        reduce_type(reduction, CONVOY_BF16);
}

/* The floating-point kernels, written once on the compiler's vector types and built once per instruction
 * set. KERNEL_NAME names the build. */
#include "collectives/reduce.h"

#include <math.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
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

INLINE words from_f16(halves narrow) {
#ifdef __AVX512F__
    return (words)_mm512_cvtph_ps((__m256i)narrow);
#elif defined(__AVX2__)
    return (words)_mm256_cvtph_ps((__m128i)narrow);
#else
    /* The fields, moved into place, are the value over 2^112: that holds for subnormals too. */
    words bits = __builtin_convertvector(narrow, words), magnitude = (bits & 0x7fff) << 13;
    words finite = (words)((floats)magnitude * 0x1p112F);
    return (bits & 0x8000) << 16 | pick((words)((bits & 0x7c00) == 0x7c00), magnitude | 0x7f800000, finite);
#endif
}

/* Drops the low `count` bits, rounding to nearest and ties to even. */
INLINE words round_off(words bits, int count) {
    return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

INLINE halves to_f16(words bits) {
#ifdef __AVX512F__
    return (halves)_mm512_cvtps_ph((__m512)bits, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (halves)_mm256_cvtps_ph((__m256)bits, _MM_FROUND_TO_NEAREST_INT);
#else
    words magnitude = bits & 0x7fffffff, zero = {0};
    /* Floats near 0.5 are spaced like f16 subnormals, so the addition does the rounding. */
    words subnormal = (words)((floats)magnitude + 0.5F) - 0x3f000000;
    words normal = round_off(magnitude - (112U << 23), 13);
    words special = pick((words)(magnitude > 0x7f800000), zero + 0x7e00, zero + 0x7c00);
    words finite = pick((words)((floats)magnitude < 0x1p-14F), subnormal, normal);
    words wide = (bits >> 16 & 0x8000) | pick((words)((floats)magnitude < 0x1p16F), finite, special);
    return __builtin_convertvector(wide, halves);
#endif
}

/* bf16 is the upper half of f32, so a vector of it splits into its even and its odd elements without a
 * shuffle. The other types go in pairs of vectors too, which hides the latency of each. */
struct pair {
    words first, second;
};

INLINE size_t pair_bytes(convoy_dtype dtype) {
    return dtype == CONVOY_F32 || dtype == CONVOY_F64 ? 2 * VECTOR_BYTES : VECTOR_BYTES;
}

/* For memory of any alignment and type. */
typedef words loose_words __attribute__((aligned(1), may_alias));
typedef halves loose_halves __attribute__((aligned(1), may_alias));

INLINE struct pair load(const void *from, size_t bytes, convoy_dtype dtype) {
    words padded[2] = {0};
    if (bytes < pair_bytes(dtype))
        from = memcpy(padded, from, bytes);
    const loose_words *wide = from;
    const loose_halves *narrow = from;
    if (dtype == CONVOY_BF16)
        return (struct pair){*wide << 16, *wide & 0xffff0000};
    if (dtype == CONVOY_F16)
        return (struct pair){from_f16(narrow[0]), from_f16(narrow[1])};
    return (struct pair){wide[0], wide[1]};
}

INLINE words is_nan(words value, convoy_dtype dtype) {
    words same = value;
    return dtype == CONVOY_F64 ? (words)((doubles)value != (doubles)same)
                               : (words)((floats)value != (floats)same);
}

INLINE words finish(words value, double divisor, convoy_dtype dtype, convoy_reduction operation) {
    if (operation == CONVOY_MEAN)
        value =
            dtype == CONVOY_F64 ? (words)((doubles)value / divisor) : (words)((floats)value / (float)divisor);
    /* Processors differ in which NaN they pass on, so all become the same one. */
    words zero = {0}, nan = dtype == CONVOY_F64 ? (words)((doubles)zero + (double)NAN) : zero + 0x7fc00000;
    return pick(is_nan(value, dtype), nan, value);
}

INLINE void store(void *to, size_t bytes, words first, words second, convoy_dtype dtype) {
    words padded[2];
    loose_words *wide = bytes < pair_bytes(dtype) ? (void *)padded : to;
    loose_halves *narrow = (void *)wide;
    if (dtype == CONVOY_BF16) {
        *wide = round_off(first, 16) | round_off(second, 16) << 16;
    } else if (dtype == CONVOY_F16) {
        narrow[0] = to_f16(first);
        narrow[1] = to_f16(second);
    } else {
        wide[0] = first;
        wide[1] = second;
    }
    if (bytes < pair_bytes(dtype))
        memcpy(to, padded, bytes);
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

INLINE void reduce_pair(const struct reduction *r, size_t offset, size_t bytes, convoy_dtype dtype,
                        convoy_reduction operation) {
    struct pair value = load((const char *)r->sources[0] + offset, bytes, dtype);
    for (size_t s = 1; s < r->source_count; s++) {
        struct pair next = load((const char *)r->sources[s] + offset, bytes, dtype);
        value.first = combine(value.first, next.first, dtype, operation);
        value.second = combine(value.second, next.second, dtype, operation);
    }
    store((char *)r->output + offset, bytes, finish(value.first, r->divisor, dtype, operation),
          finish(value.second, r->divisor, dtype, operation), dtype);
}

INLINE void reduce_all(struct reduction r, convoy_dtype dtype, convoy_reduction operation) {
    size_t element = dtype == CONVOY_F64 ? 8 : dtype == CONVOY_F32 ? 4 : 2;
    size_t stride = pair_bytes(dtype), total = r.count * element, offset = 0;
    for (; offset + stride <= total; offset += stride)
        reduce_pair(&r, offset, stride, dtype, operation);
    if (offset < total)
        reduce_pair(&r, offset, total - offset, dtype, operation);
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

/* The reduction kernels, against plain arithmetic. */
#include "base/tensor.h"
#include "collectives/reduce.h"
#include "tests/unit/unit.h"
#include <fenv.h>
#include <math.h>

enum { COUNT = 65536 + 3, SOURCES = 3 };

/* Decodes from the definition of the formats, so it shares nothing with the kernels. */
static double decode_half(unsigned bits, convoy_dtype dtype) {
    int fraction_bits = dtype == CONVOY_F16 ? 10 : 7, top = dtype == CONVOY_F16 ? 31 : 255;
    int exponent = (int)(bits & 0x7fff) >> fraction_bits, fraction = (int)bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                                  : ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                          MAX(exponent, 1) - top / 2 - fraction_bits);
    return bits & 0x8000 ? -size : size;
}

static double round_to_half(double value, convoy_dtype dtype) {
    int fraction_bits = dtype == CONVOY_F16 ? 10 : 7, largest = dtype == CONVOY_F16 ? 15 : 127;
    if (!isfinite(value) || value == 0)
        return value;
    double unit = ldexp(1, MAX(ilogb(value), 1 - largest) - fraction_bits),
           rounded = nearbyint(value / unit) * unit;
    return fabs(rounded) >= ldexp(2, largest) ? copysign(INFINITY, value) : rounded;
}

static double value_at(const void *data, convoy_dtype dtype, size_t i) {
    if (dtype == CONVOY_F64)
        return ((const double *)data)[i];
    return dtype == CONVOY_F32 ? ((const float *)data)[i] : decode_half(((const uint16_t *)data)[i], dtype);
}

static double expected_at(const struct reduction *r, size_t i) {
    double result = value_at(r->sources[0], r->dtype, i);
    for (size_t s = 1; s < r->source_count; s++) {
        double next = value_at(r->sources[s], r->dtype, i);
        if (r->operation == CONVOY_MIN || r->operation == CONVOY_MAX)
            result =
                isnan(next) || (r->operation == CONVOY_MIN ? next < result : next > result) ? next : result;
        else
            result = r->dtype == CONVOY_F64 ? result + next : (float)result + (float)next;
    }
    if (r->operation == CONVOY_MEAN)
        result = r->dtype == CONVOY_F64 ? result / r->divisor : (float)result / (float)r->divisor;
    return dtype_size(r->dtype) == 2 ? round_to_half(result, r->dtype) : result;
}

static void floats_are_rounded_once_and_alike_by_every_kernel(void **state) {
    (void)state;
    static uint16_t inputs[SOURCES][4 * COUNT] __attribute__((aligned(8)));
    static uint64_t chosen[COUNT], other[COUNT];
    const struct kernel_build *builds = NULL;
    size_t build_count = kernel_builds(&builds);
    uint64_t random = 1;
    for (size_t i = 0; i < LENGTH(inputs[0]); i++) {
        inputs[0][i] = (uint16_t)i; /* Every half there is. The others are near it or anywhere. */
        inputs[1][i] = (uint16_t)(i ^ (next_random(&random) & 0x8fff));
        inputs[2][i] = (uint16_t)(next_random(&random) % 2 ? next_random(&random) : inputs[1][i] ^ 0x155);
    }
    const void *sources[] = {inputs[0], inputs[1], inputs[2]};
    for (convoy_dtype dtype = CONVOY_F32; dtype <= CONVOY_BF16; dtype++)
        for (unsigned variant = 0; variant < 4 * SOURCES; variant++) {
            struct reduction reduction = {dtype, variant % 4, 3, sources, 1 + variant / 4, chosen, COUNT};
            fesetround(FE_UPWARD); /* The host's mode must not matter. */
            reduce(&reduction);
            assert_int_equal(fegetround(), FE_UPWARD);
            fesetround(FE_TONEAREST);
            reduction.output = other;
            for (size_t build = 0; build < build_count; build++) {
                memset(other, 0, sizeof other);
                builds[build].floats(&reduction);
                assert_memory_equal(chosen, other, COUNT * dtype_size(dtype));
            }
            for (size_t i = 0; i < COUNT; i++) {
                double got = value_at(chosen, dtype, i), expected = expected_at(&reduction, i);
                assert_true(got == expected || (isnan(got) && isnan(expected)));
            }
        }
}

static void integers_wrap_in_sums_but_not_in_means(void **state) {
    (void)state;
    int64_t wide[2][3] = {{INT64_MAX, -7, -5}, {INT64_MAX, 0, -9}}, out[3];
    const int64_t expected[4][3] = {
        {-2, -7, -14}, {INT64_MAX, -3, -7}, {INT64_MAX, -7, -9}, {INT64_MAX, 0, -5}};
    for (convoy_reduction operation = CONVOY_SUM; operation <= CONVOY_MAX; operation++) {
        reduce(&(struct reduction){CONVOY_I64, operation, 2, (const void *[]){wide[0], wide[1]}, 2, out, 3});
        assert_memory_equal(out, expected[operation], sizeof out);
    }
    uint8_t bytes[2] = {250, 251};
    reduce(&(struct reduction){CONVOY_U8, CONVOY_MEAN, 2, (const void *[]){bytes, bytes + 1}, 2, bytes, 1});
    assert_int_equal(bytes[0], 250);
    int32_t words[2] = {INT32_MAX, 2};
    reduce(&(struct reduction){CONVOY_I32, CONVOY_SUM, 2, (const void *[]){words, words + 1}, 2, words, 1});
    assert_int_equal(words[0], INT32_MIN + 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_are_rounded_once_and_alike_by_every_kernel),
        cmocka_unit_test(integers_wrap_in_sums_but_not_in_means),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* One compressed all-reduce, checked against plain arithmetic. Part of the conformance suite. */
#include "collectives/scalar.h"
#include "tests/unit/team.h"
#include <math.h>

/* From -1 to 1. Member 1 has a few that are not finite. */
static float value_of(uint64_t seed, uint32_t member, size_t i) {
    static const float specials[] = {NAN, INFINITY, -INFINITY};
    uint64_t random = (seed * MOST + member) << 32 | i;
    next_random(&random);
    return member == 1 && i % 1000 >= 997 ? specials[i % 1000 - 997]
                                          : (float)(next_random(&random) % 257) / 128 - 1;
}

static double weight_of(uint64_t seed, uint32_t member) {
    return (double)((seed / 2 + member) % 4);
}

static void check_result(const struct member *member, uint64_t seed, const convoy_collective *request,
                         const void *output) {
    static const double steps[] = {
        [CONVOY_COMPRESS_BF16] = 0x1p-8, [CONVOY_COMPRESS_INT8] = 0.5 / 126, [CONVOY_COMPRESS_FP8] = 0x1p-4};
    for (size_t i = 0; i < request->input->count; i++) {
        double sum = 0, total = 0;
        for (uint32_t other = 0; other < member->team->size; other++) {
            sum += weight_of(seed, other) > 0 ? value_of(seed, other, i) : 0;
            total += weight_of(seed, other);
        }
        double divisor = request->reduction == CONVOY_MEAN && total > 0 ? total : 1, expected = sum / divisor;
        double actual = float_at(output, request->input->dtype, i);
        double tolerance = (2.1 * steps[request->compression] + (request->input->dtype ? 0x1p-8 : 0)) *
                           member->team->size / divisor;
        CHECK(isnan(expected) ? isnan(actual) : actual == expected || fabs(actual - expected) <= tolerance);
    }
}

void compression_trial(struct member *member, uint64_t seed) {
    static const size_t counts[] = {0, 1, 127, 1003, 40001, 150000, 450007};
    static const convoy_dtype dtypes[] = {CONVOY_F32, CONVOY_F32, CONVOY_F16, CONVOY_BF16};
    size_t count = counts[seed % LENGTH(counts)];
    convoy_dtype dtype = dtypes[seed / 3 % LENGTH(dtypes)];
    size_t bytes = count * dtype_size(dtype), in_place = seed % 5 == 0;
    uint8_t *space = calloc(2 * bytes + 1, 1);
    for (size_t i = 0; i < count; i++)
        float_put(space, dtype, i, value_of(seed, member->self, i));
    uint8_t *uploaded = upload(member, space, 2 * bytes);
    convoy_tensor input = view(member, uploaded, count, dtype),
                  output = view(member, uploaded + (in_place ? 0 : bytes), count, dtype);
    convoy_collective request = {
        .input = &input, &output, seed % 2 ? CONVOY_MEAN : CONVOY_SUM, .compression = 1 + seed % 3};
    CHECK(!perform(member, request, weight_of(seed, member->self)));
    download(member, uploaded, space, 2 * bytes);
    check_result(member, seed, &request, space + (in_place ? 0 : bytes));
    check_same_everywhere(member, space + (in_place ? 0 : bytes), bytes);
    free(space);
}

/* A shuffle without a table: a keyed permutation of the numbers below a power of two, applied again to any
 * result that is past the end. Resumed runs depend on its exact values. */
#include "base/alloc.h"
#include "base/hash.h"
#include <convoy/data.h>

/* Few bits mix slowly, and a small data set should be shuffled as well as a large one. */
enum { ROUNDS = 8, LEAST_BITS = 6 };

/* A Feistel network, whose halves may differ by a bit. */
static uint64_t permute(uint64_t number, unsigned bits, uint64_t key) {
    unsigned low_bits = bits / 2;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        unsigned high_bits = bits - low_bits;
        uint64_t low = number & ((UINT64_C(1) << low_bits) - 1), input = low | round << 32;
        uint64_t high =
            ((number >> low_bits) ^ hash_bytes(&input, sizeof input, key)) & ((UINT64_C(1) << high_bits) - 1);
        number = low << high_bits | high;
        low_bits = high_bits;
    }
    return number;
}

static uint64_t shuffle(uint64_t place, uint64_t count, uint64_t key) {
    unsigned bits = MAX(64 - (unsigned)__builtin_clzll((count - 1) | 1), LEAST_BITS);
    do
        place = permute(place, bits, key);
    while (place >= count);
    return place;
}

uint64_t convoy_batches_per_epoch(const convoy_sampler *sampler) {
    return sampler->samples && sampler->batch_size ? (sampler->samples - 1) / sampler->batch_size + 1 : 0;
}

size_t convoy_batch_samples(const convoy_sampler *sampler, uint64_t batch, uint64_t *samples) {
    uint64_t batches = convoy_batches_per_epoch(sampler);
    if (!batches)
        return 0;
    uint64_t epoch = batch / batches, first = batch % batches * sampler->batch_size;
    uint64_t key = hash_bytes(&epoch, sizeof epoch, sampler->seed);
    size_t count = MIN(sampler->batch_size, sampler->samples - first);
    for (size_t i = 0; i < count; i++)
        samples[i] = sampler->in_order ? first + i : shuffle(first + i, sampler->samples, key);
    return count;
}

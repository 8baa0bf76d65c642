/* Written in the part of CUDA that is also C, so that the tests can run it without a GPU. */
#include "collectives/device/kernels.h"

#ifdef __CUDACC__
#define KERNEL(name) extern "C" __global__ void name(const struct name work)
#endif

#define THREAD ((size_t)blockIdx.x * blockDim.x + threadIdx.x)
#define FOR_EACH_ITEM(i, count) for (size_t i = THREAD; i < (count); i += (size_t)gridDim.x * blockDim.x)

/* Whether `next` takes the place of `value` in a minimum or maximum. */
#define PREVAILS(operation, next, value)                                                                     \
    ((next) != (next) || ((operation) == CONVOY_MIN ? (next) < (value) : (value) < (next)))
#define ADDS(operation) ((operation) == CONVOY_SUM || (operation) == CONVOY_MEAN)

SCALAR void combine_floats(const struct combine *work, size_t i) {
    float value = float_at(combine_source(work, 0), work->dtype, i);
    for (uint32_t place = 1; place < work->sources; place++) {
        float next = float_at(combine_source(work, place), work->dtype, i);
        value = ADDS(work->operation) ? value + next : PREVAILS(work->operation, next, value) ? next : value;
    }
    float_put(work->output, work->dtype, i,
              work->operation == CONVOY_MEAN ? value / (float)work->divisor : value);
}

SCALAR void combine_doubles(const struct combine *work, size_t i) {
    double value = ((const double *)combine_source(work, 0))[i];
    for (uint32_t place = 1; place < work->sources; place++) {
        double next = ((const double *)combine_source(work, place))[i];
        value = ADDS(work->operation) ? value + next : PREVAILS(work->operation, next, value) ? next : value;
    }
    value = work->operation == CONVOY_MEAN ? value / work->divisor : value;
    if (value != value)
        ((uint64_t *)work->output)[i] = 0x7ff8000000000000;
    else
        ((double *)work->output)[i] = value;
}

SCALAR void combine_integers(const struct combine *work, size_t i) {
    wide_integer value = integer_at(combine_source(work, 0), work->dtype, i);
    for (uint32_t place = 1; place < work->sources; place++) {
        int64_t next = integer_at(combine_source(work, place), work->dtype, i);
        value = ADDS(work->operation) ? value + next : PREVAILS(work->operation, next, value) ? next : value;
    }
    uint64_t result =
        work->operation == CONVOY_MEAN ? (uint64_t)integer_divide(value, work->divisor) : (uint64_t)value;
    if (work->dtype == CONVOY_I64)
        ((uint64_t *)work->output)[i] = result;
    else if (work->dtype == CONVOY_I32)
        ((uint32_t *)work->output)[i] = (uint32_t)result;
    else
        work->output[i] = (uint8_t)result;
}

KERNEL(combine) {
    FOR_EACH_ITEM(i, work.count) {
        if (work.dtype == CONVOY_F64)
            combine_doubles(&work, i);
        else if (work.dtype >= CONVOY_I32)
            combine_integers(&work, i);
        else
            combine_floats(&work, i);
    }
}

/* One to one, so a change in a single word always shows. The constants are SplitMix64's. */
SCALAR uint64_t scramble(uint64_t word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

KERNEL(digest) {
    uint64_t sum = 0;
    FOR_EACH_ITEM(i, (work.size + 7) / 8) {
        uint64_t word = 0;
        if ((uintptr_t)work.bytes % 8 == 0 && i < work.size / 8)
            word = ((const uint64_t *)work.bytes)[i];
        else
            for (size_t at = 8 * i; at < 8 * i + 8 && at < work.size; at++)
                word |= (uint64_t)work.bytes[at] << at % 8 * 8;
        sum += scramble(word ^ scramble(work.seed + i));
    }
    atomicAdd(&work.sums[THREAD % DIGEST_SUMS], sum);
}

KERNEL(codec) {
    FOR_EACH_ITEM(item, work.items)
        codec_block(&work, work.compression, work.dtype, item);
}

KERNEL(outer) {
    FOR_EACH_ITEM(i, work.count)
        outer_element(&work, i, work.move, work.dtype, work.velocity != NULL);
}

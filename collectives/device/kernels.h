/* The GPU's kernels. Each takes one of these structures, and works for any number of threads. */
#ifndef COLLECTIVES_DEVICE_KERNELS_H
#define COLLECTIVES_DEVICE_KERNELS_H

#include "collectives/compress/codec.h"
#include "collectives/outer.h"

#define KERNELS(X) X(combine) X(digest) X(codec) X(outer)

#define KERNEL_NUMBER(name) KERNEL_##name,
enum kernel { KERNELS(KERNEL_NUMBER) KERNEL_COUNT };

/* Gives the bits that reduce.h does. The sources lie `stride` bytes apart in `others`, but for `own`. */
struct combine {
    convoy_dtype dtype;
    convoy_reduction operation;
    double divisor;
    const uint8_t *others, *own;
    size_t stride;
    uint32_t sources, own_place; /* A place past the sources leaves `own` out. */
    uint8_t *output;
    size_t count;
};

enum { DIGEST_SUMS = 64 }; /* So that threads do not queue for one. */

/* Adds a hash of each word and its place to `sums`, whose total is then the same in any order of threads. */
struct digest {
    const uint8_t *bytes;
    size_t size;
    uint64_t seed;
    unsigned long long *sums;
};

SCALAR const uint8_t *combine_source(const struct combine *work, uint32_t place) {
    return place == work->own_place ? work->own
                                    : work->others + (place - (place > work->own_place)) * work->stride;
}

#endif

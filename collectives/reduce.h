/* Reduction kernels. All of them give the same bits on every processor. */
#ifndef COLLECTIVES_REDUCE_H
#define COLLECTIVES_REDUCE_H

#include "collectives/device/kernels.h"

struct reduction {
    convoy_dtype dtype;
    convoy_reduction operation;
    double divisor;             /* For a mean. */
    const void *const *sources; /* Combined in this order. */
    size_t source_count;        /* With none, the result is zero. */
    void *output;               /* May be one of the sources. */
    size_t count;
};

/* Picks the best kernel that this processor can run. */
void reduce(const struct reduction *reduction);

/* The same for the kernels `combine`, `codec` and `outer`. */
void host_kernel(enum kernel kernel, const void *work);

/* The builds for one instruction set. `floats` needs at least one source. */
struct kernel_build {
    void (*floats)(const struct reduction *reduction);
    void (*shared)(enum kernel kernel, const void *work);
};

/* Those that this processor can run, the best last. */
size_t kernel_builds(const struct kernel_build **builds);

void reduce_floats_portable(const struct reduction *reduction);
void reduce_floats_avx2(const struct reduction *reduction);
void reduce_floats_avx512(const struct reduction *reduction);
void host_kernels_portable(enum kernel kernel, const void *work);
void host_kernels_avx2(enum kernel kernel, const void *work);

#endif

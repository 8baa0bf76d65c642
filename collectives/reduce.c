#include "collectives/reduce.h"

#include "base/alloc.h"
#include "base/bounds.h"
#include "base/tensor.h"
#include "collectives/scalar.h"
#include <fenv.h>
#include <string.h>

static int64_t integer_mean(const struct reduction *r, size_t i) {
    wide_integer sum = 0;
    for (size_t s = 0; s < r->source_count; s++)
        sum += integer_at(r->sources[s], r->dtype, i);
    return integer_divide(sum, r->divisor);
}

/* Works in blocks on the stack, which the compiler vectorises and which let the output be a source. */
#define DEFINE_INTEGER_KERNEL(name, type, unsigned_type)                                                     \
    static void name(const struct reduction *r) {                                                            \
        type block[512];                                                                                     \
        for (size_t start = 0; start < r->count; start += LENGTH(block)) {                                   \
            size_t length = MIN(LENGTH(block), r->count - start);                                            \
            memcpy(block, (const type *)r->sources[0] + start, length * sizeof(type));                       \
            for (size_t s = 1; s < r->source_count; s++) {                                                   \
                const type *source = (const type *)r->sources[s] + start;                                    \
                if (r->operation == CONVOY_SUM)                                                              \
                    for (size_t i = 0; i < length; i++)                                                      \
                        block[i] = (type)((unsigned_type)block[i] + (unsigned_type)source[i]);               \
                else if (r->operation == CONVOY_MIN)                                                         \
                    for (size_t i = 0; i < length; i++)                                                      \
                        block[i] = MIN(block[i], source[i]);                                                 \
                else if (r->operation == CONVOY_MAX)                                                         \
                    for (size_t i = 0; i < length; i++)                                                      \
                        block[i] = MAX(block[i], source[i]);                                                 \
            }                                                                                                \
            for (size_t i = 0; r->operation == CONVOY_MEAN && i < length; i++)                               \
                block[i] = (type)integer_mean(r, start + i);                                                 \
            memcpy((type *)r->output + start, block, length * sizeof(type));                                 \
        }                                                                                                    \
    }

DEFINE_INTEGER_KERNEL(reduce_i32, int32_t, uint32_t)
DEFINE_INTEGER_KERNEL(reduce_i64, int64_t, uint64_t)
DEFINE_INTEGER_KERNEL(reduce_u8, uint8_t, uint8_t)

size_t kernel_builds(const struct kernel_build **builds) {
    static const struct kernel_build all[] = {
        {reduce_floats_portable, host_kernels_portable},
#ifdef __x86_64__
        {reduce_floats_avx2, host_kernels_avx2}, /* Every processor with AVX2 has F16C too. */
        {reduce_floats_avx512, host_kernels_avx2},
#endif
    };
    *builds = all;
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512dq") ? 3 : __builtin_cpu_supports("avx2") ? 2 : 1;
#else
    return 1;
#endif
}

static const struct kernel_build *best_build(void) {
    const struct kernel_build *builds = NULL;
    size_t count = kernel_builds(&builds);
    return &builds[count - 1];
}

void reduce(const struct reduction *reduction) {
    if (!reduction->count)
        return;
    if (!reduction->source_count) {
        memset(reduction->output, 0, reduction->count * dtype_size(reduction->dtype));
        return;
    }
    /* The host may flush denormals or round another way on one member only. */
    femode_t mode;
    fegetmode(&mode);
    fesetmode(FE_DFL_MODE);
    if (reduction->dtype == CONVOY_I32)
        reduce_i32(reduction);
    else if (reduction->dtype == CONVOY_I64)
        reduce_i64(reduction);
    else if (reduction->dtype == CONVOY_U8)
        reduce_u8(reduction);
    else
        best_build()->floats(reduction);
    fesetmode(&mode);
}

static void combine(const struct combine *work) {
    const void *sources[MAX_REPLICAS];
    for (uint32_t place = 0; place < work->sources; place++)
        sources[place] = combine_source(work, place);
    reduce(&(struct reduction){work->dtype, work->operation, work->divisor, sources, work->sources,
                               work->output, work->count});
}

void host_kernel(enum kernel kernel, const void *work) {
    if (kernel == KERNEL_combine) {
        combine(work);
        return;
    }
    femode_t mode;
    fegetmode(&mode);
    fesetmode(FE_DFL_MODE);
    best_build()->shared(kernel, work);
    fesetmode(&mode);
}

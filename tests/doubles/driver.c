/* The driver's contexts, memory and kernels. There is one GPU, or none if CUDA_VISIBLE_DEVICES is empty. */
#include "base/alloc.h"
#include "tests/doubles/doubles.h"
#include <string.h>

/* The real kernels, run one thread after another. */
static _Thread_local struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
#define KERNEL(name) static void run_##name(const struct name work)
#define atomicAdd(address, value) (*(address) += (value))
#include "collectives/device/kernels.cu" /* NOLINT(bugprone-suspicious-include) */

struct launch {
    CUfunction function;
    unsigned blocks, threads;
    uint64_t work[32];
};

#define DEFINE_THUNK(name)                                                                                   \
    static void thunk_##name(const void *bytes) {                                                            \
        struct name work;                                                                                    \
        memcpy(&work, bytes, sizeof work);                                                                   \
        run_##name(work);                                                                                    \
    }
KERNELS(DEFINE_THUNK)

#define DESCRIBE(name) {#name, sizeof(struct name), thunk_##name},
static struct CUfunc_st {
    const char *name;
    size_t size;
    void (*run)(const void *work);
} functions[] = {KERNELS(DESCRIBE)};

static struct CUctx_st { char unused; } primary;
static _Thread_local int depth; /* Of the thread's stack of contexts. */

#define NEEDS_CONTEXT RULE(depth > 0, "the thread has no context")

CUresult cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return flags ? CUDA_ERROR_INVALID_VALUE : visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char **text) {
    *text = result == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "an error";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &primary;
    return device ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = 0;
    return depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    depth = context == &primary;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    RULE(context == &primary, "there is no such context");
    depth++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    NEEDS_CONTEXT;
    *context = &primary;
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    NEEDS_CONTEXT;
    *memory = size && !flags ? malloc(size) : NULL;
    return *memory ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFreeHost(void *memory) {
    free(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    void *memory = NULL;
    CUresult result = cuMemHostAlloc(&memory, size, 0);
    if (!result)
        *address = (uintptr_t)memset(memory, 0xa5, size) | DEVICE_MARK;
    return result;
}

CUresult cuMemFree(CUdeviceptr address) {
    RULE(is_marked(address), "only device memory can be freed");
    free(unmarked(address));
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        *(int *)values[i] = attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && is_marked(address)
                                ? CU_MEMORYTYPE_DEVICE
                                : 0;
    return CUDA_SUCCESS;
}

struct move {
    void *to;
    const void *from;
    size_t size;
};

static void run_move(void *argument) {
    const struct move *move = argument;
    if (move->from)
        memcpy(move->to, move->from, move->size);
    else
        memset(move->to, 0, move->size);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    NEEDS_CONTEXT;
    double_enqueue(stream, run_move, &(struct move){unmarked(to), unmarked(from), size}, sizeof(struct move));
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    RULE(is_marked(to) && !value, "only device memory can be set, and here only to zero");
    return cuMemcpyAsync(to, 0, size, stream);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NEEDS_CONTEXT;
    *module = (CUmodule)functions;
    return memcmp(image, "\x50\xed\x55\xba", 4) != 0 ? CUDA_ERROR_INVALID_IMAGE
                                                     : CUDA_SUCCESS; /* A fat binary. */
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    for (*function = (CUfunction)module; *function < functions + LENGTH(functions); ++*function)
        if (!strcmp((*function)->name, name))
            return CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = 1024;
    return function && attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? CUDA_SUCCESS
                                                                            : CUDA_ERROR_INVALID_VALUE;
}

static void run_launch(void *argument) {
    struct launch *launch = argument;
    gridDim.x = launch->blocks;
    blockDim.x = launch->threads;
    for (size_t i = 0; i < LENGTH(launch->work); i++)
        launch->work[i] = (uintptr_t)unmarked(launch->work[i]);
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            launch->function->run(launch->work);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra) {
    NEEDS_CONTEXT;
    struct launch launch = {function, MIN(blocks, 3), threads}; /* Any number must do, and few are quicker. */
    RULE(blocks && threads <= 1024 && blocks_y * blocks_z * threads_y * threads_z == 1 && !shared && !extra &&
             function->size <= sizeof launch.work,
         "the launch is not one that the double can run");
    memcpy(launch.work, arguments[0], function->size);
    double_enqueue(stream, run_launch, &launch, sizeof launch);
    return CUDA_SUCCESS;
}

/* The CUDA module. It uses the driver's API, so it needs no runtime library and goes with any that the host
 * has. */
#include "base/alloc.h"
#include "base/embed.h"
#include "collectives/device/device.h"
#include "collectives/module.h"
#include <cuda.h>
#include <stdatomic.h>

enum { BLOCK_THREADS = 256, BLOCK_LIMIT = 2048 };

EMBED(kernel_image, KERNEL_IMAGE);

static CUcontext context;
static CUdevice chosen;
static CUfunction functions[KERNEL_COUNT];
static _Atomic CUresult first_failure;

static void latch(CUresult result) {
    CUresult none = CUDA_SUCCESS;
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        atomic_compare_exchange_strong(&first_failure, &none, result);
}

static CUresult leave(CUresult result) {
    CUcontext ours = NULL;
    cuCtxPopCurrent(&ours);
    return result;
}

/* The calling thread may be the user's, whose current GPU must stay as it is. */
#define IN_CONTEXT(call)                                                                                     \
    (cuCtxPushCurrent(context) == CUDA_SUCCESS ? leave(call) : CUDA_ERROR_INVALID_CONTEXT)

static convoy_status report(CUresult result, const char *what, struct error *error) {
    const char *text = NULL;
    if (result == CUDA_SUCCESS)
        return CONVOY_OK;
    cuGetErrorString(result, &text);
    return fail(error, CONVOY_SYSTEM, "%s: %s (CUDA error %d)", what, text ? text : "no reason given",
                (int)result);
}

static CUresult load_kernels(void) {
#define KERNEL_TEXT(name) #name,
    static const char *const names[] = {KERNELS(KERNEL_TEXT)};
    CUmodule module = NULL;
    CUresult result = cuModuleLoadData(&module, kernel_image);
    /* Loading is lazy otherwise, and a first launch would wait for a collective that waits for it. */
    for (size_t i = 0; i < KERNEL_COUNT && !result; i++) {
        int threads = 0;
        result = cuModuleGetFunction(&functions[i], module, names[i]);
        result = result ? result
                        : cuFuncGetAttribute(&threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, functions[i]);
    }
    return result;
}

static convoy_status choose(CUdevice device, struct error *error) {
    CUresult result = cuDevicePrimaryCtxRetain(&context, device);
    result = result ? result : IN_CONTEXT(load_kernels());
    if (result)
        context = NULL;
    chosen = device;
    return report(result, "the GPU cannot be used", error);
}

/* Calls do not overlap. */
static convoy_status adopt(const void *pointer, struct error *error) {
    if (!context && report(cuInit(0), "there is no GPU to use", error))
        return error->status;
    int ordinal = 0;
    CUdevice device = chosen;
    CUmemorytype type = 0;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    if (pointer &&
        (cuPointerGetAttributes(LENGTH(asked), asked, (void *[]){&type, &ordinal}, (CUdeviceptr)pointer) ||
         type != CU_MEMORYTYPE_DEVICE))
        return fail(error, CONVOY_INVALID, "%p is not in a GPU's memory", pointer);
    if ((pointer || (!context && cuCtxGetDevice(&device) != CUDA_SUCCESS)) &&
        report(cuDeviceGet(&device, ordinal), "there is no GPU to use", error))
        return error->status;
    if (context && device != chosen)
        return fail(
            error, CONVOY_INVALID,
            "it is on GPU %d, and this process uses GPU %d; run a process for each GPU, and select its GPU "
            "before convoy_open",
            device, chosen);
    return context ? CONVOY_OK : choose(device, error);
}

static void make_current(void) {
    latch(cuCtxSetCurrent(context));
}

static void *allocate(size_t size, bool pinned) {
    void *host = NULL;
    CUdeviceptr memory = 0;
    if (IN_CONTEXT(pinned ? cuMemHostAlloc(&host, size, 0) : cuMemAlloc(&memory, size)))
        return NULL;
    return pinned ? host : (void *)memory; /* NOLINT(performance-no-int-to-ptr) */
}

static void release(void *memory, bool pinned) {
    if (memory)
        latch(IN_CONTEXT(pinned ? cuMemFreeHost(memory) : cuMemFree((CUdeviceptr)memory)));
}

/* A high priority lets a collective start in the gaps of a backward pass. The driver clamps the number. */
static void *stream_create(void) {
    CUstream stream = NULL;
    latch(IN_CONTEXT(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -1)));
    return stream;
}

static void stream_destroy(void *stream) {
    if (stream)
        latch(IN_CONTEXT(cuStreamDestroy(stream)));
}

static void *event_create(void) {
    CUevent event = NULL;
    latch(IN_CONTEXT(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING)));
    return event;
}

static void event_destroy(void *event) {
    if (event)
        latch(IN_CONTEXT(cuEventDestroy(event)));
}

static void copy(void *to, const void *from, size_t size, void *stream) {
    if (size && to != from)
        latch(IN_CONTEXT(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, size, stream)));
}

static void zero(void *to, size_t size, void *stream) {
    if (size)
        latch(IN_CONTEXT(cuMemsetD8Async((CUdeviceptr)to, 0, size, stream)));
}

static void launch(enum kernel kernel, const void *work, size_t threads, void *stream) {
    unsigned blocks = (unsigned)MIN(howmany(threads, BLOCK_THREADS), BLOCK_LIMIT);
    void *arguments[] = {(void *)work};
    if (blocks)
        latch(IN_CONTEXT(cuLaunchKernel(functions[kernel], blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream,
                                        arguments, NULL)));
}

static void record(void *event, void *stream) {
    latch(IN_CONTEXT(cuEventRecord(event, stream)));
}

static void await(void *event, void *stream) {
    latch(IN_CONTEXT(cuStreamWaitEvent(stream, event, 0)));
}

static convoy_status conclude(CUresult result, struct error *error) {
    latch(result);
    if (report(atomic_load(&first_failure), "the GPU has failed", error))
        return error->status;
    return result == CUDA_SUCCESS ? CONVOY_OK : CONVOY_PENDING;
}

static convoy_status poll_event(void *event, struct error *error) {
    return conclude(IN_CONTEXT(cuEventQuery(event)), error);
}

static convoy_status drain(void *stream, struct error *error) {
    return conclude(IN_CONTEXT(cuStreamSynchronize(stream)), error);
}

static const struct device table = {adopt,          make_current, allocate,      release,    stream_create,
                                    stream_destroy, event_create, event_destroy, copy,       zero,
                                    launch,         record,       await,         poll_event, drain};

MODULE(&table);

/* What the example and the benchmark use of CUDA's runtime. */
#include "tests/doubles/doubles.h"
#include <cuda_runtime_api.h>

static cudaError_t prepare(void) {
    CUcontext context = NULL;
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ? cudaErrorNoDevice
                                                                                          : cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = !prepare();
    return prepare();
}

cudaError_t cudaSetDevice(int device) {
    return device ? cudaErrorInvalidDevice : prepare();
}

const char *cudaGetErrorString(cudaError_t error) {
    const char *text = NULL;
    cuGetErrorString((CUresult)error, &text);
    return text;
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    return prepare() ? prepare() : (cudaError_t)cuMemAlloc((CUdeviceptr *)memory, size);
}

cudaError_t cudaMallocHost(void **memory, size_t size) {
    return (cudaError_t)cuMemHostAlloc(memory, size, 0);
}

cudaError_t cudaFree(void *memory) {
    return (cudaError_t)cuMemFree((CUdeviceptr)memory);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return (cudaError_t)cuStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return (cudaError_t)cuStreamSynchronize(stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    return (cudaError_t)cuMemsetD8Async((CUdeviceptr)to, (unsigned char)value, size, stream);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    RULE(kind == cudaMemcpyDefault, "the double infers the direction");
    return (cudaError_t)cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, size, stream);
}

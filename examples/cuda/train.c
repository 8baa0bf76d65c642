/* Fits a linear map on the GPU, with cuBLAS. Nothing in the loop waits for the GPU but the commit.
 *
 *     CONVOY_BACKEND=nccl convoy run --replicas 2 -- train-cuda [STEPS]
 *
 * Give each process its GPU with CUDA_VISIBLE_DEVICES. It prints a line of JSON for every tenth step. */
#include <convoy/convoy.h>
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <err.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    WIDTH = 64,
    BATCH_SIZE = 128,
    BATCHES = 16,
    WEIGHTS = WIDTH * WIDTH,
    BATCH_FLOATS = WIDTH * BATCH_SIZE
};

static cudaStream_t stream;
static cublasHandle_t blas;
static float truth[WEIGHTS];

static void cuda(cudaError_t result) {
    if (result)
        errx(1, "CUDA: %s", cudaGetErrorString(result));
}

static void cublas(cublasStatus_t result) {
    if (result)
        errx(1, "cuBLAS failed with status %d", (int)result);
}

static convoy_tensor allocate(size_t count) {
    convoy_tensor tensor = {.count = count, .dtype = CONVOY_F32, .memory = CONVOY_CUDA, .stream = stream};
    cuda(cudaMalloc(&tensor.data, count * sizeof(float)));
    cuda(cudaMemsetAsync(tensor.data, 0, count * sizeof(float), stream));
    return tensor;
}

static void copy(void *to, const void *from, size_t count) {
    cuda(cudaMemcpyAsync(to, from, count * sizeof(float), cudaMemcpyDefault, stream));
}

static convoy_tensor upload_random(float *values, size_t count) {
    convoy_tensor tensor = allocate(count);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(2 * drand48() - 1);
    copy(tensor.data, values, count);
    return tensor;
}

/* outputs = weights * inputs + keep * outputs. Each sample is a column. */
static void apply(const float *weights, const float *inputs, float keep, float *outputs) {
    cublas(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, WIDTH, BATCH_SIZE, WIDTH, &(float){1}, weights, WIDTH,
                       inputs, WIDTH, &keep, outputs, WIDTH));
}

static void print_step(convoy_manager *manager, uint64_t index, const convoy_tensor *weights) {
    static float learned[WEIGHTS];
    convoy_progress progress = {.size = sizeof progress};
    uint64_t hash = 0;
    float worst = 0;
    copy(learned, weights->data, WEIGHTS);
    cuda(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < WEIGHTS; i++)
        worst = fmaxf(worst, fabsf(learned[i] - truth[i]));
    convoy_get_progress(manager, &progress);
    convoy_state_hash(manager, &hash);
    printf("{\"step\": %" PRIu64 ", \"contributors\": %u, \"error\": %g, \"state_hash\": \"%016" PRIx64
           "\"}\n",
           index, progress.contributors, worst, hash);
    fflush(stdout);
}

int main(int count, char **arguments) {
    char *end = "";
    long steps = count > 1 ? strtol(arguments[1], &end, 10) : 1000;
    if (count > 2 || *end || steps < 1)
        errx(2, "the one argument is a number of steps");
    cuda(cudaSetDevice(0));
    cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    cublas(cublasCreate(&blas));
    cublas(cublasSetStream(blas, stream));
    static float samples[BATCHES * BATCH_FLOATS];
    convoy_tensor inputs = upload_random(samples, BATCHES * BATCH_FLOATS),
                  target = upload_random(truth, WEIGHTS);
    convoy_tensor weights = allocate(WEIGHTS), gradient = allocate(WEIGHTS), mean = allocate(WEIGHTS),
                  residual = allocate(BATCH_FLOATS);

    convoy_manager *manager = NULL;
    convoy_open(&(convoy_options){.size = sizeof(convoy_options), .steps = (uint64_t)steps}, &manager);
    convoy_track(manager, "weights", &weights);
    for (convoy_step step; convoy_next_step(manager, &step) == CONVOY_OK;) {
        cuda(cudaMemsetAsync(gradient.data, 0, WEIGHTS * sizeof(float), stream));
        for (size_t i = 0; i < step.batch_count; i++) {
            const float *batch = (float *)inputs.data + step.batches[i] % BATCHES * BATCH_FLOATS;
            apply(target.data, batch, 0, residual.data);
            apply(weights.data, batch, -1, residual.data);
            cublas(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, WIDTH, WIDTH, BATCH_SIZE,
                               &(float){1.0F / BATCH_SIZE}, residual.data, WIDTH, batch, WIDTH, &(float){1},
                               gradient.data, WIDTH));
        }
        convoy_allreduce(manager, &gradient, &mean, CONVOY_MEAN, NULL);
        if (convoy_commit(manager) != CONVOY_OK)
            continue;
        cublas(cublasSaxpy(blas, WEIGHTS, &(float){-0.1F}, mean.data, 1, weights.data, 1));
        if ((step.index + 1) % 10 == 0)
            print_step(manager, step.index, &weights);
    }
    int status = convoy_close(manager);
    cuda(cudaStreamSynchronize(stream));
    void *buffers[] = {inputs.data, target.data, weights.data, gradient.data, mean.data, residual.data};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++)
        cuda(cudaFree(buffers[i]));
    return status;
}

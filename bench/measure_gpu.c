/* Times the library on a GPU, in turns with bare NCCL and a bare pinned copy. It forks two replicas, takes
 * the lighthouse from the environment, and prints a line of JSON.
 *
 *     measure-gpu MATRIX_WIDTH BYTES
 *
 * A step is eight matrix products, then the mean of BYTES. With one GPU the replicas share it, over sockets.
 */
#include "base/clock.h"
#include "base/text.h"
#include "bench/raw.h"
#include "checkpoint/snapshot.h"
#include "collectives/device/device.h"
#include <convoy/convoy.h>
#include <cublas_v2.h>
#include <err.h>
#include <nccl.h>
#include <stdlib.h>
#include <sys/wait.h>

enum { ROUNDS = 11, STEPS = 10, PRODUCTS = 8 };

#define REQUIRE(call) ((call) ? errx(1, "%s failed", #call) : (void)0)

static struct raw raw;
static convoy_manager *manager;
static cudaStream_t stream;
static cublasHandle_t blas;
static ncclComm_t bare;
static convoy_tensor matrix, product, gradient, mean;
static int width;
static void *pinned;

static convoy_tensor allocate(size_t count) {
    convoy_tensor tensor = {.count = count, .memory = CONVOY_CUDA, .stream = stream};
    REQUIRE(cudaMalloc(&tensor.data, tensor_bytes(&tensor)));
    REQUIRE(cudaMemsetAsync(tensor.data, 0, tensor_bytes(&tensor), stream));
    return tensor;
}

static void settle(ncclResult_t result) {
    while (result == ncclInProgress)
        REQUIRE(ncclCommGetAsyncError(bare, &result));
    REQUIRE(result);
}

static void compute(void) {
    for (int i = 0; i < PRODUCTS; i++)
        REQUIRE(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, width, width, width, &(float){1}, matrix.data,
                            width, matrix.data, width, &(float){0}, product.data, width));
}

static void our_step(void) {
    convoy_step step;
    REQUIRE(convoy_next_step(manager, &step));
    compute();
    REQUIRE(convoy_allreduce(manager, &gradient, &mean, CONVOY_MEAN, NULL));
    REQUIRE(convoy_commit(manager));
}

/* It neither divides nor waits for the GPU. */
static void bare_step(void) {
    compute();
    settle(ncclAllReduce(gradient.data, mean.data, mean.count, ncclFloat32, ncclSum, bare, stream));
}

static void our_copy(void) {
    struct snapshot *snapshot = NULL;
    struct error error;
    REQUIRE(snapshot_take(&(struct position){.ranks = 1}, &(convoy_parameter){"state", gradient}, 1,
                          &snapshot, &error));
    snapshot_release(snapshot);
}

static void bare_copy(void) {
    REQUIRE(cudaMemcpyAsync(pinned, gradient.data, tensor_bytes(&gradient), cudaMemcpyDefault, stream));
}

static void compare(const char *name, void (*ours)(void), void (*theirs)(void), bool together) {
    double times[2][ROUNDS];
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        raw_barrier(&raw);
        uint64_t start = clock_us();
        for (int i = 0; i < STEPS && (together || raw.self == 0); i++)
            (turn % 2 ? theirs : ours)();
        REQUIRE(cudaStreamSynchronize(stream));
        times[turn % 2][turn / 2] = clock_ms_since(start) / STEPS;
    }
    for (int side = 0; side < 2 && raw.self == 0; side++)
        for (int round = 1; round < ROUNDS; round++) { /* The first warms up. */
            if (round == 1)
                printf(", \"%s_%s_ms\": [", side ? "bare" : "our", name);
            printf("%.4f%s", times[side][round], round + 1 < ROUNDS ? ", " : "]");
        }
}

static void connect_bare(void) {
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (raw.self == 0)
        REQUIRE(ncclGetUniqueId(&id));
    raw_exchange(&raw, (char *)&id, raw.self ? 0 : sizeof id, (char *)&id, raw.self ? sizeof id : 0, 0);
    settle(ncclCommInitRankConfig(&bare, 2, id, raw.self, &config));
}

static void check_mean(void) {
    float *values = pinned;
    for (size_t i = 0; i < gradient.count; i++)
        values[i] = (float)(i % 1000 + 2 * (size_t)raw.self);
    REQUIRE(cudaMemcpyAsync(gradient.data, values, tensor_bytes(&gradient), cudaMemcpyDefault, stream));
    our_step();
    REQUIRE(cudaMemcpyAsync(values, mean.data, tensor_bytes(&mean), cudaMemcpyDefault, stream));
    REQUIRE(cudaStreamSynchronize(stream));
    for (size_t i = 0; i < mean.count; i++)
        REQUIRE(values[i] != (float)(i % 1000 + 1));
}

int main(int count, char **arguments) {
    uint64_t number = 0, bytes = 0;
    if (count != 3 || !text_to_number(arguments[1], &number) || !text_to_number(arguments[2], &bytes))
        errx(2, "see the top of bench/measure_gpu.c for the arguments");
    width = (int)number;
    raw = raw_fork(2);
    const char *name = raw.self ? "second" : "first";
    int gpus = 0;
    REQUIRE(cudaGetDeviceCount(&gpus));
    if (gpus == 1)
        setenv("NCCL_HOSTID", name, 1);
    REQUIRE(cudaSetDevice(raw.self % gpus));
    REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    REQUIRE(cublasCreate(&blas) || cublasSetStream(blas, stream) || cudaMallocHost(&pinned, bytes));
    matrix = allocate(number * number), product = allocate(number * number);
    gradient = allocate(bytes / sizeof(float)), mean = allocate(gradient.count);
    connect_bare();
    REQUIRE(convoy_open(
        &(convoy_options){sizeof(convoy_options), .replica = name, .backend = "nccl", .start_replicas = 2},
        &manager));
    REQUIRE(convoy_track(manager, "matrix", &matrix));
    check_mean();
    if (raw.self == 0)
        printf("{\"gpus\": %d", gpus);
    compare("step", our_step, bare_step, true);
    compare("copy", our_copy, bare_copy, false);
    if (raw.self == 0)
        puts("}");
    raw_barrier(&raw);
    int failed = convoy_close(manager) || ncclCommAbort(bare);
    for (int status = 0; wait(&status) > 0;)
        failed |= status;
    return failed != 0;
}

/* There is no ncclCommDestroy or ncclCommFinalize here: neither is safe once a peer may have died. */
#include "base/clock.h"
#include "tests/doubles/nccl_double.h"
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

static atomic_int inside;

void enter(void) {
    RULE(atomic_fetch_add(&inside, 1) == 0, "two threads are inside NCCL");
}

ncclResult_t leave(ncclResult_t result) {
    atomic_fetch_sub(&inside, 1);
    return result;
}

bool has_fault(const char *name) {
    const char *faults = getenv("NCCL_DOUBLE_FAULT");
    return faults && strstr(faults, name);
}

void require_ready(ncclComm_t comm) {
    RULE(comm->connected && !comm->polls_left && !comm->child, "the call before is still in progress");
    RULE(!atomic_load(&comm->failure), "a communicator that has failed can only be aborted");
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "an error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    unsigned long long number = 0;
    RULE(getrandom(&number, sizeof number, 0) == sizeof number, "no randomness");
    *id = (ncclUniqueId){{0}};
    snprintf(id->internal, sizeof id->internal, "nccl-%llx", number);
    return ncclSuccess;
}

static const char *path_of(ncclComm_t comm, char path[PATH_MAX]) {
    const char *folder = getenv("TMPDIR");
    snprintf(path, PATH_MAX, "%s/%s", folder ? folder : "/tmp", comm->name);
    return path;
}

static ncclComm_t create(const char *name, int rank, int size, const ncclConfig_t *config) {
    CUdevice device = 0;
    RULE(config && config->blocking == 0, "only a non-blocking communicator can be aborted safely");
    RULE(cuCtxGetDevice(&device) == CUDA_SUCCESS, "the thread has selected no GPU");
    RULE(rank >= 0 && rank < size && size <= RANK_LIMIT, "there is no such rank");
    ncclComm_t comm = calloc(1, sizeof *comm);
    char path[PATH_MAX];
    snprintf(comm->name, sizeof comm->name, "%s", name);
    comm->rank = rank;
    comm->size = size;
    int file = open(path_of(comm, path), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    RULE(file >= 0 && !ftruncate(file, sizeof *comm->segment), "no shared memory");
    comm->segment = mmap(NULL, sizeof *comm->segment, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (atomic_fetch_add(&comm->segment->arrived, 1) == size - 1)
        unlink(path);
    return comm;
}

static void destroy(ncclComm_t comm) {
    char path[PATH_MAX];
    unlink(path_of(comm, path));
    munmap(comm->segment, sizeof *comm->segment);
    free(comm->deferred.parts);
    free(comm);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    enter();
    fprintf(stderr, "nccl double: init of %d\n", size);
    *comm = create(id.internal, rank, size, config);
    return leave(ncclInProgress);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *child,
                            ncclConfig_t *config, int flags) {
    enter();
    require_ready(comm);
    RULE(count > 0 && flags == NCCL_SHRINK_DEFAULT && !atomic_load(&comm->running),
         "the parent is not at rest");
    if (has_fault("no-shrink"))
        return leave(ncclSystemError);
    int rank = comm->rank, mask = 0;
    for (int i = 0; i < count; i++) {
        RULE(excluded[i] != comm->rank, "a rank that is left out must not call");
        rank -= excluded[i] < comm->rank;
        mask |= 1 << excluded[i];
    }
    char name[NCCL_UNIQUE_ID_BYTES];
    snprintf(name, sizeof name, "%.100s-%d-%x", comm->name, comm->shrinks++, mask);
    fprintf(stderr, "nccl double: shrink to %d\n", comm->size - count);
    comm->child = create(name, rank, comm->size - count, config);
    comm->child_place = child;
    *child = NULL;
    return leave(ncclSuccess);
}

static bool has_connected(ncclComm_t comm) {
    return comm->connected = atomic_load(&comm->segment->arrived) == comm->size;
}

static ncclResult_t state_of(ncclComm_t comm) {
    if (comm->child && has_connected(comm->child)) {
        *comm->child_place = comm->child;
        comm->child = NULL;
    }
    if (comm->polls_left && !--comm->polls_left) {
        atomic_fetch_add(&comm->running, 1);
        double_enqueue(comm->deferred.stream, run_kernel, &comm->deferred, sizeof comm->deferred);
        comm->deferred.parts = NULL;
    }
    if (!has_connected(comm) || comm->child || comm->polls_left ||
        (comm->revoked && atomic_load(&comm->running)))
        return ncclInProgress;
    return atomic_load(&comm->failure);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    enter();
    *state = state_of(comm);
    return leave(ncclSuccess);
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
    enter();
    require_ready(comm);
    RULE(flags == NCCL_REVOKE_DEFAULT && !comm->revoked, "a communicator is revoked once");
    comm->revoked = true;
    atomic_store(&comm->ending, !has_fault("stuck-abort"));
    return leave(ncclInProgress);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    enter();
    atomic_store(&comm->ending, !has_fault("stuck-abort"));
    while (atomic_load(&comm->running))
        clock_sleep_us(100);
    if (comm->child)
        destroy(comm->child);
    destroy(comm);
    return leave(ncclSuccess);
}

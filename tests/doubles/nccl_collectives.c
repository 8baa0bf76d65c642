#include "base/alloc.h"
#include "base/clock.h"
#include "collectives/scalar.h"
#include "tests/doubles/nccl_double.h"

ncclResult_t ncclGroupStart(void), ncclGroupEnd(void); /* NOLINT: nccl.h gives no prototypes */

static _Thread_local struct kernel group;
static _Thread_local bool grouping;

static size_t move(ncclComm_t comm, struct transfer *transfer, bool spoil) {
    struct ring *ring = transfer->sends ? &comm->segment->rings[comm->rank][transfer->peer]
                                        : &comm->segment->rings[transfer->peer][comm->rank];
    size_t written = atomic_load(&ring->written), read = atomic_load(&ring->read);
    size_t at = (transfer->sends ? written : read) % RING_BYTES;
    size_t size = MIN(MIN(transfer->size, RING_BYTES - at),
                      transfer->sends ? RING_BYTES - (written - read) : written - read);
    if (transfer->sends && spoil)
        memset(ring->bytes + at, 0x42, size);
    else
        memcpy(transfer->sends ? ring->bytes + at : transfer->data,
               transfer->sends ? transfer->data : ring->bytes + at, size);
    atomic_fetch_add(transfer->sends ? &ring->written : &ring->read, size);
    transfer->data += size;
    transfer->size -= size;
    return size;
}

static bool exchange(struct kernel *kernel) {
    for (size_t left = 1; left;) {
        bool taken[2][RANK_LIMIT] = {0};
        size_t moved = left = 0;
        for (struct transfer *each = kernel->transfers; each < kernel->transfers + kernel->transfer_count;
             each++) {
            if (each->size && !taken[each->sends][each->peer] && kernel->fault != STALLED)
                moved += move(kernel->comm, each, kernel->fault == GARBAGE);
            taken[each->sends][each->peer] |= each->size > 0;
            left += each->size;
        }
        if (left && atomic_load(&kernel->comm->ending))
            return false;
        if (left && !moved)
            clock_sleep_us(100);
    }
    return true;
}

/* From the last rank to the first, and rounded on the way, so that the bits are not those of Convoy's own
 * sums. */
static void add_up(const struct kernel *kernel) {
    convoy_dtype dtype = kernel->type == ncclFloat32 ? CONVOY_F32 : CONVOY_BF16;
    memset(kernel->output, 0, kernel->bytes);
    for (int rank = kernel->comm->size; rank-- > 0;) {
        const void *part = kernel->parts + rank * kernel->bytes;
        if (kernel->type == ncclFloat64)
            for (size_t i = 0; i < kernel->bytes / 8; i++)
                ((double *)kernel->output)[i] += ((const double *)part)[i];
        else
            for (size_t i = 0; i < kernel->bytes / (dtype == CONVOY_F32 ? 4 : 2); i++)
                float_put(kernel->output, dtype, i,
                          float_at(kernel->output, dtype, i) + float_at(part, dtype, i));
    }
}

/* An aborted kernel ends like any other, and leaves garbage. */
void run_kernel(void *argument) {
    struct kernel *kernel = argument;
    bool whole = exchange(kernel);
    if (kernel->parts && whole)
        add_up(kernel);
    if (kernel->output && (!whole || kernel->fault))
        memset(kernel->output, 0x42, kernel->bytes);
    if (kernel->fault == GARBAGE)
        atomic_store(&kernel->comm->failure, ncclRemoteError);
    free(kernel->parts);
    atomic_fetch_sub(&kernel->comm->running, 1);
}

static void add(struct kernel *kernel, bool sends, int peer, const void *data, size_t size) {
    RULE(kernel->transfer_count < TRANSFER_LIMIT && peer >= 0 && peer < kernel->comm->size,
         "there is no such peer");
    kernel->transfers[kernel->transfer_count++] = (struct transfer){sends, peer, (uint8_t *)data, size};
}

static ncclResult_t defer(const struct kernel *kernel) {
    require_ready(kernel->comm);
    RULE(!kernel->comm->revoked, "a revoked communicator runs nothing");
    kernel->comm->deferred = *kernel;
    kernel->comm->polls_left = 2;
    return leave(ncclInProgress);
}

static ncclResult_t sum(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, ncclComm_t comm, CUstream stream, bool scatters) {
    static int allreduces;
    enter();
    RULE(operation == ncclSum && (type == ncclFloat32 || type == ncclFloat64 || type == ncclBfloat16),
         "no such sum");
    size_t bytes = count * (type == ncclFloat64 ? 8 : type == ncclFloat32 ? 4 : 2);
    struct kernel kernel = {comm,  stream, .parts = malloc(bytes * comm->size), device_memory(output),
                            bytes, type};
    const char *at = getenv("NCCL_DOUBLE_AT");
    if (!scatters && at && allreduces++ == strtol(at, NULL, 10)) {
        kernel.fault = has_fault("garbage") ? GARBAGE : has_fault("stall") ? STALLED : SOUND;
        fputs("nccl double: fault\n", stderr);
    }
    for (int rank = 0; rank < comm->size; rank++) {
        add(&kernel, true, rank, (char *)device_memory(input) + (scatters ? rank * bytes : 0), bytes);
        add(&kernel, false, rank, kernel.parts + rank * bytes, bytes);
    }
    return defer(&kernel);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
    return sum(input, output, count, type, operation, comm, stream, false);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
    return sum(input, output, count, type, operation, comm, stream, true);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    enter();
    RULE(type == ncclUint8, "the double moves only bytes");
    struct kernel kernel = {comm, stream};
    for (int rank = 0; root == comm->rank && rank < comm->size; rank++)
        add(&kernel, true, rank, device_memory(input), count);
    add(&kernel, false, root, device_memory(output), count);
    return defer(&kernel);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    enter();
    RULE(type == ncclUint8, "the double moves only bytes");
    struct kernel kernel = {comm, stream};
    for (int rank = 0; rank < comm->size; rank++) {
        add(&kernel, true, rank, device_memory(input), count);
        add(&kernel, false, rank, (char *)device_memory(output) + rank * count, count);
    }
    return defer(&kernel);
}

ncclResult_t ncclGroupStart(void) {
    enter();
    group = (struct kernel){0};
    grouping = true;
    return ncclSuccess;
}

static ncclResult_t pair(bool sends, const void *data, size_t count, ncclDataType_t type, int peer,
                         ncclComm_t comm, CUstream stream) {
    RULE(grouping && type == ncclUint8, "the double moves only bytes, in groups");
    group.comm = comm;
    group.stream = stream;
    add(&group, sends, peer, device_memory(data), count);
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return pair(true, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return pair(false, data, count, type, peer, comm, stream);
}

ncclResult_t ncclGroupEnd(void) {
    grouping = false;
    return group.comm ? defer(&group) : leave(ncclSuccess);
}

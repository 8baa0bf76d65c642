/* The NCCL module. All work goes onto one stream of its own. */
#include "base/bounds.h"
#include "base/clock.h"
#include "collectives/carried/direct.h"
#include "collectives/module.h"
#include "collectives/nccl/communicator.h"
#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

enum { SLOWEST_BYTES_PER_MS = 1000, NAP_US = 50 };

struct carriage {
    struct mover mover;
    const struct device *gpu;
    struct communicator communicator;
    void *stream, *drained;
    uint64_t link_timeout_ms, stall_timeout_ms;
    size_t outstanding;
    uint64_t running_since_ms; /* Of the oldest of those, once its input was ready; or 0. */

    bool grouping; /* Sends and receives were posted, and NCCL is entered. */
    ncclResult_t posted;
};

static convoy_status settle(struct carriage *carriage, ncclResult_t result, struct error *error) {
    return communicator_settle(&carriage->communicator, result, carriage->stall_timeout_ms, error);
}

static void post(struct mover *mover, bool sends, uint32_t peer, void *data, size_t size) {
    struct carriage *carriage = (struct carriage *)mover;
    ncclComm_t handle = carriage->communicator.handle;
    if (!carriage->grouping) {
        nccl_enter();
        carriage->posted = ncclGroupStart();
        carriage->grouping = true;
    }
    if (carriage->posted == ncclSuccess || carriage->posted == ncclInProgress)
        carriage->posted = sends ? ncclSend(data, size, ncclUint8, (int)peer, handle, carriage->stream)
                                 : ncclRecv(data, size, ncclUint8, (int)peer, handle, carriage->stream);
}

static convoy_status flush(struct mover *mover, struct error *error) {
    struct carriage *carriage = (struct carriage *)mover;
    if (!carriage->grouping)
        return CONVOY_OK;
    carriage->grouping = false;
    ncclResult_t result = nccl_leave(ncclGroupEnd());
    return settle(carriage,
                  carriage->posted && carriage->posted != ncclInProgress ? carriage->posted : result, error);
}

static void combine(struct mover *mover, const struct combine *work) {
    struct carriage *carriage = (struct carriage *)mover;
    if (work->sources)
        carriage->gpu->launch(KERNEL_combine, work, work->count, carriage->stream);
    else
        carriage->gpu->zero(work->output, work->count * dtype_size(work->dtype), carriage->stream);
}

static void copy(struct mover *mover, void *to, const void *from, size_t size) {
    struct carriage *carriage = (struct carriage *)mover;
    carriage->gpu->copy(to, from, size, carriage->stream);
}

/* NCCL's own sums do not serve for the rest: its minimum loses NaNs, integers wrap before a mean is divided,
 * and a sum of f16 overflows where the mean does not. */
static bool is_native_sum(const struct carriage *carriage, const struct collective *collective,
                          const double *weights) {
    convoy_dtype dtype = collective->signature.dtype;
    bool all_count = true;
    for (uint32_t member = 0; member < carriage->mover.size; member++)
        all_count &= weights[member] > 0;
    return (collective->kind == CONVOY_ALLREDUCE ||
            (collective->kind == CONVOY_REDUCE_SCATTER && all_count)) &&
           collective->signature.reduction <= CONVOY_MEAN &&
           (dtype == CONVOY_F32 || dtype == CONVOY_F64 || dtype == CONVOY_BF16);
}

static convoy_status sum(struct carriage *carriage, const struct collective *collective,
                         const double *weights, struct error *error) {
    convoy_dtype dtype = collective->signature.dtype;
    ncclDataType_t type = dtype == CONVOY_F32   ? ncclFloat32
                          : dtype == CONVOY_F64 ? ncclFloat64
                                                : ncclBfloat16;
    struct combine division = {dtype,
                               CONVOY_MEAN,
                               .own = collective->output,
                               .sources = 1,
                               .output = collective->output,
                               .count = collective->output_bytes / dtype_size(dtype)};
    for (uint32_t member = 0; member < carriage->mover.size; member++)
        division.divisor += weights[member];
    if (collective->weight <= 0)
        carriage->gpu->zero(collective->output, collective->output_bytes, carriage->stream);
    ncclResult_t result = NCCL((collective->kind == CONVOY_ALLREDUCE ? ncclAllReduce : ncclReduceScatter)(
        collective->weight > 0 ? collective->input : collective->output, collective->output, division.count,
        type, ncclSum, carriage->communicator.handle, carriage->stream));
    if (settle(carriage, result, error))
        return error->status;
    if (collective->signature.reduction == CONVOY_MEAN && division.divisor > 0)
        combine(&carriage->mover, &division);
    return CONVOY_OK;
}

static convoy_status run(struct carriage *carriage, const struct collective *collective,
                         const double *weights, struct error *error) {
    ncclComm_t handle = carriage->communicator.handle;
    bool native = handle && collective->output_bytes;
    if (native && is_native_sum(carriage, collective, weights))
        return sum(carriage, collective, weights, error);
    if (native && collective->kind == CONVOY_BROADCAST)
        return settle(carriage,
                      NCCL(ncclBroadcast(collective->input, collective->output, collective->output_bytes,
                                         ncclUint8, (int)collective->peer, handle, carriage->stream)),
                      error);
    if (native && collective->kind == CONVOY_ALLGATHER)
        return settle(carriage,
                      NCCL(ncclAllGather(collective->input, collective->output, collective->input_bytes,
                                         ncclUint8, handle, carriage->stream)),
                      error);
    if (!collective_is_pairwise(collective))
        return direct_run(&carriage->mover, collective, weights, error);
    for (const struct collective *each = collective; each; each = each->next)
        if (each->input_bytes || each->output_bytes)
            post(&carriage->mover, each->kind == CONVOY_SEND, each->peer, each->output,
                 each->input_bytes + each->output_bytes);
    return flush(&carriage->mover, error);
}

static convoy_status start(struct carriage *carriage, const struct collective *list, const double *weights,
                           struct error *error) {
    assert(list);
    for (const struct collective *each = list; each; each = each->next, carriage->outstanding++)
        carriage->gpu->await(each->ready, carriage->stream);
    if (run(carriage, list, weights, error))
        return error->status;
    for (const struct collective *each = list; each; each = each->next)
        carriage->gpu->record(each->finished, carriage->stream);
    return CONVOY_OK;
}

/* A kernel that has failed ends like any other, so NCCL is asked after the event and not before. */
static convoy_status check(struct carriage *carriage, const struct collective *collective,
                           struct error *error) {
    convoy_status status = carriage->gpu->poll(collective->finished, error);
    if (is_error(status) || (carriage->communicator.handle && settle(carriage, ncclInProgress, error)))
        return error->status;
    if (!status) {
        carriage->outstanding--;
        carriage->running_since_ms = 0;
        return CONVOY_OK;
    }
    if (!carriage->running_since_ms && !carriage->gpu->poll(collective->ready, error))
        carriage->running_since_ms = clock_ms();
    uint64_t limit_ms = carriage->stall_timeout_ms +
                        MAX(collective->input_bytes, collective->output_bytes) / SLOWEST_BYTES_PER_MS;
    /* A send or receive may rightly wait for long: the peer need not have issued its half. */
    if (!carriage->running_since_ms || collective_is_pairwise(collective) ||
        clock_ms() < carriage->running_since_ms + limit_ms)
        return CONVOY_PENDING;
    carriage->communicator.unsound = true;
    return fail(error, CONVOY_UNREACHABLE,
                "NCCL has not finished a collective in %" PRIu64 " ms, and reports no error", limit_ms);
}

static void halt(struct carriage *carriage) {
    struct error ignored;
    communicator_halt(&carriage->communicator, carriage->outstanding, carriage->link_timeout_ms);
    if (carriage->outstanding) {
        carriage->gpu->record(carriage->drained, carriage->stream);
        while (carriage->gpu->poll(carriage->drained, &ignored) == CONVOY_PENDING)
            clock_sleep_us(NAP_US);
    }
    carriage->outstanding = carriage->running_since_ms = 0;
}

static convoy_status meet(struct carriage *carriage, struct meeting *meeting, struct error *error) {
    struct mover *mover = &carriage->mover;
    carriage->gpu->make_current();
    mover->self = meeting->self;
    mover->size = meeting->size;
    carriage->link_timeout_ms = meeting->link_timeout_ms;
    carriage->stall_timeout_ms = meeting->stall_timeout_ms;
    if (meeting->size > 1 && !mover->scratch &&
        !(mover->scratch = carriage->gpu->allocate(MOVER_SCRATCH_BYTES, false)))
        return fail(error, CONVOY_SYSTEM, "the GPU is out of memory");
    return communicator_meet(&carriage->communicator, meeting, error);
}

static convoy_status create(const struct device *device, const atomic_bool *stop, struct carriage **created,
                            struct error *error) {
    if (nccl_check_host(error))
        return error->status;
    struct carriage *carriage = *created = malloc(sizeof *carriage);
    if (!carriage)
        return fail_memory(error);
    *carriage = (struct carriage){{post, flush, combine, copy, MOVER_SCRATCH_BYTES},
                                  device,
                                  {stop},
                                  device->stream_create(),
                                  device->event_create()};
    return CONVOY_OK;
}

static void destroy(struct carriage *carriage) {
    communicator_drop(&carriage->communicator);
    carriage->gpu->release(carriage->mover.scratch, false);
    carriage->gpu->event_destroy(carriage->drained);
    carriage->gpu->stream_destroy(carriage->stream);
    free(carriage);
}

static const struct carrier table = {create, destroy, meet, start, check, .halt = halt};

MODULE(&table);

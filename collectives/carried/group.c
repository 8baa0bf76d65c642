/* A group whose data a carrier moves. It is a layer around a mesh, over which each collective's header goes
 * first. */
#include "collectives/carried/group.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "collectives/layer.h"
#include "collectives/socket/mesh.h"
#include <inttypes.h>
#include <stdlib.h>
#include <utlist.h>

enum {
    /* Handing less than this to another thread, and on to Gloo's, costs more than sending it. */
    LEAST_HOST_BYTES = 64 * KIB,
    HALT_LINK_TIMEOUTS = 4,
    WATCH_MS = 50,
};

struct carried {
    struct layer layer;
    struct worker *worker;
    bool on_device;
    struct group *links; /* For a carrier on the host: a second mesh, whose sockets it takes over. */
    enum { CONNECTING, MEETING, EXCHANGING, CONNECTED, HALTED } phase;
    struct collective cards;
};

static struct mesh *control(const struct carried *carried) {
    return (struct mesh *)carried->layer.inner;
}

static bool is_for_carrier(const struct carried *carried, const struct collective *collective) {
    if (carried->on_device)
        return collective->signature.on_device;
    return carried->links && !collective_is_pairwise(collective) &&
           MAX(collective->input_bytes, collective->output_bytes) >= LEAST_HOST_BYTES;
}

static void carried_submit(struct group *group, struct collective *collective) {
    struct carried *carried = (struct carried *)group;
    if (!is_for_carrier(carried, collective)) {
        group_submit(carried->layer.inner, collective);
        return;
    }
    struct job *job = calloc(1, sizeof *job + group->membership.size * sizeof *job->weights);
    group->out_of_memory |= !job;
    if (!job)
        return;
    job->original = collective;
    job->work = *collective;
    job->work.next = NULL;
    job->header = (struct collective){
        collective->signature, collective_is_pairwise(collective) ? collective->kind : CONVOY_ALLREDUCE,
        collective->peer, .weight = collective->weight};
    group_submit(carried->layer.inner, &job->header);
    pthread_mutex_lock(&carried->worker->lock);
    DL_APPEND(carried->worker->jobs, job);
    pthread_mutex_unlock(&carried->worker->lock);
}

/* A send must not wait for the header of a receive beside it: the peer may need that send to get there. */
static void release(struct carried *carried, struct job *job) {
    const struct membership *membership = &carried->layer.base.membership;
    if (!job->header.done && !collective_is_pairwise(&job->work))
        return;
    for (uint32_t i = 0; i < membership->size; i++)
        job->weights[i] =
            i == membership->self ? job->work.weight : control(carried)->links[i].in.header.weight;
    job->stage = JOB_READY;
    job->original->touched = true;
    pthread_cond_signal(&carried->worker->wake);
}

/* CONVOY_OK if there is news: a job got further, or the round of a meeting is over. */
static convoy_status look_at_worker(struct carried *carried, struct error *error) {
    struct worker *worker = carried->worker;
    eventfd_read(worker->bell, &(eventfd_t){0});
    pthread_mutex_lock(&worker->lock);
    bool news = carried->phase == MEETING && !worker->order;
    for (struct job *job = worker->jobs, *next = NULL; job && !worker->error.status; job = next) {
        next = job->next;
        if (job->stage == JOB_HELD)
            release(carried, job);
        if (job->stage < JOB_STARTED || !job->header.done)
            continue;
        news |= job->stage == JOB_FINISHED || !job->original->enqueued;
        job->original->enqueued = carried->on_device;
        if (job->stage == JOB_FINISHED) {
            job->original->done = true;
            DL_DELETE(worker->jobs, job);
            free(job);
        }
    }
    convoy_status status = worker->error.status ? (*error = worker->error).status
                           : news               ? CONVOY_OK
                                                : CONVOY_PENDING;
    pthread_mutex_unlock(&worker->lock);
    return status;
}

/* Neither library can be relied on to report a peer that has gone, nor do they say which it was. */
static convoy_status watch_links(struct carried *carried, struct error *error) {
    if (mesh_watch(control(carried), error))
        return error->status;
    return carried->links ? mesh_watch((struct mesh *)carried->links, error) : CONVOY_OK;
}

static convoy_status await_worker(struct carried *carried, uint64_t deadline_ms, struct error *error) {
    convoy_status status = look_at_worker(carried, error);
    control(carried)->bell = carried->worker->bell;
    while (status == CONVOY_PENDING) {
        convoy_status moved =
            group_advance(carried->layer.inner, MIN(deadline_ms, clock_ms() + WATCH_MS), error);
        status = is_error(moved) ? moved : look_at_worker(carried, error);
        if ((status == CONVOY_PENDING || status == CONVOY_UNREACHABLE) && watch_links(carried, error))
            status = error->status;
        if (status == CONVOY_PENDING && moved == CONVOY_OK && carried->phase == CONNECTED)
            status = CONVOY_OK;
        if (group_must_return(&carried->layer.base, deadline_ms))
            break;
    }
    control(carried)->bell = -1;
    return status;
}

static void begin_round(struct carried *carried) {
    pthread_mutex_lock(&carried->worker->lock);
    carried->worker->order = ORDER_MEET;
    pthread_cond_signal(&carried->worker->wake);
    pthread_mutex_unlock(&carried->worker->lock);
    carried->phase = MEETING;
}

static convoy_status connect_meshes(struct carried *carried, uint64_t deadline_ms, struct error *error) {
    const struct membership *membership = &carried->layer.base.membership;
    struct meeting *meeting = &carried->worker->meeting;
    if (!control(carried)->connected)
        return group_advance(carried->layer.inner, deadline_ms, error);
    if (carried->links && !((struct mesh *)carried->links)->connected)
        return group_advance(carried->links, deadline_ms, error);
    *meeting = (struct meeting){membership->id,
                                membership->self,
                                membership->size,
                                membership->link_timeout_ms,
                                membership->stall_timeout_ms,
                                calloc(membership->size, sizeof(int)),
                                calloc(membership->size, CARD_BYTES)};
    if (!meeting->sockets || !meeting->cards)
        return fail_memory(error);
    for (uint32_t i = 0; carried->links && i < membership->size; i++)
        meeting->sockets[i] = ((struct mesh *)carried->links)->links[i].socket;
    begin_round(carried);
    return CONVOY_OK;
}

static convoy_status connect_further(struct carried *carried, uint64_t deadline_ms, struct error *error) {
    struct meeting *meeting = &carried->worker->meeting;
    if (carried->phase == CONNECTING)
        return connect_meshes(carried, deadline_ms, error);
    convoy_status status = carried->phase == MEETING
                               ? await_worker(carried, deadline_ms, error)
                               : group_advance(carried->layer.inner, deadline_ms, error);
    if (status)
        return status;
    if (carried->phase == EXCHANGING) {
        meeting->round++;
        begin_round(carried);
    } else if (meeting->is_over) {
        carried->phase = CONNECTED;
    } else {
        carried->cards =
            (struct collective){{meeting->round, CARD_BYTES, .kind = CONVOY_ALLGATHER, CONVOY_U8},
                                CONVOY_ALLGATHER,
                                .input = meeting->cards + meeting->self * CARD_BYTES,
                                meeting->cards,
                                CARD_BYTES,
                                meeting->size * CARD_BYTES};
        group_submit(carried->layer.inner, &carried->cards);
        carried->phase = EXCHANGING;
    }
    return CONVOY_OK;
}

static convoy_status carried_advance(struct group *group, uint64_t deadline_ms, struct error *error) {
    struct carried *carried = (struct carried *)group;
    if (carried->phase == CONNECTED) /* Only this thread links and unlinks jobs. */
        return carried->worker->jobs ? await_worker(carried, deadline_ms, error)
                                     : group_advance(carried->layer.inner, deadline_ms, error);
    convoy_status status = CONVOY_OK;
    while (!status && carried->phase != CONNECTED)
        status = connect_further(carried, deadline_ms, error);
    return status;
}

static convoy_status halt(struct carried *carried, struct error *error) {
    uint64_t timeout_ms = HALT_LINK_TIMEOUTS * carried->layer.base.membership.link_timeout_ms;
    timeout_ms = MIN(timeout_ms, carried->layer.base.membership.stall_timeout_ms);
    bool was_halted = carried->phase == HALTED;
    carried->phase = HALTED;
    if (was_halted || worker_halt(carried->worker, timeout_ms))
        return CONVOY_OK;
    return fail(error, CONVOY_SYSTEM,
                "%s did not abort within %" PRIu64
                " ms and may still use the step's buffers; restart this process",
                carried->on_device ? "NCCL" : "Gloo", timeout_ms);
}

static convoy_status carried_abort(struct group *group, struct error *error) {
    struct carried *carried = (struct carried *)group;
    group_abort(carried->layer.inner, error);
    return halt(carried, error);
}

static void carried_close(struct group *group) {
    struct carried *carried = (struct carried *)group;
    halt(carried, &(struct error){0}); /* A worker that is lost now fails the next group. */
    group_close(carried->links);
    layer_free(&carried->layer);
}

convoy_status carried_open(struct endpoint *base, const struct membership *membership, struct group **group,
                           struct error *error) {
    static const struct group_methods methods = {carried_submit, carried_advance, carried_abort,
                                                 carried_close};
    struct carried_endpoint *endpoint = (struct carried_endpoint *)base;
    if (endpoint->worker->lost)
        return fail(error, CONVOY_SYSTEM, "the back end %s hangs; restart this process", base->backend->name);
    if (tcp_backend.open(endpoint->sockets, membership, group, error))
        return error->status;
    if (membership->votes_only || (membership->size == 1 && !base->backend->on_device))
        return CONVOY_OK;
    if (layer_wrap(group, &methods, sizeof(struct carried), error))
        return error->status;
    struct carried *carried = (struct carried *)*group;
    carried->worker = endpoint->worker;
    carried->on_device = base->backend->on_device;
    if (carried->on_device)
        return CONVOY_OK;
    struct membership second = *membership;
    second.id ^= UINT64_C(1) << 63;
    if (tcp_backend.open(endpoint->sockets, &second, &carried->links, error))
        return error->status;
    carried->links->suspects = (*group)->suspects;
    return CONVOY_OK;
}

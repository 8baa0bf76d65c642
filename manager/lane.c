#include "manager/manager.h"

#include "base/thread.h"
#include "collectives/device/memory.h"
#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Waking a thread costs as much as a small collective, whose caller is likely to wait for it at once. So
     * while collectives keep coming the thread looks by itself every millisecond, and is not woken for those.
     */
    DOZE_MS = 20,
    WAKE_BYTES = 4 * MIB,
    IDLE_MS = 60000,
};

bool lane_can_drive(const struct lane *lane) {
    bool has_work = lane->next_plan || (lane->plan && lane->connected < lane->plan->channels) ||
                    lane->completed < lane->released;
    return !lane->driven && (lane->halt_wanted || (lane->attached && has_work));
}

void lane_nudge(struct lane *lane) {
    if (lane->continuations_due || lane_can_drive(lane))
        pthread_cond_signal(&lane->wake);
}

void lane_attach(struct lane *lane, struct plan *plan, bool replay) {
    plan_destroy(lane->next_plan);
    lane->next_plan = plan;
    lane->attached = true;
    lane->released = lane->count;
    lane->submitted = lane->enqueued = lane->completed = replay ? 0 : lane->count;
    for (size_t i = 0; replay && i < lane->count; i++) {
        convoy_future *future = lane->log[i];
        future->enqueued = future->complete = future->collective.enqueued = future->collective.done = false;
    }
    lane_nudge(lane);
}

void lane_halt(struct lane *lane) {
    lane->halt_wanted = true;
    if (lane->driven)
        alarm_raise(&lane->alarm);
    lane_nudge(lane);
}

void lane_clear(struct lane *lane) {
    lane->count = lane->released = lane->submitted = lane->enqueued = lane->completed = lane->continued = 0;
}

void lane_release(struct lane *lane) {
    if (lane->released == lane->count)
        return;
    lane->released = lane->count;
    if (lane->driven)
        alarm_raise(&lane->alarm);
    lane_nudge(lane);
}

static bool make_room_for_residual(convoy_future *future) {
    convoy_tensor *room = &future->next_residual;
    const struct signature *signature = &future->collective.signature;
    if (room->count < signature->count || on_device(room) != signature->on_device) {
        memory_free(room, room->data, tensor_bytes(room));
        *room = (convoy_tensor){.count = signature->count, .memory = signature->on_device, future->stream};
        room->data = memory_allocate(room, tensor_bytes(room));
    }
    room->stream = future->stream;
    return (future->collective.next_residual = room->data) || !signature->count;
}

void lane_keep_residuals(const struct lane *lane) {
    for (size_t i = 0; i < lane->count; i++) {
        const struct collective *collective = &lane->log[i]->collective;
        if (collective->residual)
            memory_copy(&lane->log[i]->next_residual, (float *)collective->residual,
                        collective->next_residual, collective->signature.count * sizeof(float));
    }
}

static void order_after_stream(convoy_future *future) {
    if (!future->ready) {
        future->ready = gpu->event_create();
        future->finished = gpu->event_create();
    }
    future->collective.ready = future->ready;
    future->collective.finished = future->finished;
    gpu->record(future->ready, future->stream);
}

convoy_future *lane_append(struct lane *lane, const struct collective *collective, enum channel channel,
                           void *stream) {
    if (lane->count == lane->allocated) {
        if (!array_reserve(&lane->log, &lane->capacity, lane->count + 1, sizeof(convoy_future *)) ||
            !(lane->log[lane->count] = calloc(1, sizeof(convoy_future)))) {
            manager_fail(lane->manager, CONVOY_SYSTEM, "out of memory");
            return NULL;
        }
        lane->allocated++;
    }
    convoy_future *future = lane->log[lane->count];
    *future = (convoy_future){lane,
                              lane->count++,
                              channel,
                              *collective,
                              .stream = stream,
                              future->ready,
                              future->finished,
                              future->next_residual};
    bool pairwise = collective_is_pairwise(collective), device = collective->signature.on_device;
    if (collective->residual && !make_room_for_residual(future))
        manager_fail(lane->manager, CONVOY_SYSTEM, "there is no memory for error feedback");
    if (device)
        order_after_stream(future);
    if (pairwise && ((device && lane->endpoint->backend->on_device) || lane->released < future->index))
        return future;
    /* A receive that is under way may be waiting for this very send, and the GPU must not run out of work. */
    if (device || (pairwise && lane->driven) || lane->released < future->index)
        lane_release(lane);
    lane->released = lane->count;
    if (collective->signature.is_vote)
        return future;
    lane->issued_ms = clock_ms();
    if (lane->asleep || MAX(collective->input_bytes, collective->output_bytes) >= WAKE_BYTES)
        lane_nudge(lane);
    return future;
}

struct extent {
    uintptr_t start, end;
    bool written;
};

static int compare_starts(const void *a, const void *b) {
    uintptr_t x = ((const struct extent *)a)->start, y = ((const struct extent *)b)->start;
    return (x > y) - (x < y);
}

bool lane_can_replay(const struct lane *lane) {
    struct extent *extents = calloc(2 * lane->count + 1, sizeof *extents);
    size_t count = 0;
    bool intact = extents != NULL;
    for (size_t i = 0; i < lane->count && intact; i++) {
        const struct collective *collective = &lane->log[i]->collective;
        uintptr_t input = (uintptr_t)collective->input, output = (uintptr_t)collective->output;
        intact = collective->kind == CONVOY_ALLREDUCE; /* The others depend on who the members are. */
        if (collective->signature.is_vote || !collective->input_bytes)
            continue;
        extents[count++] = (struct extent){input, input + collective->input_bytes, false};
        if (collective->touched)
            extents[count++] = (struct extent){output, output + collective->output_bytes, true};
    }
    if (intact)
        qsort(extents, count, sizeof *extents, compare_starts);
    uintptr_t reach[2] = {0}; /* Of the inputs so far, and of the outputs. */
    for (size_t i = 0; i < count && intact; i++) {
        intact = extents[i].start >= reach[!extents[i].written];
        reach[extents[i].written] = MAX(reach[extents[i].written], extents[i].end);
    }
    free(extents);
    return intact;
}

static void close_groups(struct lane *lane) {
    for (size_t channel = 0; channel < CHANNELS; channel++) {
        group_close(lane->groups[channel]);
        lane->groups[channel] = NULL;
    }
}

static convoy_status take_up_plan(struct lane *lane, struct error *error) {
    struct plan *old = lane->plan, *plan = lane->plan = lane->next_plan;
    lane->next_plan = NULL;
    lane->connected = 0;
    manager_unlock(lane->manager);
    close_groups(lane);
    plan_destroy(old);
    convoy_status status = CONVOY_OK;
    for (size_t channel = 0; channel < plan->channels && !status; channel++) {
        plan->memberships[channel].alarm = &lane->alarm;
        status = group_open(lane->endpoint, &plan->memberships[channel], &lane->groups[channel], error);
    }
    manager_lock(lane->manager);
    return status;
}

static void submit_what_fits(struct lane *lane, struct group *group) {
    for (; lane->submitted < lane->released; lane->submitted++) {
        struct collective *next = &lane->log[lane->submitted]->collective;
        /* A vote passes only after the work on the GPU has really finished. */
        size_t first = next->signature.is_vote ? lane->completed : lane->enqueued;
        if (lane->submitted > first &&
            !(collective_is_pairwise(next) && collective_is_pairwise(&lane->log[first]->collective)))
            return;
        lane->log[lane->submitted]->began_us = lane->manager->trace.file ? clock_us() : 0;
        group_submit(group, next);
    }
}

static void collect(struct lane *lane) {
    for (size_t i = lane->completed; i < lane->submitted; i++) {
        convoy_future *future = lane->log[i];
        future->ended_us = future->began_us && !future->complete ? clock_us() : future->ended_us;
        future->complete = future->collective.done;
        future->enqueued = future->complete || future->collective.enqueued;
    }
    while (lane->enqueued < lane->submitted && lane->log[lane->enqueued]->enqueued)
        lane->enqueued++;
    size_t before = lane->completed;
    while (lane->completed < lane->submitted && lane->log[lane->completed]->complete)
        lane->completed++;
    const convoy_future *last = lane->completed > before ? lane->log[lane->completed - 1] : NULL;
    if (last && last->collective.signature.is_vote && lane->hooks.voted)
        lane->hooks.voted(lane->manager, last->channel);
}

static convoy_status advance(struct lane *lane, uint64_t deadline_ms, struct error *error) {
    bool connecting = lane->connected < lane->plan->channels;
    struct group *group = lane->groups[connecting ? lane->connected : lane->log[lane->completed]->channel];
    if (!connecting)
        submit_what_fits(lane, group);
    manager_unlock(lane->manager);
    convoy_status status = group_advance(group, deadline_ms, error);
    manager_lock(lane->manager);
    if (status == CONVOY_OK && connecting)
        lane->connected++;
    else if (status == CONVOY_OK)
        collect(lane);
    return status;
}

static void come_to_halt(struct lane *lane, const struct error *error) {
    /* Groups from before the newest plan say nothing about its members. */
    const struct group *members = lane->next_plan ? NULL : lane->groups[CHANNEL_MEMBERS];
    struct error stuck;
    manager_unlock(lane->manager);
    for (size_t channel = 0; channel < CHANNELS && lane->attached; channel++)
        if (lane->groups[channel] && group_abort(lane->groups[channel], &stuck))
            error = &stuck;
    manager_lock(lane->manager);
    lane->attached = lane->halt_wanted = false;
    lane->hooks.halted(lane->manager, error, members ? members->suspects : NULL);
}

void lane_drive(struct lane *lane, uint64_t deadline_ms) {
    struct error error;
    convoy_status status = CONVOY_OK;
    lane->driven = true;
    alarm_clear(&lane->alarm);
    if (!lane->halt_wanted)
        status = lane->next_plan ? take_up_plan(lane, &error) : advance(lane, deadline_ms, &error);
    if (lane->halt_wanted || is_error(status))
        come_to_halt(lane, is_error(status) ? &error : NULL);
    lane->driven = false;
    manager_changed(lane->manager);
}

static void *run_lane(void *argument) {
    struct lane *lane = argument;
    manager_lock(lane->manager);
    while (!lane->stopping) {
        if (future_continue_next(lane))
            continue;
        uint64_t now = clock_ms();
        if (lane_can_drive(lane)) {
            lane_drive(lane, now + MANAGER_POLL_MS);
        } else {
            lane->asleep = now >= lane->issued_ms + DOZE_MS;
            manager_sleep(lane->manager, &lane->wake, now + (lane->asleep ? IDLE_MS : 1));
            lane->asleep = false;
        }
    }
    manager_unlock(lane->manager);
    return NULL;
}

convoy_status lane_start(struct lane *lane, const struct backend *backend, const struct address *host,
                         struct error *error) {
    if (backend->listen(backend, host, &lane->endpoint, error))
        return error->status;
    pthread_cond_init(&lane->wake, NULL);
    if (!alarm_init(&lane->alarm))
        return fail(error, CONVOY_SYSTEM, "cannot make an event descriptor: %s", strerror(errno));
    lane->started = !thread_start(&lane->thread, "convoy-engine", run_lane, lane, error);
    return lane->started ? CONVOY_OK : error->status;
}

void lane_stop(struct lane *lane) {
    if (!lane->endpoint)
        return;
    if (lane->started) {
        manager_lock(lane->manager);
        lane->stopping = true;
        alarm_raise(&lane->alarm);
        pthread_cond_signal(&lane->wake);
        manager_unlock(lane->manager);
        pthread_join(lane->thread, NULL);
    }
    close_groups(lane);
    lane->endpoint->backend->unlisten(lane->endpoint);
    if (lane->alarm.descriptor >= 0)
        close(lane->alarm.descriptor);
    plan_destroy(lane->plan);
    plan_destroy(lane->next_plan);
    for (size_t i = 0; i < lane->allocated; i++) {
        if (lane->log[i]->ready) {
            gpu->event_destroy(lane->log[i]->ready);
            gpu->event_destroy(lane->log[i]->finished);
        }
        memory_free(&lane->log[i]->next_residual, lane->log[i]->next_residual.data,
                    tensor_bytes(&lane->log[i]->next_residual));
        free(lane->log[i]);
    }
    free(lane->log);
}

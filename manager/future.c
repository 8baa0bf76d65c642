/* Hands out results. */
#include "manager/manager.h"

#include <utlist.h>

/* With `or_enqueued`, a result counts that will be whole once the GPU gets to the future's event. */
static convoy_status status_of(const convoy_future *future, bool or_enqueued) {
    const convoy_manager *manager = future->lane->manager;
    const struct step_core *core = &manager->core;
    bool whole = future->complete || (or_enqueued && future->enqueued);
    if (is_error(core->end))
        return core->end;
    if (future->lane == &manager->inside)
        return whole ? CONVOY_OK : core->end ? CONVOY_DISCARDED : CONVOY_PENDING;
    if (!step_is_undecided(core))
        return core->outcome;
    /* From the halt to the verdict, a result that was read might be replayed to another. */
    return whole && step_is_running(core) ? CONVOY_OK : CONVOY_PENDING;
}

convoy_status future_status(const convoy_future *future) {
    return status_of(future, false);
}

static convoy_status hand_out(const convoy_future *future) {
    convoy_manager *manager = future->lane->manager;
    convoy_status status = status_of(future, true);
    manager->result_read |= status == CONVOY_OK && future->lane == &manager->across;
    if (status == CONVOY_OK && future->enqueued && !future->complete)
        gpu->await(future->finished, future->stream);
    return status;
}

static bool is_ready(convoy_manager *manager, void *future) {
    (void)manager;
    return status_of(future, true) != CONVOY_PENDING;
}

bool future_await(convoy_future *future, uint64_t deadline_ms) {
    return manager_wait(future->lane->manager,
                        &(struct wait){is_ready, future, future->lane, "a collective", deadline_ms});
}

convoy_status convoy_future_wait(convoy_future *future, int64_t timeout_ms) {
    if (!future)
        return CONVOY_INVALID;
    convoy_manager *manager = future->lane->manager;
    manager_lock(manager);
    lane_release(future->lane);
    if (timeout_ms)
        future_await(future, timeout_ms < 0 ? 0 : clock_ms() + (uint64_t)timeout_ms + 1);
    else
        lane_nudge(future->lane);
    return manager_return(manager, hand_out(future));
}

convoy_status convoy_future_poll(convoy_future *future) {
    return convoy_future_wait(future, 0);
}

convoy_status convoy_future_then(convoy_future *future, convoy_continuation *function, void *context) {
    if (!future || !function)
        return CONVOY_INVALID;
    struct lane *lane = future->lane;
    convoy_manager *manager = lane->manager;
    struct continuation *continuation = malloc(sizeof *continuation);
    manager_lock(manager);
    if (!continuation)
        manager_fail(manager, CONVOY_SYSTEM, "out of memory");
    if (continuation && manager->in_step) {
        *continuation = (struct continuation){function, context};
        LL_APPEND(future->continuations, continuation);
        lane->continued = MIN(lane->continued, future->index);
        lane->continuations_due++;
        lane_release(lane);
        lane_nudge(lane);
        return manager_return(manager, CONVOY_OK);
    }
    free(continuation);
    convoy_status status = future_status(future), result = manager_return(manager, CONVOY_OK);
    function(context, status);
    return result;
}

bool future_continue_next(struct lane *lane) {
    if (!lane->continuations_due)
        return false;
    while (!lane->log[lane->continued]->continuations)
        lane->continued++;
    /* Sends and receives may complete out of order. */
    convoy_future *future = NULL;
    for (size_t i = lane->continued; !future && (i == lane->continued || i < lane->submitted); i++)
        if (lane->log[i]->continuations && future_status(lane->log[i]) != CONVOY_PENDING)
            future = lane->log[i];
    if (!future)
        return false;
    struct continuation *continuation = future->continuations;
    convoy_status status = hand_out(future);
    future->continuations = continuation->next;
    manager_unlock(lane->manager);
    continuation->function(continuation->context, status);
    free(continuation);
    manager_lock(lane->manager);
    lane->continuations_due--;
    manager_changed(lane->manager);
    return true;
}

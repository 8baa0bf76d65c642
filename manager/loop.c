/* The two ends of a step: convoy_next_step and convoy_commit. */
#include "manager/manager.h"

#include <string.h>

static void forget_last_step(convoy_manager *manager) {
    lane_clear(&manager->across);
    lane_clear(&manager->inside);
    manager->voting = manager->result_read = manager->has_mean = manager->has_weight = false;
}

static void enter(convoy_manager *manager) {
    const struct step_core *core = &manager->core;
    forget_last_step(manager);
    manager->in_step = true;
    manager->step = (convoy_step){.index = core->step,
                                  .batches = core->batches,
                                  .batch_count = core->batch_count,
                                  .member = core->quorum->self,
                                  .member_count = (uint32_t)core->quorum->n_members,
                                  .rank = manager->config.rank,
                                  .ranks = manager->config.settings.ranks,
                                  .retries = manager->retries,
                                  .is_leader = core->leads,
                                  .was_refused = core->was_refused};
    manager->weight = (double)core->batch_count;
    memset(manager->skipped, 0, core->batch_count * sizeof *manager->skipped);
    manager->trace.entered_us = manager->entered_us = clock_us();
    manager->waited_us = 0;
    audit_if_due(manager);
}

/* The stall timeout follows this, so it rises at once and falls slowly. */
static void time_last_step(convoy_manager *manager) {
    uint64_t busy_us = manager->entered_us ? clock_us() - manager->entered_us - manager->waited_us : 0;
    manager->step_ms = MAX(busy_us / 1000, manager->step_ms - manager->step_ms / 16);
    manager->entered_us = 0;
}

static void check_order_of_calls(convoy_manager *manager) {
    struct error error;
    if (manager->in_step)
        manager_fail(manager, CONVOY_INVALID, "step %" PRIu64 " was begun but convoy_commit was not called",
                     manager->step.index);
    else if (manager->control && state_is_empty(&manager->state))
        manager_fail(manager, CONVOY_INVALID,
                     "no state is tracked, so replicas could not be made equal; call convoy_track");
    else if (!manager->state.sealed && state_seal(&manager->state, &error))
        manager_fail(manager, error.status, "%s", error.text);
    else if (atomic_load(&manager->cancelled))
        manager_fail(manager, CONVOY_CANCELLED, "convoy_cancel was called");
}

/* The lighthouse lets a replica go once the others can spare it. If it cannot be asked, a leave does not
 * wait. */
static bool has_turn(convoy_manager *manager, void *out) {
    enum step_turn *turn = out;
    struct step_core *core = &manager->core;
    /* A joiner of the next quorum must not find the snapshot of an attempt that was never entered. */
    if (!core->open)
        heal_withdraw(manager);
    if (core->phase == WIRE__PHASE__PHASE_READY && atomic_load(&manager->leaving) && manager->control &&
        !control_is_connected(manager->control)) {
        core->leaves_last = true; /* For all that it knows. */
        step_quit(core, CONVOY_LEFT, "");
    }
    *turn = step_next(core);
    manager_act(manager);
    return *turn != TURN_WAIT || core->stage == STAGE_UNPREPARED;
}

static convoy_status end_loop(convoy_manager *manager) {
    convoy_status end = manager->core.end;
    manager_settle(manager);
    manager->in_step = false;
    if (!manager->told_end && !is_error(end))
        save_at_end(manager);
    if (!manager->told_end && end == CONVOY_LATE)
        manager_note(manager, CONVOY_LOG_WARNING,
                     "the run has finished without this replica; there is nothing left to do");
    if (!manager->told_end && end == CONVOY_LEFT)
        manager_note(manager, CONVOY_LOG_INFO, "left the job after %" PRIu64 " steps",
                     manager->core.tag.steps);
    manager->told_end |= !is_error(end);
    return manager_return(manager, end);
}

convoy_status convoy_next_step(convoy_manager *manager, convoy_step *step) {
    if (!manager)
        return CONVOY_SYSTEM;
    manager->trace.asked_us = manager->trace.file ? clock_us() : 0;
    manager_lock(manager);
    check_order_of_calls(manager);
    time_last_step(manager);
    save_if_due(manager);
    for (uint64_t began_ms = clock_ms();;) {
        enum step_turn turn = TURN_WAIT;
        manager_wait(manager,
                     &(struct wait){has_turn, &turn, &manager->across, "a quorum", .since_ms = began_ms});
        if (turn == TURN_END)
            return end_loop(manager);
        if (turn == TURN_PREPARE)
            (manager->core.start->restore ? restore_from_store : heal_prepare)(manager);
        if (turn == TURN_CLOSE) {
            save_at_end(manager);
            forget_last_step(manager);
            vote_cast(manager);
        }
        if (turn == TURN_ENTER) {
            enter(manager);
            if (is_error(manager->core.end))
                return end_loop(manager);
            *step = manager->step;
            manager_unlock(manager);
            return CONVOY_OK;
        }
    }
}

static bool inside_is_drained(convoy_manager *manager, void *unused) {
    (void)unused;
    return manager->inside.completed == manager->inside.count && !manager->inside.continuations_due;
}

static bool across_is_drained(convoy_manager *manager, void *unused) {
    (void)unused;
    const struct lane *lane = &manager->across;
    bool all_complete = lane->completed == lane->count && step_is_running(&manager->core);
    return (all_complete || !step_is_undecided(&manager->core)) && !lane->continuations_due;
}

static bool is_decided(convoy_manager *manager, void *unused) {
    (void)unused;
    return !step_is_undecided(&manager->core);
}

static void count_outcome(convoy_manager *manager, convoy_status outcome) {
    manager->progress.committed += outcome == CONVOY_OK;
    manager->progress.discarded += outcome != CONVOY_OK;
    manager->retries = outcome == CONVOY_OK ? 0 : manager->retries + 1;
    if (outcome == CONVOY_OK)
        manager->last_veto[0] = '\0';
    else if (manager->retries >= manager->config.max_discards)
        manager_fail(manager, CONVOY_FAILED,
                     "step %" PRIu64 " was discarded %u times in a row (max_discards)%s%s",
                     manager->step.index, manager->retries,
                     *manager->last_veto ? "; this replica vetoed it: " : "", manager->last_veto);
    else if (!manager->core.end)
        manager_note(manager, CONVOY_LOG_INFO, "step %" PRIu64 " was discarded", manager->step.index);
}

convoy_status convoy_commit(convoy_manager *manager) {
    if (!manager)
        return CONVOY_SYSTEM;
    manager->trace.committing_us = manager->trace.file ? clock_us() : 0;
    manager_lock(manager);
    if (!manager->in_step) {
        manager_fail(manager, CONVOY_INVALID, "convoy_commit needs a step; call convoy_next_step first");
        return manager_return(manager, CONVOY_INVALID);
    }
    if (manager_wait(manager, &(struct wait){inside_is_drained, NULL, &manager->inside, "the other ranks"}) &&
        manager_wait(manager,
                     &(struct wait){across_is_drained, NULL, &manager->across, "the step's collectives"}) &&
        step_is_undecided(&manager->core)) {
        vote_cast(manager);
        manager_wait(manager, &(struct wait){is_decided, NULL, &manager->across, "the vote"});
    }
    if (manager->core.end)
        manager_settle(manager);
    convoy_status outcome = manager->core.outcome;
    manager->in_step = manager->voting = false;
    count_outcome(manager, outcome);
    heal_withdraw(manager);
    if (outcome == CONVOY_OK)
        manager_unlock(manager); /* The others commit too, whatever has happened to this process since. */
    else
        outcome = manager_return(manager, outcome);
    if (outcome == CONVOY_OK) {
        lane_keep_residuals(&manager->across);
        lane_keep_residuals(&manager->inside);
    }
    trace_step(manager, outcome);
    return outcome;
}

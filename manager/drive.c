/* Feeds the step's rules with what the engine and the lighthouse say, carries out their actions, and waits.
 */
#include "manager/manager.h"

enum { INSIDE_LINK_TIMEOUT_MS = 60000 };

void manager_changed(convoy_manager *manager) {
    if (manager->has_sleeper)
        pthread_cond_signal(&manager->changed);
    if (manager->across.continuations_due)
        lane_nudge(&manager->across);
    if (manager->inside.continuations_due)
        lane_nudge(&manager->inside);
}

/* Longer than the heartbeat timeout, so that the lighthouse is first to notice a silent replica. */
static struct plan *plan_quorum(const struct config *config, const Wire__Quorum *quorum) {
    uint64_t timeout_ms = (uint64_t)config->settings.heartbeat_timeout_ms * 3 / 2;
    uint32_t ranks = config->settings.ranks;
    struct plan *plan = plan_create(quorum->secret, config->settings.stall_timeout_ms);
    bool whole =
        plan && plan_add_group(plan, quorum->id, quorum->self, (uint32_t)quorum->n_members, timeout_ms);
    for (uint32_t i = 0; whole && i < quorum->n_members; i++)
        plan_set_peer(plan, i, quorum->members[i]->name, quorum->members[i]->addresses->across);
    if (whole && ranks > 1) {
        /* A rank gets here only once it has reached the other replicas, which may take it a whole timeout. */
        whole = quorum->n_siblings == ranks &&
                plan_add_group(plan, ~quorum->id, config->rank, ranks, 2 * timeout_ms);
        for (uint32_t i = 0; whole && i < ranks; i++)
            plan_set_peer(plan, i, NULL, quorum->siblings[i]);
    }
    if (!whole)
        plan_destroy(plan);
    return whole ? plan : NULL;
}

static void attach(convoy_manager *manager) {
    struct step_core *core = &manager->core;
    struct plan *plan = plan_quorum(&manager->config, core->quorum);
    if (!plan) {
        step_quit(core, CONVOY_SYSTEM, "out of memory");
        return;
    }
    lane_attach(&manager->across, plan, step_is_undecided(core));
    /* The loop may have gone on after the report that made this a replay. */
    if (step_is_undecided(core) && !lane_can_replay(&manager->across))
        step_abandon(core);
}

void manager_act(convoy_manager *manager) {
    struct step_core *core = &manager->core;
    while (core->actions.halt || core->actions.attach || core->actions.report) {
        struct step_actions actions = core->actions;
        core->actions = (struct step_actions){0};
        if (actions.halt)
            lane_halt(&manager->across);
        if (actions.attach)
            attach(manager);
        manager->report_due |= actions.report;
        if (actions.report && manager->control)
            control_wake(manager->control);
        else if (actions.report)
            solo_answer(manager);
    }
    if (core->end && manager->inside.attached)
        lane_halt(&manager->inside);
    manager_changed(manager);
}

static void take_family(convoy_manager *manager, const Wire__Family *family) {
    uint32_t ranks = manager->config.settings.ranks;
    if (manager->core.family || manager->core.end || ranks == 1 || family->n_addresses != ranks)
        return;
    struct plan *plan = plan_create(family->secret, manager->config.settings.stall_timeout_ms);
    if (!plan || !plan_add_group(plan, family->id, manager->config.rank, ranks, INSIDE_LINK_TIMEOUT_MS)) {
        plan_destroy(plan);
        step_quit(&manager->core, CONVOY_SYSTEM, "out of memory");
        return;
    }
    for (uint32_t i = 0; i < ranks; i++)
        plan_set_peer(plan, i, NULL, family->addresses[i]);
    manager->core.family = family->id;
    lane_attach(&manager->inside, plan, true);
}

static void take_notice(convoy_manager *manager, const Wire__Notice *notice) {
    if (notice->progress)
        manager->progress_ms = clock_ms();
    if (notice->drain)
        convoy_leave(manager);
    if (*notice->text)
        manager_note(manager, notice->warning ? CONVOY_LOG_WARNING : CONVOY_LOG_INFO, "%s", notice->text);
}

void manager_take_order(convoy_manager *manager, Wire__Order *order) {
    if (order->body_case == WIRE__ORDER__BODY_FAMILY)
        take_family(manager, order->family);
    else if (order->body_case == WIRE__ORDER__BODY_NOTICE)
        take_notice(manager, order->notice);
    else
        step_order(&manager->core, order);
    if (order->body_case == WIRE__ORDER__BODY_START)
        manager->started_us = clock_us();
    if (order->body_case == WIRE__ORDER__BODY_VERDICT && manager->core.actions.attach) {
        manager->progress.replays++;
        manager_note(manager, CONVOY_LOG_DEBUG, "step %" PRIu64 " goes on among %zu", manager->core.step,
                     manager->core.quorum->n_members);
    }
    manager_act(manager);
}

static void across_halted(convoy_manager *manager, const struct error *error, const bool *suspects) {
    const struct lane *lane = &manager->across;
    bool undecided = step_is_undecided(&manager->core);
    /* The loop votes only once all its collectives are complete, but a replay starts them over. */
    bool reached_vote = manager->voting && lane->completed < lane->count &&
                        lane->log[lane->completed]->collective.signature.is_vote;
    struct step_halt halt = {reached_vote, undecided && !manager->result_read && lane_can_replay(lane), error,
                             suspects};
    if (error && error->status == CONVOY_SYSTEM)
        step_quit(&manager->core, error->status, error->text);
    else if (error && !manager->core.end)
        manager_note(manager, error->status == CONVOY_MISMATCH ? CONVOY_LOG_WARNING : CONVOY_LOG_INFO,
                     "regrouping: %s", error->text);
    step_halted(&manager->core, &halt);
    manager_act(manager);
}

static void inside_halted(convoy_manager *manager, const struct error *error, const bool *suspects) {
    (void)suspects;
    if (error)
        manager_fail(manager, error->status == CONVOY_UNREACHABLE ? CONVOY_FAILED : error->status,
                     "inside this replica, %s", error->text);
}

const struct lane_hooks across_hooks = {vote_count, across_halted}, inside_hooks = {NULL, inside_halted};

static void pass_time(convoy_manager *manager, struct lane *lane, uint64_t deadline_ms) {
    lane_nudge(lane == &manager->across ? &manager->inside : &manager->across);
    if (lane_can_drive(lane)) {
        lane_drive(lane, deadline_ms);
    } else {
        manager->has_sleeper = true;
        manager_sleep(manager, &manager->changed, deadline_ms);
        manager->has_sleeper = false;
    }
}

void manager_give_up_if_due(convoy_manager *manager, const char *what, uint64_t since_ms) {
    if (manager->config.while_waiting && clock_ms() >= MAX(since_ms, manager->polled_ms) + MANAGER_POLL_MS) {
        manager->polled_ms = clock_ms();
        manager_unlock(manager);
        manager->config.while_waiting(manager->config.waiting_context);
        manager_lock(manager);
    }
    bool alone = manager->control && !control_is_connected(manager->control);
    if (atomic_load(&manager->cancelled))
        manager_fail(manager, CONVOY_CANCELLED, "convoy_cancel was called");
    else if (clock_ms() > MAX(since_ms, manager->progress_ms) + manager->config.timeout_ms)
        manager_fail(manager, CONVOY_TIMEOUT, "waited %u ms (timeout_ms) for %s%s%s",
                     manager->config.timeout_ms, what, alone ? ", and cannot reach the lighthouse at " : "",
                     alone ? manager->config.lighthouse : "");
}

bool manager_wait(convoy_manager *manager, const struct wait *wait) {
    lane_release(&manager->across);
    lane_release(&manager->inside);
    if (wait->is_over(manager, wait->argument))
        return true;
    uint64_t start_us = clock_us(), now_us = start_us;
    uint64_t since_ms = wait->since_ms ? wait->since_ms : start_us / 1000;
    bool over = false;
    manager->waiting = true;
    do {
        uint64_t slice_end = now_us / 1000 + MANAGER_POLL_MS;
        if (!manager->core.end)
            pass_time(manager, wait->lane, wait->deadline_ms ? MIN(slice_end, wait->deadline_ms) : slice_end);
        manager_give_up_if_due(manager, wait->what, since_ms);
        over = wait->is_over(manager, wait->argument);
        now_us = clock_us();
    } while (!over && !manager->core.end && (!wait->deadline_ms || now_us / 1000 < wait->deadline_ms));
    manager->waiting = false;
    manager->waited_us += now_us - start_us;
    manager->progress.waited_ms += (double)(now_us - start_us) / 1000;
    lane_nudge(wait->lane);
    return over;
}

static bool is_settled(const struct lane *lane) {
    return !lane->started || !(lane->driven || lane->halt_wanted || lane->continuations_due);
}

void manager_settle(convoy_manager *manager) {
    while (!is_settled(&manager->across))
        pass_time(manager, &manager->across, clock_ms() + MANAGER_POLL_MS);
    while (!is_settled(&manager->inside))
        pass_time(manager, &manager->inside, clock_ms() + MANAGER_POLL_MS);
}

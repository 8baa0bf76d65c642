/* Makes a quorum's first step possible: sources serve their state, and joiners fetch and apply it. */
#include "manager/manager.h"

#include "checkpoint/fetch.h"
#include <string.h>

enum { SILENCE_TIMEOUTS = 5 }; /* Heartbeat timeouts: the lighthouse is first to notice a frozen source. */

struct heal {
    convoy_manager *manager;
    const Wire__Member *source;
    struct tag tag;
    bool model_differs;
    struct snapshot *snapshot;
    struct error error;
};

void heal_withdraw(convoy_manager *manager) {
    struct snapshot *served = manager->served;
    if (!served)
        return;
    manager->served = NULL;
    manager_unlock(manager);
    snapshot_server_publish(manager->server, NULL, "");
    snapshot_release(served);
    manager_lock(manager);
}

/* The ledger changes only on this thread, or in a step that this thread has entered. */
convoy_status manager_snapshot(convoy_manager *manager, struct tag tag, struct snapshot **snapshot,
                               struct error *error) {
    struct ledger *ledger = &manager->core.ledger;
    struct position position = {tag,
                                manager->config.rank,
                                manager->config.settings.ranks,
                                ledger->cursor,
                                ledger->returned,
                                ledger->returned_count};
    return state_snapshot(&manager->state, &position, snapshot, error);
}

bool manager_apply(convoy_manager *manager, const struct snapshot *snapshot, struct ledger *ledger) {
    const struct position *position = &snapshot->position;
    ledger->cursor = position->cursor;
    ledger->returned_count = position->returned_count;
    memcpy(ledger->returned, position->returned, position->returned_count * sizeof *ledger->returned);
    struct error error;
    manager_unlock(manager);
    convoy_status status = state_restore(&manager->state, snapshot, true, &error);
    manager_lock(manager);
    if (status)
        manager_fail(manager, status, "%s", error.text);
    return !status;
}

void manager_count_progress(convoy_manager *manager, const char *what, size_t bytes) {
    manager->moved_bytes += bytes;
    if (bytes)
        manager->progress_ms = clock_ms();
    manager_give_up_if_due(manager, what, manager->started_us / 1000);
}

/* Called without the lock. */
static convoy_status serve(convoy_manager *manager, const Wire__Start *start, struct error *error) {
    if (manager_snapshot(manager, tag_from_wire(start->tag), &manager->served, error))
        return error->status;
    snapshot_server_publish(manager->server, snapshot_retain(manager->served), start->quorum->secret);
    return CONVOY_OK;
}

static convoy_status inspect(void *context, const struct snapshot *snapshot, struct error *error) {
    struct heal *heal = context;
    const struct config *config = &heal->manager->config;
    if (!position_is(&snapshot->position, heal->tag, config->rank, config->settings.ranks))
        return fail(error, CONVOY_CORRUPT, "the snapshot is not of the step and rank that were asked for");
    heal->model_differs =
        state_match(&heal->manager->state, snapshot, true, config->replica, heal->source->name, error);
    return heal->model_differs ? error->status : CONVOY_OK;
}

static bool watch(void *context, size_t bytes) {
    struct heal *heal = context;
    convoy_manager *manager = heal->manager;
    manager_lock(manager);
    manager_count_progress(manager, "a snapshot", bytes);
    bool wanted = step_can_prepare(&manager->core);
    manager_unlock(manager);
    return wanted;
}

/* Called without the lock. */
static convoy_status fetch(struct heal *heal, const char *secret) {
    convoy_manager *manager = heal->manager;
    struct fetch request = {.address = heal->source->addresses->snapshots,
                            .secret = secret,
                            .silence_ms =
                                SILENCE_TIMEOUTS * (uint64_t)manager->config.settings.heartbeat_timeout_ms,
                            .logger = &manager->logger,
                            .inspect = inspect,
                            .watch = watch,
                            .context = heal,
                            .pin = manager->config.trust.certificates ? heal->source->addresses->pin : NULL};
    convoy_status status = snapshot_fetch(&request, &heal->snapshot, &heal->error);
    if (status && !heal->model_differs)
        error_set(&heal->error, status, "the heal from %s failed: %s", heal->source->name, heal->error.text);
    return status;
}

static void apply(struct heal *heal) {
    convoy_manager *manager = heal->manager;
    struct ledger ledger;
    if (!manager_apply(manager, heal->snapshot, &ledger))
        return;
    manager->progress.heals++;
    manager->progress.last_heal_ms = clock_ms_since(manager->started_us);
    manager_note(manager, heal->tag.steps ? CONVOY_LOG_INFO : CONVOY_LOG_DEBUG,
                 "healed to step %" PRIu64 " from %s: %.1f MiB in %.1f ms", heal->tag.steps,
                 heal->source->name, (double)heal->snapshot->size / MIB, manager->progress.last_heal_ms);
    step_prepared(&manager->core, &ledger);
}

/* Returns whether this rank has done its part. */
static bool transfer(struct heal *heal) {
    convoy_manager *manager = heal->manager;
    const Wire__Start *start = manager->core.start;
    bool serves = step_must_serve(&manager->core);
    if (!step_can_prepare(&manager->core)) {
        error_set(&heal->error, CONVOY_CANCELLED, "its source was lost before the heal began");
        return false;
    }
    if (!serves && !heal->source)
        return true;
    manager_unlock(manager);
    uint64_t start_us = clock_us();
    convoy_status status = serves ? serve(manager, start, &heal->error) : fetch(heal, start->quorum->secret);
    trace_span(manager, serves ? "snapshot" : "heal", start_us);
    manager_lock(manager);
    if (status && (serves || heal->model_differs))
        manager_fail(manager, status, "%s", heal->error.text);
    else if (status && !manager->core.end)
        manager_note(manager, CONVOY_LOG_WARNING, "%s", heal->error.text);
    return !status;
}

static bool has_joiners(const Wire__Quorum *quorum) {
    for (size_t i = 0; quorum && i < quorum->n_members; i++)
        if (quorum->members[i]->source)
            return true;
    return false;
}

void heal_prepare(convoy_manager *manager) {
    struct step_core *core = &manager->core;
    struct heal heal = {manager, step_source(core), tag_from_wire(core->start->tag)};
    bool able = transfer(&heal), differs = false;
    uint8_t trouble = able ? 0 : RANK_UNABLE;
    manager->auditor.due |= manager->auditor.suspect || has_joiners(core->start->quorum);
    /* No rank touches its state, or enters the step, unless all can. */
    if (!vote_among_ranks(manager, &trouble, 0, &differs) || trouble)
        step_declined(core, able ? NULL : heal.error.text);
    else if (heal.snapshot)
        apply(&heal);
    else
        step_prepared(core, NULL);
    manager_act(manager);
    if (heal.snapshot) {
        manager_unlock(manager);
        snapshot_release(heal.snapshot);
        manager_lock(manager);
    }
}

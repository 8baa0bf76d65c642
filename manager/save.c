/* When checkpoints are written, and by whom. The vote settles both, so that all ranks of the writer agree. */
#include "manager/manager.h"

#include "base/thread.h"

enum { SAVE_BY_STEP = 2 }; /* Such a one is left out if it cannot start on time. The others wait. */

/* The last member is a spare if there is one, and seldom the source of a heal. */
static bool is_writer(const struct step_core *core) {
    return core->quorum->self + 1 == core->quorum->n_members;
}

/* A save is lost with its writer, and is never begun if its step commits by a verdict. */
static void make_up_for_failures(convoy_manager *manager) {
    struct saver *saver = &manager->saver;
    bool writer_lost = saver->pending_writer && !step_has_member(&manager->core, saver->pending_writer);
    saver->wanted |= writer_lost || (saver->proposed_step && saver->proposed_step <= manager->core.tag.steps);
}

void save_propose(convoy_manager *manager, uint8_t flags[VOTE_FLAGS]) {
    const struct config *config = &manager->config;
    struct saver *saver = &manager->saver;
    if (!config->settings.has_store)
        return;
    make_up_for_failures(manager);
    bool by_step = config->checkpoint_every && (manager->core.step + 1) % config->checkpoint_every == 0;
    bool by_time = config->checkpoint_seconds && saver->last_ms &&
                   clock_ms() >= saver->last_ms + 1000 * (uint64_t)config->checkpoint_seconds;
    flags[VOTE_SAVE] = by_step ? SAVE_BY_STEP : by_time || saver->wanted;
    flags[VOTE_SAVING] = saver->writing;
    saver->proposed_step = by_step ? manager->core.step + 1 : 0;
}

void save_take_result(convoy_manager *manager, const uint8_t flags[VOTE_FLAGS]) {
    struct saver *saver = &manager->saver;
    saver->last_ms = saver->last_ms ? saver->last_ms : clock_ms();
    saver->proposed_step = 0;
    /* A replay may have lost the writer since the proposal. */
    make_up_for_failures(manager);
    saver->pending_writer = flags[VOTE_SAVING] ? saver->pending_writer : 0;
    if (!flags[VOTE_SAVE] || flags[VOTE_VETO] || flags[VOTE_DIFFERS])
        return;
    if (!flags[VOTE_SAVING]) {
        const Wire__Quorum *quorum = manager->core.quorum;
        saver->pending_writer = quorum->members[quorum->n_members - 1]->id;
        saver->due = is_writer(&manager->core);
        saver->wanted = false;
        saver->last_ms = clock_ms();
    } else if (flags[VOTE_SAVE] == SAVE_BY_STEP && saver->writing && !saver->told_slow) {
        saver->told_slow = true;
        manager_note(manager, CONVOY_LOG_WARNING,
                     "checkpoints are due faster than they can be written, so some are left out");
    }
}

static bool watch(void *context, size_t bytes) {
    convoy_manager *manager = context;
    manager_lock(manager);
    if (manager->saver.awaited)
        manager_count_progress(manager, "a checkpoint", bytes);
    bool wanted = !manager->saver.cancelled && !atomic_load(&manager->cancelled);
    manager_unlock(manager);
    return wanted;
}

static void *write_snapshot(void *argument) {
    convoy_manager *manager = argument;
    struct saver *saver = &manager->saver;
    struct save save = {manager->config.store, saver->writer, manager->config.checkpoint_keep, watch,
                        manager};
    struct tag tag = saver->snapshot->position.tag;
    struct error error;
    bool completed = false;
    uint64_t start_us = clock_us();
    convoy_status status = store_save(&save, saver->snapshot, &completed, &error);
    snapshot_release(saver->snapshot);
    manager_lock(manager);
    if (status)
        manager_note(manager, status == CONVOY_CANCELLED ? CONVOY_LOG_WARNING : CONVOY_LOG_ERROR, "%s",
                     error.text);
    else if (completed)
        manager_note(manager, CONVOY_LOG_INFO, "saved step %" PRIu64 " to %s in %.0f ms", tag.steps,
                     save.store, clock_ms_since(start_us));
    saver->saved = status ? saver->saved : tag;
    manager->progress.checkpoints += !status;
    saver->writing = false;
    manager_unlock(manager);
    return NULL;
}

void save_await(convoy_manager *manager) {
    struct saver *saver = &manager->saver;
    if (!saver->has_thread)
        return;
    saver->awaited = true;
    manager_unlock(manager);
    pthread_join(saver->thread, NULL);
    manager_lock(manager);
    saver->has_thread = saver->awaited = false;
}

/* The training thread is held only for the copy. */
static void start_saving(convoy_manager *manager) {
    struct saver *saver = &manager->saver;
    struct tag tag = manager->core.tag;
    struct error error;
    save_await(manager);
    saver->writer = manager->core.family;
    saver->writing = true;
    saver->cancelled = false;
    manager_unlock(manager);
    bool failed = (!saver->writer && random_fill(&saver->writer, sizeof saver->writer, &error)) ||
                  manager_snapshot(manager, tag, &saver->snapshot, &error);
    saver->has_thread =
        !failed && !thread_start(&saver->thread, "convoy-save", write_snapshot, manager, &error);
    if (!failed && !saver->has_thread)
        snapshot_release(saver->snapshot);
    manager_lock(manager);
    if (saver->has_thread)
        return;
    saver->writing = false;
    if (error.status == CONVOY_SYSTEM)
        manager_note(manager, CONVOY_LOG_ERROR, "cannot save step %" PRIu64 ": %s", tag.steps, error.text);
    else
        manager_fail(manager, error.status, "%s", error.text);
}

void save_if_due(convoy_manager *manager) {
    bool due = manager->saver.due && !is_error(manager->core.end);
    manager->saver.due = false;
    if (due)
        start_saving(manager);
}

/* Before the closing vote the writer saves. If that came to nothing, whoever finishes makes up for it. */
void save_at_end(convoy_manager *manager) {
    const struct step_core *core = &manager->core;
    struct saver *saver = &manager->saver;
    if (!core->settings->has_store || !core->tag.steps)
        return;
    save_await(manager);
    struct tag tag = core->tag;
    bool is_ours = core->end ? core->end == CONVOY_FINISHED || (core->end == CONVOY_LEFT && core->leaves_last)
                             : is_writer(core);
    if (!is_ours || tag_equal(saver->saved, tag))
        return;
    manager_unlock(manager);
    bool is_there = store_has(manager->config.store, tag);
    manager_lock(manager);
    if (!is_there && manager->auditor.suspect) {
        manager_note(manager, CONVOY_LOG_ERROR,
                     "step %" PRIu64 " is not saved, because the replicas' states differed", tag.steps);
    } else if (!is_there) {
        start_saving(manager);
        save_await(manager);
    }
    saver->final_failed = !is_there && !tag_equal(saver->saved, tag);
}

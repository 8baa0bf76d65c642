/* A manager's lifetime, its lock, and the calls that only read or set something. */
#include "manager/manager.h"

#include "base/log_relay.h"
#include "base/thread.h"
#include <string.h>
#include <unistd.h>
#include <utlist.h>

struct note {
    convoy_log_level level;
    struct note *next;
    char text[TEXT_SIZE];
};

void manager_note(convoy_manager *manager, convoy_log_level level, const char *format, ...) {
    struct note *note = level >= manager->logger.level ? calloc(1, sizeof *note) : NULL;
    if (!note)
        return;
    va_list arguments;
    va_start(arguments, format);
    text_vformat(note->text, sizeof note->text, format, arguments);
    va_end(arguments);
    note->level = level;
    LL_APPEND(manager->notes, note);
}

void manager_unlock(convoy_manager *manager) {
    struct note *note = manager->notes;
    manager->notes = NULL;
    pthread_mutex_unlock(&manager->lock);
    for (struct note *next = NULL; note; note = next) {
        next = note->next;
        log_write(&manager->logger, note->level, "%s", note->text);
        free(note);
    }
}

void manager_sleep(convoy_manager *manager, pthread_cond_t *condition, uint64_t deadline_ms) {
    if (manager->notes) {
        manager_unlock(manager);
        manager_lock(manager);
    } else {
        thread_wait(condition, &manager->lock, deadline_ms);
    }
}

void manager_fail(convoy_manager *manager, convoy_status status, const char *format, ...) {
    char text[TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    step_quit(&manager->core, status, text);
    manager_act(manager);
}

convoy_status manager_return(convoy_manager *manager, convoy_status status) {
    if (is_error(manager->core.end)) {
        status = manager->core.end;
        if (!manager->told_end)
            manager_note(manager, CONVOY_LOG_ERROR, "%s", manager->core.detail);
        manager->told_end = true;
    }
    manager_unlock(manager);
    return status;
}

/* A replica of one rank has an inside too, so that a program need not know how many it has. */
static convoy_status start_lone_inside(convoy_manager *manager, struct error *error) {
    struct plan *plan = plan_create("", manager->config.settings.stall_timeout_ms);
    if (!plan || !plan_add_group(plan, 1, 0, 1, UINT32_MAX)) {
        plan_destroy(plan);
        return fail_memory(error);
    }
    manager_lock(manager);
    lane_attach(&manager->inside, plan, true);
    manager_unlock(manager);
    return CONVOY_OK;
}

convoy_status manager_listen(convoy_manager *manager, const struct address *host, struct error *error) {
    const struct config *config = &manager->config;
    bool has_siblings = config->settings.ranks > 1;
    if (lane_start(&manager->across, config->backend, host, error) ||
        lane_start(&manager->inside, config->backend, has_siblings ? host : NULL, error) ||
        (!has_siblings && start_lone_inside(manager, error)))
        return error->status;
    if (!host)
        return CONVOY_OK;
    manager->server_address = *host;
    address_set_port(&manager->server_address, 0);
    return snapshot_server_start(&manager->server_address, &config->identity, &manager->server, error);
}

static convoy_status start(convoy_manager *manager, const convoy_options *options, struct error *error) {
    struct config *config = &manager->config;
    if (config_load(options, config, &manager->logger, error) ||
        (manager->logger.function && log_relay_start(&manager->logger, &manager->log_relay, error)) ||
        step_init(&manager->core, &config->settings, error) || trace_open(manager, error))
        return error->status;
    manager->skipped = calloc(MAX(config->settings.batches_per_step, 1), sizeof *manager->skipped);
    if (!manager->skipped)
        return fail_memory(error);
    if (*config->lighthouse)
        return control_start(manager, error);
    log_info(&manager->logger, "no lighthouse is set (CONVOY_LIGHTHOUSE), so this process trains alone");
    return manager_listen(manager, NULL, error);
}

convoy_status convoy_open(const convoy_options *options, convoy_manager **opened) {
    convoy_manager *manager = calloc(1, sizeof *manager);
    if (!manager) {
        *opened = NULL;
        return CONVOY_SYSTEM;
    }
    pthread_mutex_init(&manager->lock, NULL);
    pthread_cond_init(&manager->changed, NULL);
    manager->owner = getpid();
    manager->across = (struct lane){manager, across_hooks};
    manager->inside = (struct lane){manager, inside_hooks};
    *opened = manager;
    struct error error;
    convoy_status status = start(manager, options, &error);
    manager_lock(manager);
    if (status)
        manager_fail(manager, status, "%s", error.text);
    return manager_return(manager, CONVOY_OK);
}

/* Without a number of steps, a run ends when its loops do. */
static convoy_status end_on_close(const convoy_manager *manager) {
    bool in_good_order = !manager->in_step && manager->core.tag.steps && !atomic_load(&manager->cancelled);
    return !manager->config.settings.steps && in_good_order ? CONVOY_FINISHED : CONVOY_LEFT;
}

convoy_status convoy_close(convoy_manager *manager) {
    if (!manager)
        return CONVOY_SYSTEM;
    if (manager->owner != getpid())
        return CONVOY_OK;
    manager_lock(manager);
    convoy_status status = manager->told_end && is_error(manager->core.end) ? manager->core.end
                           : manager->saver.final_failed                    ? CONVOY_SYSTEM
                                                                            : CONVOY_OK;
    step_quit(&manager->core, end_on_close(manager), "");
    manager_act(manager);
    manager_settle(manager);
    save_await(manager);
    manager_unlock(manager);
    control_stop(manager->control);
    lane_stop(&manager->across);
    lane_stop(&manager->inside);
    snapshot_server_stop(manager->server);
    snapshot_release(manager->served);
    device_trim();
    trace_close(manager);
    log_relay_stop(manager->log_relay);
    step_free(&manager->core);
    state_free(&manager->state);
    free(manager->skipped);
    config_free(&manager->config);
    pthread_cond_destroy(&manager->changed);
    pthread_mutex_destroy(&manager->lock);
    free(manager);
    return status;
}

convoy_status convoy_outcome(convoy_manager *manager) {
    if (!manager)
        return CONVOY_SYSTEM;
    manager_lock(manager);
    return manager_return(manager, manager->core.end);
}

const char *convoy_error(convoy_manager *manager) {
    if (!manager)
        return "out of memory";
    return is_error(convoy_outcome(manager)) ? manager->core.detail : "";
}

convoy_status convoy_fail(convoy_manager *manager, convoy_status error, const char *reason) {
    if (!manager)
        return CONVOY_SYSTEM;
    error = is_error(error) && error <= CONVOY_FAILED ? error : CONVOY_FAILED;
    manager_lock(manager);
    manager_fail(manager, error, "%s", reason ? reason : convoy_status_name(error));
    manager_settle(manager);
    return manager_return(manager, error);
}

void convoy_note_progress(convoy_manager *manager) {
    if (!manager)
        return;
    manager_lock(manager);
    manager->moved_bytes++;
    manager_unlock(manager);
}

void convoy_get_rank(const convoy_manager *manager, uint32_t *rank, uint32_t *ranks) {
    *ranks = manager ? MAX(manager->config.settings.ranks, 1) : 1;
    *rank = manager ? MIN(manager->config.rank, *ranks - 1) : 0;
}

void convoy_leave(convoy_manager *manager) {
    if (manager)
        atomic_store(&manager->leaving, true);
}

void convoy_cancel(convoy_manager *manager) {
    if (manager)
        atomic_store(&manager->cancelled, true);
}

void convoy_hold_joiners(convoy_manager *manager, uint32_t milliseconds) {
    if (!manager || !manager->control)
        return;
    atomic_store(&manager->held_until_ms, milliseconds ? clock_ms() + milliseconds : 0);
    control_wake(manager->control);
}

size_t convoy_look_ahead(convoy_manager *manager, uint64_t *batches, size_t capacity) {
    if (!manager)
        return 0;
    manager_lock(manager);
    size_t count = step_look_ahead(&manager->core, batches, capacity);
    manager_unlock(manager);
    return count;
}

void convoy_get_progress(convoy_manager *manager, convoy_progress *progress) {
    convoy_progress known = {0};
    if (manager) {
        manager_lock(manager);
        const struct step_core *core = &manager->core;
        known = manager->progress;
        known.steps = core->tag.steps;
        known.contributors = core->contributors;
        known.batches = core->used;
        known.batch_count = core->used_count;
        tag_format(core->tag, known.tag);
        manager_unlock(manager);
    }
    known.size = progress->size;
    memcpy(progress, &known, MIN(progress->size, sizeof known));
}

const char *convoy_version(void) {
    return CONVOY_VERSION;
}

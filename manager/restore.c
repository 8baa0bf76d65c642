/* Resumes from the durable store. Each Start with `restore` tries one checkpoint, so that the ranks of a
 * replica move on to the one before together. */
#include "manager/manager.h"

#include "base/hash.h"
#include <string.h>

struct restore {
    convoy_manager *manager;
    struct tag floor;             /* What the job has already. */
    struct checkpoint checkpoint; /* Its name is empty if there is none to try. */
    struct snapshot *snapshot;
    struct error error;
};

static convoy_status inspect(void *context, const struct snapshot *snapshot, struct error *error) {
    const convoy_manager *manager = ((const struct restore *)context)->manager;
    return state_match(&manager->state, snapshot, true, "this program", "the checkpoint", error);
}

static bool watch(void *context, size_t bytes) {
    convoy_manager *manager = ((const struct restore *)context)->manager;
    manager_lock(manager);
    manager_count_progress(manager, "a checkpoint", bytes);
    bool wanted = !manager->core.end;
    manager_unlock(manager);
    return wanted;
}

static convoy_status pick_next(struct restore *restore) {
    const convoy_manager *manager = restore->manager;
    struct checkpoints list;
    if (store_list(manager->config.store, &list, &restore->error))
        return restore->error.status;
    for (size_t i = 0; i < list.count && !*restore->checkpoint.name; i++) {
        const struct checkpoint *item = &list.items[i];
        if (item->tag.steps <= restore->floor.steps ||
            (*manager->rejected.name && checkpoint_compare(item, &manager->rejected) <= 0))
            continue;
        if (item->partial)
            log_warning(&manager->logger, "ignoring %s/%s: that save was cut short", manager->config.store,
                        item->name);
        else
            restore->checkpoint = *item;
    }
    free(list.items);
    return CONVOY_OK;
}

/* Called without the lock. CONVOY_CORRUPT means that the one before should be tried. */
static convoy_status load_next(struct restore *restore) {
    const struct config *config = &restore->manager->config;
    struct error *error = &restore->error;
    struct manifest manifest;
    if (pick_next(restore) || !*restore->checkpoint.name ||
        store_read_manifest(config->store, &restore->checkpoint, &manifest, error) ||
        manifest.tag.batches <= restore->floor.batches)
        return error->status;
    if (manifest.ranks != config->settings.ranks)
        return fail(error, CONVOY_MISMATCH, "%s/%s was saved by replicas of %u ranks, but this one has %u",
                    config->store, restore->checkpoint.name, manifest.ranks, config->settings.ranks);
    return store_read_shard(config->store, &restore->checkpoint, &manifest, config->rank,
                            (struct load){.inspect = inspect, .watch = watch, .context = restore},
                            &restore->snapshot, error);
}

static void conclude(struct restore *restore) {
    convoy_manager *manager = restore->manager;
    struct ledger ledger;
    bool any_damaged = *manager->rejected.name;
    manager->rejected = (struct checkpoint){0};
    if (!restore->snapshot && any_damaged && !restore->floor.steps)
        manager_fail(manager, CONVOY_CORRUPT,
                     "no checkpoint in %s is usable; to start over, empty that folder or name another",
                     manager->config.store);
    if (!restore->snapshot) {
        step_restored(&manager->core, true, restore->floor, NULL);
        return;
    }
    struct tag tag = restore->snapshot->position.tag;
    if (!manager_apply(manager, restore->snapshot, &ledger))
        return;
    manager_note(manager, CONVOY_LOG_INFO, "resumed at step %" PRIu64 " from %s/%s", tag.steps,
                 manager->config.store, restore->checkpoint.name);
    step_restored(&manager->core, true, tag, &ledger);
}

void restore_from_store(convoy_manager *manager) {
    struct restore restore = {manager, tag_from_wire(manager->core.start->tag)};
    const char *name = restore.checkpoint.name;
    manager_unlock(manager);
    convoy_status status = load_next(&restore);
    manager_lock(manager);
    if (status == CONVOY_CORRUPT)
        manager_note(manager, CONVOY_LOG_WARNING, "passing over a damaged checkpoint: %s",
                     restore.error.text);
    else if (status)
        manager_fail(manager, status, "%s", restore.error.text);
    uint8_t trouble = status ? RANK_DAMAGED : 0;
    bool differs = false;
    bool heard = vote_among_ranks(manager, &trouble, hash_bytes(name, strlen(name), 0) | 1, &differs);
    if (differs)
        manager_fail(manager, CONVOY_FAILED,
                     "the ranks of this replica see different checkpoints in %s, which all hosts must share",
                     manager->config.store);
    if (trouble == RANK_DAMAGED)
        manager->rejected = restore.checkpoint;
    if (heard && !differs && !trouble)
        conclude(&restore);
    else
        step_restored(&manager->core, false, restore.floor, NULL);
    manager_act(manager);
    manager_unlock(manager);
    snapshot_release(restore.snapshot);
    manager_lock(manager);
}

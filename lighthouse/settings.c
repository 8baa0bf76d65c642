/* Keeps out replicas whose settings are not the job's. */
#include "lighthouse/model.h"

bool settings_differ(const Wire__Settings *ours, const Wire__Settings *theirs, char out[TEXT_SIZE]) {
    const struct {
        const char *name;
        uint64_t ours, theirs;
    } numbers[] = {
        {"steps", ours->steps, theirs->steps},
        {"the number of checkpoint folders", ours->has_store, theirs->has_store},
        {"ranks", ours->ranks, theirs->ranks},
        {"batches_per_step", ours->batches_per_step, theirs->batches_per_step},
        {"min_replicas", ours->min_replicas, theirs->min_replicas},
        {"max_replicas", ours->max_replicas, theirs->max_replicas},
        {"heartbeat_timeout_ms", ours->heartbeat_timeout_ms, theirs->heartbeat_timeout_ms},
        {"stall_timeout_ms", ours->stall_timeout_ms, theirs->stall_timeout_ms},
    };
    for (size_t i = 0; i < LENGTH(numbers); i++)
        if (numbers[i].ours != numbers[i].theirs) {
            text_format(out, TEXT_SIZE, "%s = %" PRIu64 ", but it is %" PRIu64, numbers[i].name,
                        numbers[i].ours, numbers[i].theirs);
            return true;
        }
    if (!strcmp(ours->backend, theirs->backend))
        return false;
    text_format(out, TEXT_SIZE, "backend = %s, but it is %s", ours->backend, theirs->backend);
    return true;
}

static bool has_more_say(const struct replica *a, const struct replica *b) {
    if (a->member != b->member)
        return a->member;
    if (a->ranks->tag.batches != b->ranks->tag.batches)
        return a->ranks->tag.batches > b->ranks->tag.batches;
    return a->born_ms < b->born_ms;
}

void enforce_settings(struct job *job) {
    const struct replica *reference = NULL;
    FOR_EACH_REPLICA(job, replica) {
        if (replica_connected(replica) && (!reference || has_more_say(replica, reference)))
            reference = replica;
    }
    if (!reference)
        return;
    char difference[TEXT_SIZE], text[TEXT_SIZE];
    if (settings_differ(job->settings, replica_hello(reference)->settings, difference)) {
        wire_free(job->settings);
        job->settings = checked(wire_copy(&replica_hello(reference)->settings->base));
    }
    FOR_EACH_REPLICA(job, replica) {
        if (replica_connected(replica) &&
            settings_differ(replica_hello(replica)->settings, job->settings, difference)) {
            text_format(text, sizeof text, "%s has %s on %s; all replicas of a job must agree", replica->name,
                        difference, reference->name);
            dismiss(replica, CONVOY_MISMATCH, text);
        }
    }
}

/* Describes the jobs as JSON. docs/lighthouse.md lists the fields. */
#include "lighthouse/model.h"

#include "base/json.h"

static const char *replica_state(const struct replica *replica) {
    const struct job *job = replica->job;
    const struct process *first = replica->ranks;
    if (first->hello && first->report->finished)
        return "finished";
    if (!replica_connected(replica))
        return replica->leaving ? "left" : "gone";
    if (replica->silent)
        return "silent";
    if (replica->leaving)
        return "leaving";
    if (!replica->member)
        return replica->barred_until_ms > job_now(job) ? "barred" : "joining";
    if (!job->quorum || job->broken)
        return "regrouping";
    bool has_committed = first->tag.quorum == job->quorum;
    if (first->report->healing && !has_committed)
        return "healing";
    return job->settings->max_replicas && replica->index >= job->settings->max_replicas ? "spare"
                                                                                        : "training";
}

static const char *job_state(const struct job *job) {
    if (job->finished)
        return "finished";
    if (job->quorum)
        return job->broken ? "regrouping" : "training";
    return job_is_attended(job) ? "waiting" : "empty";
}

json_t *replica_describe(const char *name, const char *state, uint64_t step, uint64_t ranks, uint64_t age_ms,
                         uint64_t step_ms) {
    return json_pack("{s:s, s:s, s:I, s:I, s:I, s:I}", "name", name, "state", state, "step", (json_int_t)step,
                     "ranks", (json_int_t)ranks, "heartbeat_age_ms", (json_int_t)age_ms, "step_ms",
                     (json_int_t)step_ms);
}

static const char *find_slowest(const json_t *replicas) {
    const char *slowest = "";
    json_int_t most = 0;
    size_t index = 0;
    const json_t *replica = NULL;
    json_array_foreach(replicas, index, replica) {
        json_int_t step_ms = number_at(replica, "step_ms");
        slowest = step_ms > most ? text_at(replica, "name") : slowest;
        most = MAX(most, step_ms);
    }
    return slowest;
}

json_t *job_describe(const struct job *job, const char *state, uint64_t min_replicas, json_t *replicas) {
    char tag[TAG_TEXT_SIZE] = "";
    if (job->settings)
        tag_format(job->newest, tag);
    json_t *described = json_pack(
        "{s:s, s:s, s:s, s:I, s:s, s:I, s:s, s:s, s:o}", "name", job->name, "protocol",
        job->settings ? "convoy" : "torchft", "state", state, "step", (json_int_t)job->newest.steps, "tag",
        tag, "min_replicas", (json_int_t)min_replicas, "waiting_for", job->finished ? "" : job->waiting_for,
        "slowest", find_slowest(replicas), "replicas", replicas);
    history_describe(&job->history, job_now(job), described);
    return described;
}

static json_t *describe_replicas(const struct job *job) {
    json_t *replicas = json_array();
    FOR_EACH_REPLICA(job, replica) {
        uint64_t step_ms = 0;
        FOR_EACH_RANK(replica, process)
            step_ms = replica->member ? MAX(step_ms, process->step_ms) : 0;
        json_array_append_new(replicas, replica_describe(replica->name, replica_state(replica),
                                                         replica->ranks->tag.steps, replica->rank_count,
                                                         job_now(job) - replica_heard_ms(replica), step_ms));
    }
    return replicas;
}

json_t *quorum_status(const struct quorum_core *core, const char *name) {
    json_t *jobs = json_array();
    for (const struct job *job = core->jobs; job; job = job->next)
        if (!*name || !strcmp(name, job->name))
            json_array_append_new(
                jobs, job_describe(job, job_state(job), job->settings->min_replicas, describe_replicas(job)));
    if (core->torchft && (!*name || !strcmp(name, TORCHFT_JOB)))
        json_array_append_new(jobs, torchft_describe(core->torchft));
    return checked(json_pack("{s:o}", "jobs", jobs));
}

/* Describes the jobs as JSON. docs/commands.md lists the fields. */
#include "lighthouse/model.h"

#include <jansson.h>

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

static json_t *describe_job(const struct job *job) {
    json_t *replicas = json_array();
    FOR_EACH_REPLICA(job, replica) {
        json_array_append_new(replicas,
                              json_pack("{s:s, s:s, s:I, s:I, s:I}", "name", replica->name, "state",
                                        replica_state(replica), "step", (json_int_t)replica->ranks->tag.steps,
                                        "ranks", (json_int_t)replica->rank_count, "heartbeat_age_ms",
                                        (json_int_t)(job_now(job) - replica_heard_ms(replica))));
    }
    char tag[TAG_TEXT_SIZE];
    tag_format(job->newest, tag);
    return json_pack("{s:s, s:s, s:I, s:s, s:I, s:s, s:o}", "name", job->name, "state", job_state(job),
                     "step", (json_int_t)job->newest.steps, "tag", tag, "min_replicas",
                     (json_int_t)job->settings->min_replicas, "waiting_for",
                     job->finished ? "" : job->waiting_for, "replicas", replicas);
}

char *quorum_status(const struct quorum_core *core, const char *name) {
    json_t *jobs = json_array();
    for (const struct job *job = core->jobs; job; job = job->next)
        if (!*name || !strcmp(name, job->name))
            json_array_append_new(jobs, describe_job(job));
    json_t *status = json_pack("{s:o}", "jobs", jobs);
    char *text = checked(json_dumps(status, 0));
    json_decref(status);
    return text;
}

#include "lighthouse/model.h"

uint32_t replica_connected(const struct replica *replica) {
    uint32_t count = 0;
    FOR_EACH_RANK(replica, process)
        count += process->stream != NULL;
    return count;
}

bool replica_is_present(const struct replica *replica) {
    return !replica->silent && replica_connected(replica) == replica->rank_count;
}

uint32_t replica_in_phase(const struct replica *replica, Wire__Phase phase) {
    uint32_t count = 0;
    FOR_EACH_RANK(replica, process)
        count += process->hello && process->report->phase == phase;
    return count;
}

struct tag replica_tag(const struct replica *replica) {
    FOR_EACH_RANK(replica, process) {
        if (replica->disowned || !tag_equal(process->tag, replica->ranks->tag))
            return (struct tag){0};
    }
    return replica->ranks->tag;
}

uint64_t replica_attempts(const struct replica *replica) {
    uint64_t most = 0;
    FOR_EACH_RANK(replica, process)
        most = process->hello ? MAX(most, process->report->attempts) : most;
    return most;
}

uint64_t replica_heard_ms(const struct replica *replica) {
    uint64_t oldest = job_now(replica->job);
    FOR_EACH_RANK(replica, process)
        oldest = process->hello ? MIN(oldest, process->heard_ms) : oldest;
    return oldest;
}

const Wire__Hello *replica_hello(const struct replica *replica) {
    FOR_EACH_RANK(replica, process) {
        if (process->hello)
            return process->hello;
    }
    abort(); /* A replica is made by a Hello. */
}

const Wire__Report *replica_cause(const struct replica *replica, Wire__Cause cause) {
    FOR_EACH_RANK(replica, process) {
        if (process->hello && process->report->cause == cause)
            return process->report;
    }
    return NULL;
}

struct replica *job_find_replica(const struct job *job, const char *name) {
    FOR_EACH_REPLICA(job, replica) {
        if (!strcmp(replica->name, name))
            return replica;
    }
    return NULL;
}

bool job_is_attended(const struct job *job) {
    FOR_EACH_REPLICA(job, replica) {
        if (replica_connected(replica))
            return true;
    }
    return false;
}

uint32_t job_member_count(const struct job *job) {
    uint32_t count = 0;
    FOR_EACH_REPLICA(job, replica)
        count += replica->member;
    return count;
}

uint64_t job_stall_ms(const struct job *job) {
    uint64_t limit = job->settings->stall_timeout_ms;
    FOR_EACH_MEMBER(job, replica) {
        FOR_EACH_RANK(replica, process)
            limit = MAX(limit, 3 * process->step_ms);
    }
    return limit;
}

void job_learn_tag(struct job *job, struct tag tag) {
    if (!job->finished && tag.batches > job->newest.batches)
        job->newest = tag;
}

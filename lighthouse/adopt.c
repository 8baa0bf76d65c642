/* Picks up a quorum that is running without us: after a restart, or after we lost sight of all its members.
 */
#include "lighthouse/model.h"

static const struct process *furthest_unplaced(const struct job *job) {
    const struct process *best = NULL;
    FOR_EACH_REPLICA(job, replica) {
        if (!replica->unplaced || replica->silent)
            continue;
        FOR_EACH_RANK(replica, process) {
            if (!process->stream || !process->report->quorum)
                continue;
            bool is_newer = best && process->tag.batches == best->tag.batches &&
                            process->report->phase == WIRE__PHASE__PHASE_RUNNING;
            if (!best || process->tag.batches > best->tag.batches || is_newer)
                best = process;
        }
    }
    return best;
}

static bool was_in(const struct replica *replica, uint64_t quorum) {
    FOR_EACH_RANK(replica, process) {
        if (replica_is_present(replica) && process->report->quorum == quorum)
            return true;
    }
    return false;
}

static bool try_to_adopt(struct job *job) {
    const struct process *best = furthest_unplaced(job);
    /* To go on from an older state is to fall back, which only a boundary may do. */
    if (!best || (best->tag.batches < job->newest.batches && best->report->quorum != job->newest.quorum))
        return true;
    uint64_t quorum = best->report->quorum;
    uint32_t found = 0, size = best->report->quorum_size;
    FOR_EACH_REPLICA(job, replica)
        found += was_in(replica, quorum);
    if (found < size && waited_ms(job, &job->adopting_since_ms) <= job->settings->heartbeat_timeout_ms)
        return false;
    FOR_EACH_REPLICA(job, replica)
        replica->member = was_in(replica, quorum);
    job->quorum = found ? quorum : 0;
    job->broken = found < size;
    job_log(job, EVENT_QUORUM, "found %u of the %u members of a quorum at step %" PRIu64, found, size,
            best->tag.steps);
    return true;
}

bool adopt_quorum(struct job *job) {
    if (!job_member_count(job)) {
        job->quorum = 0;
        if (!try_to_adopt(job))
            return false;
    }
    job->adopting_since_ms = 0;
    FOR_EACH_REPLICA(job, replica)
        replica->unplaced &= replica->silent;
    return true;
}

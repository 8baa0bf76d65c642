/* Notices replicas that have gone silent, lost a rank or got stuck. */
#include "lighthouse/model.h"

enum {
    RECONNECT_GRACE_MS = 500,
    ABSENT_RANK_TIMEOUTS = 5, /* How many heartbeat timeouts a rank has to find a restarted lighthouse. */
};

/* If no member can be heard, the fault is more likely ours. Their time then starts anew when one is back. */
static void watch_for_darkness(struct job *job) {
    FOR_EACH_MEMBER(job, replica) {
        if (job_now(job) - replica_heard_ms(replica) <= job->settings->heartbeat_timeout_ms / 2)
            return;
    }
    job->dark_ms = job_now(job);
}

static void watch_for_silence(struct replica *replica) {
    const struct job *job = replica->job;
    uint64_t quiet_ms = job_now(job) - replica_heard_ms(replica),
             timeout = job->settings->heartbeat_timeout_ms;
    bool excused = replica->member && job_now(job) - job->dark_ms <= timeout &&
                   quiet_ms <= job->settings->stall_timeout_ms;
    replica->silent = quiet_ms > timeout && !excused;
    if (!replica->silent || !replica->member)
        return;
    char why[TEXT_SIZE];
    text_format(why, sizeof why, "it has been silent for %" PRIu64 " ms", quiet_ms);
    put_out(replica, why);
    warn(replica, "this replica was put out because its heartbeats did not arrive; it will rejoin");
    replica->unplaced = true;
}

/* A rank cannot go on without the others, so they are told to exit and their launcher restarts them all. */
static void watch_family(struct replica *replica) {
    const struct job *job = replica->job;
    bool formed = false; /* If not, the ranks that have not been seen may be slow to start. */
    FOR_EACH_RANK(replica, process)
        formed |= process->stream && process->report->family;
    for (uint32_t rank = 0; rank < replica->rank_count; rank++) {
        const struct process *process = &replica->ranks[rank];
        if (!process->hello && !formed)
            continue;
        uint64_t quiet_ms = job_now(job) - (process->hello ? process->heard_ms : replica->seen_ms);
        uint64_t limit = !process->hello
                             ? ABSENT_RANK_TIMEOUTS * (uint64_t)job->settings->heartbeat_timeout_ms
                         : process->stream ? job->settings->stall_timeout_ms
                                           : RECONNECT_GRACE_MS;
        bool others_heard = false;
        for (uint32_t other = 0; quiet_ms > limit && other < replica->rank_count; other++)
            others_heard |=
                replica->ranks[other].stream && job_now(job) - replica->ranks[other].heard_ms < limit;
        if (others_heard) {
            char text[TEXT_SIZE];
            text_format(text, sizeof text, "rank %u of %s is %s, and the others cannot go on without it",
                        rank, replica->name, process->stream ? "silent" : "gone");
            dismiss(replica, CONVOY_FAILED, text);
            return;
        }
    }
}

void watch_replicas(struct job *job) {
    watch_for_darkness(job);
    FOR_EACH_REPLICA(job, replica) {
        if (!replica_connected(replica))
            continue;
        watch_for_silence(replica);
        if (replica->rank_count > 1)
            watch_family(replica);
        if (replica_is_present(replica) && !replica->disowned)
            FOR_EACH_RANK(replica, process)
                job_learn_tag(job, process->tag);
    }
}

static void put_out_stuck(struct replica *replica, uint64_t step, uint64_t limit_ms) {
    char why[TEXT_SIZE], notice[TEXT_SIZE];
    text_format(why, sizeof why, "it is stuck in step %" PRIu64 ", and the others have waited %" PRIu64 " ms",
                step, limit_ms);
    text_format(notice, sizeof notice, "this replica was put out: %s", why);
    put_out(replica, why);
    warn(replica, notice);
}

static bool is_behind(const struct process *a, const struct process *b) {
    return a->step != b->step ? a->step < b->step : a->issued < b->issued;
}

/* Only processes of the same rank issue the same collectives, so each rank is looked at apart. */
static void watch_rank(struct job *job, uint32_t rank, uint64_t limit_ms) {
    const struct process *last = NULL, *waiter = NULL;
    FOR_EACH_MEMBER(job, replica) {
        const struct process *process = &replica->ranks[rank];
        last = !last || is_behind(process, last) ? process : last;
        if (process->waiting_since_ms && job_now(job) - process->waiting_since_ms > limit_ms &&
            (!waiter || is_behind(waiter, process)))
            waiter = process;
    }
    if (!waiter || !is_behind(last, waiter))
        return;
    FOR_EACH_MEMBER(job, replica) {
        if (!is_behind(last, &replica->ranks[rank]))
            put_out_stuck(replica, last->step, limit_ms);
    }
}

/* In a regroup the others wait for a member to stop, and then for it to reach the boundary. */
static bool holds_up_regroup(const struct replica *replica) {
    return replica->job->quorum ? replica_in_phase(replica, WIRE__PHASE__PHASE_RUNNING) > 0
                                : replica_in_phase(replica, WIRE__PHASE__PHASE_READY) < replica->rank_count;
}

static void watch_regroup(struct job *job, uint64_t limit_ms) {
    bool someone_waits = false;
    FOR_EACH_MEMBER(job, replica)
        someone_waits |= !holds_up_regroup(replica);
    if (!someone_waits) {
        job->waiting_since_ms = 0;
        return;
    }
    if (waited_ms(job, &job->waiting_since_ms) <= limit_ms || job_now(job) - job->progress_ms <= limit_ms)
        return;
    FOR_EACH_MEMBER(job, replica) {
        if (holds_up_regroup(replica))
            put_out_stuck(replica, replica->ranks->step, limit_ms);
    }
}

void watch_for_stall(struct job *job) {
    uint64_t limit_ms = job_stall_ms(job);
    if (!job->quorum || job->broken)
        watch_regroup(job, limit_ms);
    else if (job_now(job) - job->progress_ms > limit_ms)
        for (uint32_t rank = 0; rank < job->settings->ranks && !job->broken; rank++)
            watch_rank(job, rank, limit_ms);
}

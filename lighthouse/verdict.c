/* Decides what becomes of a step that was cut short: commit, replay or discard. */
#include "lighthouse/model.h"

/* After this many regroups without a commit, steps are discarded, which the managers count and limit. */
enum { REPLAY_LIMIT = 8 };

static bool is_stopped(const struct process *process) {
    return process->report->phase == WIRE__PHASE__PHASE_STOPPED;
}

/* Whether the process would reach `tag` by committing the result that it holds. */
static bool holds_result_of(const struct process *process, struct tag tag) {
    const Wire__Report *report = process->report;
    return is_stopped(process) && report->holds_result &&
           tag_equal(tag, (struct tag){process->tag.run, report->step + 1, report->quorum});
}

/* The dead count too: what they committed, the others may. */
static struct tag find_witness(const struct process *holder) {
    const struct job *job = holder->replica->job;
    if (holds_result_of(holder, job->newest))
        return job->newest;
    FOR_EACH_REPLICA(job, replica) {
        FOR_EACH_RANK(replica, process) {
            if (holds_result_of(holder, process->tag))
                return process->tag;
        }
    }
    return (struct tag){0};
}

/* The tag that the replica reaches by verdict, or none. All its ranks reach it, or none does. */
static struct tag tag_to_commit(const struct replica *replica) {
    struct tag tag = {0};
    FOR_EACH_RANK(replica, process) {
        if (!tag.run && is_stopped(process) && process->report->holds_result)
            tag = find_witness(process);
    }
    FOR_EACH_RANK(replica, process) {
        if (!tag_equal(process->tag, tag) && !holds_result_of(process, tag))
            return (struct tag){0};
    }
    return tag;
}

static void send_verdict(struct process *process, Wire__Quorum *replay, void *unused) {
    (void)unused;
    const struct replica *replica = process->replica;
    Wire__Verdict verdict = WIRE__VERDICT__INIT;
    verdict.commit = holds_result_of(process, replica->commits);
    verdict.begin = verdict.commit && (replay || process->report->attempts < replica_attempts(replica));
    verdict.replay = replay;
    send_order(replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(VERDICT, verdict, &verdict));
    if (verdict.commit)
        process->tag = replica->commits;
    process->report->attempts += verdict.begin;
    process->report->phase = WIRE__PHASE__PHASE_BUSY;
}

/* Whether the replica will have `step` open, with its inputs intact, once the verdict has been applied. */
static bool can_replay(const struct replica *replica, uint64_t step) {
    FOR_EACH_RANK(replica, process) {
        const Wire__Report *report = process->report;
        if (!is_stopped(process) || report->quorum != replica->job->quorum)
            return false;
        bool commits = holds_result_of(process, replica->commits);
        if (commits ? report->step + 1 != step : report->step != step || !report->replayable)
            return false;
    }
    return true;
}

static bool replay(struct job *job) {
    uint64_t step = 0;
    FOR_EACH_MEMBER(job, replica) {
        replica->commits = tag_to_commit(replica);
        FOR_EACH_RANK(replica, process)
            step = is_stopped(process) ? MAX(step, process->report->step) : step;
    }
    uint32_t count = 0, holders = 0;
    FOR_EACH_REPLICA(job, replica) {
        if (replica->member && !can_replay(replica, step))
            return false;
        replica->chosen = replica->member;
        replica->idle = false;
        replica->source = NULL;
        count += replica->member;
        holders += replica->member && !replica->ranks->report->healing;
    }
    if (count < job->settings->min_replicas || !holders || job->failures > REPLAY_LIMIT)
        return false;
    issue_quorum(job, send_verdict, NULL);
    job_log(job, EVENT_REPLAY, "step %" PRIu64 " goes on among %u", step, count);
    return true;
}

static void note_discard(struct job *job, const struct replica *diverged) {
    const char *why = NULL;
    FOR_EACH_REPLICA(job, replica) {
        const Wire__Report *veto = replica->member ? replica_cause(replica, WIRE__CAUSE__CAUSE_VETO) : NULL;
        if (veto || replica == diverged) {
            job->refused = replica->ranks->tag;
            why = veto ? veto->detail : "the states differ";
        } else if (!why && replica->member && is_stopped(replica->ranks) &&
                   !holds_result_of(replica->ranks, replica->commits)) {
            why = "it cannot be replayed";
        }
    }
    if (!why)
        return;
    history_fail(&job->history, job_now(job));
    job_log(job, EVENT_DISCARD, "step %" PRIu64 " is discarded: %s", job->newest.steps, why);
}

/* Once every member has stopped. */
static void close_quorum(struct job *job) {
    job->failures = job->failed_at == job->newest.batches ? job->failures + 1 : 1;
    job->failed_at = job->newest.batches;
    const struct replica *diverged = audit_members(job);
    blame_members(job);
    if (replay(job))
        return;
    job->quorum = job->waiting_since_ms = 0;
    note_discard(job, diverged);
}

static void stop_if_astray(struct process *process) {
    const struct job *job = process->replica->job;
    const Wire__Report *report = process->report;
    bool belongs = process->replica->member && report->quorum == job->quorum && !job->broken;
    if (report->phase != WIRE__PHASE__PHASE_RUNNING || belongs || process->stopped_in == report->quorum)
        return;
    Wire__Regroup regroup = WIRE__REGROUP__INIT;
    regroup.quorum = process->stopped_in = report->quorum;
    regroup.now = true;
    send_order(job->core, process->stream, &(Wire__Order)WIRE_ORDER(REGROUP, regroup, &regroup));
}

/* Answers a replica that has no part in a replay. A rank that we cannot reach might still commit. */
static void settle(struct replica *replica) {
    if (replica_connected(replica) + replica_in_phase(replica, WIRE__PHASE__PHASE_GONE) <
            replica->rank_count ||
        replica_in_phase(replica, WIRE__PHASE__PHASE_RUNNING))
        return;
    replica->commits = tag_to_commit(replica);
    FOR_EACH_RANK(replica, process) {
        if (is_stopped(process))
            send_verdict(process, NULL, NULL);
    }
    FOR_EACH_RANK(replica, process) {
        Wire__Report *report = process->report;
        if (report->phase != WIRE__PHASE__PHASE_READY || report->attempts == replica_attempts(replica))
            continue;
        Wire__Start missed = WIRE__START__INIT;
        send_order(replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(START, start, &missed));
        report->attempts++;
        report->phase = WIRE__PHASE__PHASE_BUSY;
    }
}

void judge(struct job *job) {
    blame_failed_heals(job);
    bool all_stopped = true;
    FOR_EACH_MEMBER(job, replica) {
        FOR_EACH_RANK(replica, process) {
            bool running = process->report->phase == WIRE__PHASE__PHASE_RUNNING;
            job->broken |= !running || process->report->quorum != job->quorum;
            all_stopped &= !running;
        }
    }
    if (job->quorum && all_stopped)
        close_quorum(job);
    FOR_EACH_REPLICA(job, replica) {
        FOR_EACH_RANK(replica, process) {
            if (process->stream)
                stop_if_astray(process);
        }
        if (replica_connected(replica) && !(replica->member && job->quorum))
            settle(replica);
    }
}

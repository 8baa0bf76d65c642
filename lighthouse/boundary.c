/* Between steps: admits joiners, lets replicas leave, picks the state to go on from, and ends the run. */
#include "lighthouse/model.h"

enum { START_WAIT_MS = 30000 };

static bool is_ready(const struct replica *replica) {
    return replica_is_present(replica) &&
           replica_in_phase(replica, WIRE__PHASE__PHASE_READY) == replica->rank_count;
}

static bool holds_joiners(const struct job *job) {
    FOR_EACH_MEMBER(job, replica) {
        FOR_EACH_RANK(replica, process) {
            if (process->held_until_ms > job_now(job) && !replica->leaving)
                return job_member_count(job) >= job->settings->min_replicas;
        }
    }
    return false;
}

static uint32_t count_holders(const struct job *job, struct tag tag) {
    uint32_t count = 0;
    FOR_EACH_REPLICA(job, replica)
        count += replica->chosen && tag_equal(replica_tag(replica), tag);
    return count;
}

static bool is_better(const struct job *job, struct tag a, struct tag b) {
    if (!a.run || !b.run || tag_equal(a, b))
        return a.run && !b.run;
    if (a.batches != b.batches)
        return a.batches > b.batches;
    uint32_t a_holders = count_holders(job, a), b_holders = count_holders(job, b);
    if (a_holders != b_holders)
        return a_holders > b_holders;
    return a.quorum != b.quorum ? a.quorum > b.quorum : a.run > b.run;
}

static struct tag best_chosen_tag(const struct job *job) {
    struct tag best = {0};
    FOR_EACH_REPLICA(job, replica) {
        if (replica->chosen && is_better(job, replica_tag(replica), best))
            best = replica_tag(replica);
    }
    return best;
}

/* Marks those that are ready and welcome, and counts them. */
static uint32_t choose(struct job *job) {
    bool held = holds_joiners(job);
    uint32_t count = 0;
    FOR_EACH_REPLICA(job, replica) {
        replica->chosen = is_ready(replica) && !replica->leaving &&
                          (replica->member || (!held && replica->barred_until_ms <= job_now(job)));
        count += replica->chosen;
    }
    return count;
}

/* One that would be kept out, or is leaving, comes in after all if the others need its state. */
static uint32_t choose_needed_holder(struct job *job) {
    struct replica *needed = NULL;
    uint64_t batches = best_chosen_tag(job).batches;
    FOR_EACH_REPLICA(job, replica) {
        if (is_ready(replica) && replica_tag(replica).batches > batches) {
            needed = replica;
            batches = replica_tag(replica).batches;
        }
    }
    if (needed)
        needed->chosen = true;
    return needed != NULL;
}

/* Of several that leave together, this holds for the one that is dismissed last. */
static bool is_last_holder(const struct replica *leaver) {
    uint64_t batches = replica_tag(leaver).batches;
    FOR_EACH_REPLICA(leaver->job, replica) {
        if (replica != leaver && replica_is_present(replica) &&
            (replica_tag(replica).batches >= batches || (replica->member && leaver->job->quorum)))
            return false;
    }
    return batches > 0;
}

static void release_leavers(struct job *job, bool members_too) {
    FOR_EACH_REPLICA(job, replica) {
        uint32_t connected = replica_connected(replica);
        if (replica->leaving && !replica->chosen && (members_too || !replica->member) && connected &&
            replica_in_phase(replica, WIRE__PHASE__PHASE_READY) >= connected) {
            replica->leaves_last = is_last_holder(replica);
            dismiss(replica, CONVOY_LEFT, "it leaves on request");
        }
    }
}

static void ask_for_boundary(struct job *job) {
    bool wanted = choose(job) > 0;
    release_leavers(job, false);
    FOR_EACH_MEMBER(job, replica)
        wanted |= replica->leaving;
    Wire__Regroup regroup = WIRE__REGROUP__INIT;
    regroup.quorum = job->quorum;
    FOR_EACH_MEMBER(job, replica) {
        FOR_EACH_RANK(replica, process) {
            if (wanted && process->asked_in != job->quorum) {
                process->asked_in = job->quorum;
                send_order(job->core, process->stream, &(Wire__Order)WIRE_ORDER(REGROUP, regroup, &regroup));
            }
        }
    }
}

static void explain_wait(struct job *job, const char *reason) {
    if (!job_explain_wait(job, reason))
        return;
    char text[TEXT_SIZE];
    text_format(text, sizeof text, "waiting for %s", reason);
    FOR_EACH_REPLICA(job, replica) {
        if (is_ready(replica))
            notify(replica, (Wire__Notice){.text = text});
    }
}

/* Whether a holder of a state newer than `best` may yet turn up. */
static bool holder_may_return(struct job *job, struct tag best) {
    uint64_t waited = waited_ms(job, &job->orphaned_since_ms), patience = job->settings->stall_timeout_ms;
    FOR_EACH_REPLICA(job, replica) {
        bool has_all_ranks = replica_connected(replica) == replica->rank_count;
        if (has_all_ranks && !replica->disowned && replica->ranks->tag.batches > best.batches &&
            (replica->silent ? job_now(job) - replica_heard_ms(replica) : waited) <= patience)
            return true;
    }
    return waited <= job->settings->heartbeat_timeout_ms;
}

static void fall_back(struct job *job, struct tag best) {
    char text[TEXT_SIZE];
    text_format(text, sizeof text,
                "falling back from step %" PRIu64 " to step %" PRIu64
                ": no replica holds the newer state any more",
                job->newest.steps, best.steps);
    job_log(job, EVENT_FALLBACK, "%s", text);
    FOR_EACH_REPLICA(job, replica) {
        if (replica->chosen)
            warn(replica, text);
    }
}

/* Returns whether it dismissed any. */
static bool refuse_other_runs(struct job *job, struct tag best) {
    bool any = false;
    FOR_EACH_REPLICA(job, replica) {
        struct tag tag = replica_tag(replica);
        if (replica->chosen && tag.steps && tag.run != best.run) {
            char text[TEXT_SIZE];
            text_format(text, sizeof text,
                        "%s is at step %" PRIu64 " of another run than job %s, which is at step %" PRIu64
                        "; two runs never merge",
                        replica->name, tag.steps, job->name, best.steps);
            dismiss(replica, CONVOY_MISMATCH, text);
            any = true;
        }
    }
    return any;
}

/* Takes the holders in turn. After a failed heal, the joiner's turn goes on from that source. */
static const struct replica *next_source(const struct replica *joiner, const struct replica *after) {
    FOR_EACH_REPLICA(joiner->job, replica)
        after = joiner->failed_source && replica->id == joiner->failed_source ? replica : after;
    do
        after = after->next ? after->next : joiner->job->replicas;
    while (!after->holds_best);
    return after;
}

static void send_start(struct process *process, Wire__Quorum *quorum, void *tag) {
    Wire__Start start = WIRE__START__INIT;
    start.quorum = quorum;
    start.tag = tag;
    start.disown = process->replica->disowned;
    start.refused = tag_equal(process->replica->job->refused, tag_from_wire(tag));
    send_order(process->replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(START, start, &start));
    process->report->attempts++;
    process->report->healing = process->replica->source != NULL;
    process->step = start.tag->steps;
    process->issued = 0;
}

/* A new run takes its first state from the first replica by name, so that it can be repeated. */
static void start_quorum(struct job *job, struct tag best, uint32_t count) {
    uint32_t holders = 0;
    FOR_EACH_REPLICA(job, replica) {
        replica->holds_best =
            replica->chosen && (best.run ? tag_equal(replica_tag(replica), best) : !holders);
        holders += replica->holds_best;
        if (replica->holds_best)
            replica->failed_source = 0;
    }
    if (!best.run)
        best.run = draw_id(job->core);
    const struct replica *last_source = job->replicas->prev;
    FOR_EACH_REPLICA(job, replica) {
        bool heals = replica->chosen && !replica->holds_best;
        replica->source = heals ? last_source = next_source(replica, last_source) : NULL;
        replica->idle = heals && best.steps && holders >= job->settings->min_replicas;
        replica->healing_since_ms = heals && best.steps ? job_now(job) : 0;
        if (replica->source && best.steps)
            job_log(job, EVENT_JOIN, "%s joins and heals from %s", replica->name, replica->source->name);
        else if (replica->chosen && !replica->member && best.steps)
            job_log(job, EVENT_JOIN, "%s joins", replica->name);
    }
    job->newest = best;
    job->starting_since_ms = job->orphaned_since_ms = 0;
    Wire__Tag tag = tag_to_wire(best);
    issue_quorum(job, send_start, &tag);
    FOR_EACH_REPLICA(job, replica) {
        replica->disowned &= !replica->member;
        replica->store = STORE_UNASKED;
    }
    job_log(job, EVENT_QUORUM, "step %" PRIu64 " starts with %u %s", best.steps, count,
            count == 1 ? "replica" : "replicas");
}

/* A cold start waits a while for more than it needs. */
static uint32_t replicas_wanted(struct job *job) {
    uint32_t least = job->settings->min_replicas, wanted = least;
    FOR_EACH_REPLICA(job, replica) {
        if (replica->chosen && replica->ranks->report->quorum)
            return least;
        wanted = replica->chosen ? MAX(wanted, replica_hello(replica)->start_replicas) : wanted;
    }
    return waited_ms(job, &job->starting_since_ms) > START_WAIT_MS ? least : wanted;
}

/* Writes what it waits for, if anything. */
static void try_to_start(struct job *job, char reason[TEXT_SIZE]) {
    FOR_EACH_MEMBER(job, replica) {
        if (!is_ready(replica)) {
            text_format(reason, TEXT_SIZE, "%s to %s", replica->name,
                        replica->store == STORE_ASKED ? "read a checkpoint" : "reach the next step");
            return;
        }
    }
    uint32_t count = choose(job);
    if (count && count + 1 >= job->settings->min_replicas)
        count += choose_needed_holder(job);
    release_leavers(job, true);
    if (!count) {
        job->starting_since_ms = job->orphaned_since_ms = 0;
        return;
    }
    struct tag best = best_chosen_tag(job);
    bool orphaned = best.batches < job->newest.batches;
    uint32_t wanted = replicas_wanted(job);
    const struct replica *searcher = search_store(job, best);
    if (searcher) {
        text_format(reason, TEXT_SIZE, "%s to read a checkpoint", searcher->name);
    } else if (job->settings->steps && best.steps >= job->settings->steps) {
        job_finish(job, best);
    } else if (refuse_other_runs(job, best)) {
        job->dirty = true;
    } else if (orphaned && holder_may_return(job, best)) {
        text_format(reason, TEXT_SIZE, "a replica that holds step %" PRIu64, job->newest.steps);
    } else if (count < wanted) {
        text_format(reason, TEXT_SIZE, "%u replicas; %u %s here", wanted, count, count == 1 ? "is" : "are");
    } else {
        if (orphaned)
            fall_back(job, best);
        start_quorum(job, best, count);
    }
}

void tend_boundary(struct job *job) {
    char reason[TEXT_SIZE] = "";
    if (!job->quorum)
        try_to_start(job, reason);
    if (job->quorum && !job->broken)
        ask_for_boundary(job);
    explain_wait(job, reason);
}

void job_finish(struct job *job, struct tag tag) {
    job->finished = job->dirty = true;
    job->finished_ms = job_now(job);
    history_recover(&job->history, job_now(job));
    job->newest = tag;
    job->quorum = 0;
    job_log(job, EVENT_END, "finished after %" PRIu64 " steps", tag.steps);
}

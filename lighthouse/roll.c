/* Keeps the roll: which processes make up which replicas of which jobs, and what they last said. */
#include "lighthouse/model.h"

#include "base/hash.h"

enum { JOB_LIMIT = 4096, RECORD_LIMIT = 2 * MAX_REPLICAS };

static void forget_stream(struct process *process) {
    HASH_DEL(process->replica->job->core->connected, process);
    process->stream = NULL;
}

static void forget_process(struct process *process) {
    if (process->stream)
        forget_stream(process);
    wire_free(process->hello);
    wire_free(process->report);
    *process = (struct process){.replica = process->replica};
}

void replica_destroy(struct replica *replica) {
    FOR_EACH_RANK(replica, process)
        forget_process(process);
    DL_DELETE(replica->job->replicas, replica);
    free(replica->ranks);
    free(replica);
}

void job_destroy(struct job *job) {
    while (job->replicas)
        replica_destroy(job->replicas);
    DL_DELETE(job->core->jobs, job);
    history_free(&job->history);
    wire_free(job->settings);
    free(job);
}

void put_out(struct replica *replica, const char *why) {
    struct job *job = replica->job;
    if (!replica->member)
        return;
    replica->member = false;
    job->broken = job->dirty = true;
    FOR_EACH_RANK(replica, process)
        job_learn_tag(job, process->tag);
    if (why && !job->finished) {
        history_fail(&job->history, replica->silent ? replica_heard_ms(replica) : job_now(job));
        job_log(job, EVENT_FAILURE, "%s is out: %s", replica->name, why);
    }
}

void roll_disconnect(struct process *process, const char *why) {
    process->heard_ms = job_now(process->replica->job);
    process->replica->job->dirty = true;
    forget_stream(process);
    put_out(process->replica, why);
}

static void dismiss_process(struct process *process, convoy_status status, const char *text) {
    refuse(process->replica->job->core, process->stream,
           (Wire__Dismissal){.status = status, .text = text, .is_last = process->replica->leaves_last});
    roll_disconnect(process, NULL);
}

void dismiss(struct replica *replica, convoy_status status, const char *text) {
    if (is_error(status) && replica->member)
        history_fail(&replica->job->history, job_now(replica->job));
    job_log(replica->job, is_error(status) ? EVENT_FAILURE : EVENT_LEAVE, "%s is dismissed: %s",
            replica->name, text);
    FOR_EACH_RANK(replica, process) {
        if (process->stream)
            dismiss_process(process, status, text);
    }
}

static int64_t birth_ms(const struct quorum_core *core, const Wire__Hello *hello) {
    return (int64_t)core->now_ms - (int64_t)MIN(hello->age_ms, INT64_MAX / 2);
}

static bool said_finished(const struct replica *replica) {
    FOR_EACH_RANK(replica, process) {
        if (!process->hello || !process->report->finished)
            return false;
    }
    return true;
}

/* Tells a straggler of a finished run from a part of a new run under the same name. */
static bool is_straggler(const struct job *finished, const struct job *active, const Wire__Hello *hello) {
    uint64_t run = tag_from_wire(hello->report->tag).run;
    if (run && (run == finished->newest.run || (active && run == active->newest.run)))
        return run == finished->newest.run;
    const struct replica *known = job_find_replica(finished, hello->replica);
    return birth_ms(finished->core, hello) < (int64_t)finished->finished_ms ||
           (known && !said_finished(known) && !(active && job_is_attended(active)));
}

static struct job *find_or_add_job(struct quorum_core *core, const Wire__Hello *hello) {
    struct job *active = NULL, *finished = NULL;
    size_t count = 0;
    for (struct job *job = core->jobs; job; job = job->next, count++)
        if (!strcmp(job->name, hello->job))
            *(job->finished ? &finished : &active) = job;
    if (finished && is_straggler(finished, active, hello))
        return finished;
    if (active || count == JOB_LIMIT)
        return active;
    struct job *job = checked(calloc(1, sizeof *job));
    job->core = core;
    job->settings = checked(wire_copy(&hello->settings->base));
    TEXT_COPY(job->name, hello->job);
    DL_APPEND(core->jobs, job);
    return job;
}

static int compare_names(const struct replica *a, const struct replica *b) {
    return strverscmp(a->name, b->name);
}

/* Returns NULL if the job is full. */
static struct replica *add_replica(struct job *job, const Wire__Hello *hello) {
    size_t records = 0, alive = 0;
    struct replica *oldest_dead = NULL;
    FOR_EACH_REPLICA(job, replica) {
        records++;
        if (replica_connected(replica))
            alive++;
        else if (!oldest_dead || replica->seen_ms < oldest_dead->seen_ms)
            oldest_dead = replica;
    }
    if (alive >= MAX_REPLICAS)
        return NULL;
    if (records == RECORD_LIMIT && oldest_dead)
        replica_destroy(oldest_dead);
    struct replica *replica = checked(calloc(1, sizeof *replica));
    *replica = (struct replica){.job = job,
                                .rank_count = hello->settings->ranks,
                                .born_ms = birth_ms(job->core, hello),
                                .seen_ms = job_now(job)};
    TEXT_COPY(replica->name, hello->replica);
    replica->ranks = checked(calloc(replica->rank_count, sizeof *replica->ranks));
    FOR_EACH_RANK(replica, process)
        process->replica = replica;
    DL_INSERT_INORDER(job->replicas, replica, compare_names);
    return replica;
}

enum claim { CLAIM_JOINS, CLAIM_SUCCEEDS, CLAIM_CLASHES };

/* How a Hello stands to the replica that has its name. */
static enum claim weigh_claim(const struct replica *replica, const Wire__Hello *hello) {
    const struct process *place = hello->rank < replica->rank_count ? &replica->ranks[hello->rank] : NULL;
    if (place && place->hello && place->hello->process == hello->process)
        return CLAIM_JOINS;
    uint64_t quiet_ms = job_now(replica->job) - replica_heard_ms(replica);
    bool vacant = place && !place->stream;
    if (!replica_connected(replica) || (vacant && replica->id))
        return CLAIM_SUCCEEDS;
    if (vacant)
        return CLAIM_JOINS;
    return quiet_ms > replica->job->settings->heartbeat_timeout_ms ? CLAIM_SUCCEEDS : CLAIM_CLASHES;
}

/* Returns NULL after refusing the caller. */
static struct replica *place_caller(struct job *job, void *stream, const Wire__Hello *hello) {
    struct replica *replica = job_find_replica(job, hello->replica);
    enum claim claim = replica ? weigh_claim(replica, hello) : CLAIM_SUCCEEDS;
    char text[TEXT_SIZE], difference[TEXT_SIZE];
    if (claim == CLAIM_CLASHES) {
        text_format(text, sizeof text, "job %s already has a live replica named %s; give each its own name",
                    job->name, hello->replica);
        refuse(job->core, stream, (Wire__Dismissal){.status = CONVOY_DENIED, .text = text, .retry = true});
        return NULL;
    }
    if (claim == CLAIM_JOINS &&
        settings_differ(hello->settings, replica_hello(replica)->settings, difference)) {
        text_format(text, sizeof text, "rank %u has %s on the other ranks of %s", hello->rank, difference,
                    replica->name);
        refuse(job->core, stream, (Wire__Dismissal){.status = CONVOY_MISMATCH, .text = text});
        return NULL;
    }
    if (claim == CLAIM_JOINS)
        return replica;
    if (replica && replica_connected(replica)) {
        text_format(text, sizeof text, "a new process has taken the place of rank %u of %s", hello->rank,
                    replica->name);
        dismiss(replica, CONVOY_FAILED, text);
    }
    if (replica)
        replica_destroy(replica);
    replica = add_replica(job, hello);
    if (!replica)
        refuse(job->core, stream,
               (Wire__Dismissal){.status = CONVOY_DENIED,
                                 .text = "the job has reached the limit of 1,024 replicas"});
    return replica;
}

/* The id follows from the processes, so a restarted lighthouse arrives at the same one. */
static void form_family(struct replica *replica) {
    uint64_t id = 0;
    FOR_EACH_RANK(replica, process)
        id = hash_bytes(&process->hello->process, sizeof(uint64_t), id) | 1;
    FOR_EACH_RANK(replica, process) {
        if (process->report->family && process->report->family != id)
            dismiss_process(process, CONVOY_FAILED, "another rank of this replica was restarted");
    }
    if (replica_connected(replica) < replica->rank_count)
        return;
    replica->id = id;
    if (replica->rank_count < 2)
        return;
    Wire__Family family = WIRE__FAMILY__INIT;
    family.id = id;
    family.secret = replica->ranks->hello->family_secret;
    family.addresses = checked(calloc(replica->rank_count, sizeof *family.addresses));
    FOR_EACH_RANK(replica, process)
        family.addresses[family.n_addresses++] = process->hello->addresses->inside;
    FOR_EACH_RANK(replica, process)
        send_order(replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(FAMILY, family, &family));
    free(family.addresses);
}

void roll_hello(struct quorum_core *core, void *stream, const Wire__Hello *hello) {
    bool reserved = core->torchft && !strcmp(hello->job, TORCHFT_JOB);
    struct job *job = reserved ? NULL : find_or_add_job(core, hello);
    if (!job) {
        refuse(core, stream,
               (Wire__Dismissal){.status = CONVOY_DENIED,
                                 .text = reserved ? "this lighthouse keeps the job name " TORCHFT_JOB
                                                    " for stock torchft"
                                                  : "the lighthouse has reached the limit of 4,096 jobs"});
        return;
    }
    struct replica *replica = place_caller(job, stream, hello);
    if (!replica)
        return;
    struct process *process = &replica->ranks[hello->rank];
    if (process->stream)
        close_stream(core, process->stream);
    forget_process(process);
    process->hello = checked(wire_copy(&hello->base));
    process->stream = stream;
    HASH_ADD_PTR(core->connected, stream, process);
    replica->unplaced = true;
    Wire__Welcome welcome = WIRE__WELCOME__INIT;
    send_order(core, stream, &(Wire__Order)WIRE_ORDER(WELCOME, welcome, &welcome));
    roll_report(process, hello->report);
    if (replica_connected(replica) == replica->rank_count)
        form_family(replica);
}

/* A run without a number of steps is over when the last holder of its state closes in good order. */
static bool others_go_on(const struct replica *closing) {
    FOR_EACH_REPLICA(closing->job, replica) {
        if (replica != closing && replica_connected(replica) &&
            (replica->member || replica->ranks->tag.steps))
            return true;
    }
    return false;
}

static void take_last_word(struct process *process) {
    struct job *job = process->replica->job;
    const Wire__Report *report = process->report;
    uint64_t steps = process->hello->settings->steps;
    bool is_last = !others_go_on(process->replica) && process->tag.batches >= job->newest.batches;
    if (report->finished && !job->finished &&
        (steps ? process->tag.run == job->newest.run || is_last : is_last))
        job_finish(job, process->tag);
    close_stream(job->core, process->stream);
    roll_disconnect(process, report->finished ? NULL : *report->detail ? report->detail : "it has closed");
}

void roll_report(struct process *process, const Wire__Report *report) {
    struct job *job = process->replica->job;
    wire_free(process->report);
    process->report = checked(wire_copy(&report->base));
    process->tag = tag_from_wire(report->tag);
    process->heard_ms = job->active_ms = job_now(job);
    job->dirty = true;
    if (report->phase == WIRE__PHASE__PHASE_GONE)
        take_last_word(process);
}

/* However many replicas are healing, each hears of it only a few times in a heartbeat timeout. */
static void take_progress(struct job *job) {
    job->progress_ms = job_now(job);
    if (job->progress_ms - job->progress_told_ms < job->settings->heartbeat_timeout_ms / 10)
        return;
    job->progress_told_ms = job->progress_ms;
    FOR_EACH_REPLICA(job, replica)
        notify(replica, (Wire__Notice){.progress = true});
}

void roll_heartbeat(struct process *process, const Wire__Heartbeat *heartbeat) {
    struct replica *replica = process->replica;
    struct job *job = replica->job;
    uint64_t now = process->heard_ms = job->active_ms = job_now(job);
    /* In other phases the report has the last word, and this may be from before our answer to it. */
    struct tag tag = tag_from_wire(heartbeat->tag);
    if (process->report->phase == WIRE__PHASE__PHASE_RUNNING && tag.batches >= process->tag.batches)
        process->tag = tag;
    bool moved = heartbeat->step != process->step || heartbeat->issued != process->issued;
    if (!heartbeat->waiting || moved || !process->waiting_since_ms)
        process->waiting_since_ms = heartbeat->waiting ? now : 0;
    process->step = heartbeat->step;
    process->issued = heartbeat->issued;
    process->step_ms = MIN(heartbeat->step_ms, UINT32_MAX);
    replica->leaving |= heartbeat->leaving;
    process->held_until_ms = heartbeat->hold_ms ? now + heartbeat->hold_ms : 0;
    if (heartbeat->moved_bytes > process->moved_bytes && replica->member)
        take_progress(job);
    if (replica->healing_since_ms && replica->member && job->quorum && tag.quorum == job->quorum) {
        job_log(job, EVENT_HEAL, "%s has healed, and committed a step %" PRIu64 " ms after it joined",
                replica->name, now - replica->healing_since_ms);
        replica->healing_since_ms = 0;
    }
    process->moved_bytes = heartbeat->moved_bytes;
}

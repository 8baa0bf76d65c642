/* Where events enter the rules, and the order in which the rules are applied. */
#include "lighthouse/model.h"

enum { FORGET_JOB_MS = 10 * 60 * 1000 };

struct quorum_core *quorum_create(const char *seed, uint64_t grace_ms) {
    struct quorum_core *core = checked(calloc(1, sizeof *core));
    TEXT_COPY(core->seed, seed);
    core->grace_ms = grace_ms;
    return core;
}

void quorum_destroy(struct quorum_core *core) {
    if (!core)
        return;
    while (core->jobs)
        job_destroy(core->jobs);
    torchft_destroy(core->torchft);
    for (struct quorum_action action; quorum_next_action(core, &action);)
        free(action.packet.data);
    free(core->actions);
    free(core);
}

static struct process *find_process(const struct quorum_core *core, void *stream) {
    struct process *process = NULL;
    HASH_FIND_PTR(core->connected, &stream, process);
    return process;
}

static void command_replica(struct replica *replica, bool kill) {
    if (kill) {
        dismiss(replica, CONVOY_FAILED, "an operator killed this replica");
        return;
    }
    replica->leaving = replica->job->dirty = true;
    notify(replica, (Wire__Notice){.text = "an operator asked this replica to leave", .drain = true});
}

void quorum_command(struct quorum_core *core, const Wire__Command *command, char problem[TEXT_SIZE]) {
    if (!*command->replica)
        return;
    struct replica *found = NULL;
    bool of_torchft = (!*command->job || !strcmp(command->job, TORCHFT_JOB)) &&
                      torchft_has(core->torchft, command->replica);
    for (struct job *job = core->jobs; job; job = job->next) {
        bool named = !job->finished && (!*command->job || !strcmp(command->job, job->name));
        struct replica *replica = named ? job_find_replica(job, command->replica) : NULL;
        if (!replica || !replica_connected(replica))
            continue;
        if (found || of_torchft) {
            text_format(problem, TEXT_SIZE, "jobs %s and %s both have a replica %s; name one with --job",
                        found ? found->job->name : TORCHFT_JOB, job->name, command->replica);
            return;
        }
        found = replica;
    }
    if (found)
        command_replica(found, command->kill);
    else if (of_torchft && command->kill)
        torchft_kill(core->torchft, command->replica, problem);
    else if (of_torchft)
        text_format(problem, TEXT_SIZE, "torchft has no way to drain a replica, only to kill it");
    else
        text_format(problem, TEXT_SIZE, "there is no live replica named %s; `convoy status` lists them",
                    command->replica);
}

static void answer_command(struct quorum_core *core, void *stream, const Wire__Command *command) {
    char problem[TEXT_SIZE] = "";
    quorum_command(core, command, problem);
    json_t *status = quorum_status(core, command->job);
    char *json = checked(json_dumps(status, JSON_REAL_PRECISION(6)));
    json_decref(status);
    Wire__Answer answer = WIRE__ANSWER__INIT;
    answer.json = json;
    answer.error = problem;
    send_order(core, stream, &(Wire__Order)WIRE_ORDER(ANSWER, answer, &answer));
    close_stream(core, stream);
    free(json);
}

/* Returns false for a request that is out of turn. */
static bool dispatch(struct quorum_core *core, void *stream, struct process *process,
                     const Wire__Request *request) {
    if (!process && request->body_case == WIRE__REQUEST__BODY_HELLO)
        roll_hello(core, stream, request->hello);
    else if (!process && request->body_case == WIRE__REQUEST__BODY_COMMAND)
        answer_command(core, stream, request->command);
    else if (process && request->body_case == WIRE__REQUEST__BODY_REPORT)
        roll_report(process, request->report);
    else if (process && request->body_case == WIRE__REQUEST__BODY_HEARTBEAT)
        roll_heartbeat(process, request->heartbeat);
    else
        return false;
    return true;
}

void quorum_receive(struct quorum_core *core, uint64_t now_ms, void *stream, const uint8_t *data,
                    size_t size) {
    set_clock(core, now_ms);
    const char *problem = NULL;
    Wire__Request *request = wire_read_request(data, size, &problem);
    struct process *process = find_process(core, stream);
    if (!request || !dispatch(core, stream, process, request)) {
        char text[TEXT_SIZE];
        text_format(text, sizeof text, "the lighthouse cannot use a message: %s",
                    problem ? problem : "it is out of turn");
        refuse(core, stream, (Wire__Dismissal){.status = CONVOY_CORRUPT, .text = text});
        if (process)
            roll_disconnect(process, text);
    }
    wire_free(request);
}

void quorum_closed(struct quorum_core *core, uint64_t now_ms, void *stream) {
    set_clock(core, now_ms);
    struct process *process = find_process(core, stream);
    if (process)
        roll_disconnect(process, "its connection closed");
}

static void announce_end(struct job *job) {
    Wire__Tag tag = tag_to_wire(job->newest);
    Wire__End end = WIRE__END__INIT;
    end.tag = &tag;
    FOR_EACH_REPLICA(job, replica) {
        FOR_EACH_RANK(replica, process) {
            if (!process->ended)
                send_order(job->core, process->stream, &(Wire__Order)WIRE_ORDER(END, end, &end));
            process->ended = true;
        }
    }
}

static void decide_job(struct job *job) {
    job->dirty = false;
    if (job->finished) {
        announce_end(job);
        return;
    }
    enforce_settings(job);
    watch_replicas(job);
    if (!adopt_quorum(job))
        return;
    watch_for_stall(job);
    judge(job);
    tend_boundary(job);
}

void quorum_decide(struct quorum_core *core, uint64_t now_ms) {
    set_clock(core, now_ms);
    bool tick = core->now_ms >= core->ticked_ms + QUORUM_TICK_MS;
    if (tick)
        core->ticked_ms = core->now_ms;
    if (core->torchft)
        torchft_decide(core->torchft, tick);
    if (now_ms < core->grace_ms)
        return;
    for (struct job *job = core->jobs, *next = NULL; job; job = next) {
        next = job->next;
        for (job->dirty |= tick; job->dirty;)
            decide_job(job);
        history_sample(&job->history, core->now_ms, job->newest.steps);
        if (tick && core->now_ms - job->active_ms > FORGET_JOB_MS && !job_is_attended(job))
            job_destroy(job);
    }
}

/* Turns decisions into actions. */
#include "lighthouse/model.h"

#include "base/hash.h"

static void add_action(struct quorum_core *core, struct quorum_action action) {
    if (!array_reserve(&core->actions, &core->action_capacity, core->action_count + 1, sizeof action))
        abort();
    core->actions[core->action_count++] = action;
}

bool quorum_next_action(struct quorum_core *core, struct quorum_action *action) {
    if (core->actions_taken == core->action_count) {
        core->actions_taken = core->action_count = 0;
        return false;
    }
    *action = core->actions[core->actions_taken++];
    return true;
}

void send_order(struct quorum_core *core, void *stream, const Wire__Order *order) {
    if (stream)
        add_action(core, (struct quorum_action){ACTION_SEND, stream, wire_pack(&order->base)});
}

void close_stream(struct quorum_core *core, void *stream) {
    add_action(core, (struct quorum_action){ACTION_CLOSE, stream});
}

void refuse(struct quorum_core *core, void *stream, Wire__Dismissal dismissal) {
    dismissal.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&wire__dismissal__descriptor);
    send_order(core, stream, &(Wire__Order)WIRE_ORDER(DISMISSAL, dismissal, &dismissal));
    close_stream(core, stream);
}

void job_log(const struct job *job, convoy_log_level level, const char *format, ...) {
    char text[TEXT_SIZE], line[TEXT_SIZE + NAME_SIZE + 8];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    text_format(line, sizeof line, "job %s: %s", job->name, text);
    add_action(job->core,
               (struct quorum_action){ACTION_LOG, .packet.data = checked(strdup(line)), .level = level});
}

void notify(const struct replica *replica, Wire__Notice notice) {
    notice.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&wire__notice__descriptor);
    FOR_EACH_RANK(replica, process)
        send_order(replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(NOTICE, notice, &notice));
}

void warn(const struct replica *replica, const char *text) {
    notify(replica, (Wire__Notice){.text = text, .warning = true});
}

static void draw_secret(struct quorum_core *core, char secret[SECRET_SIZE]) {
    core->draws++;
    secret_derive(core->seed, &core->draws, sizeof core->draws, secret);
}

uint64_t draw_id(struct quorum_core *core) {
    char secret[SECRET_SIZE];
    draw_secret(core, secret);
    return hash_bytes(secret, SECRET_SIZE, 0) | 1;
}

/* Describes the members as the processes of one rank see them. */
static void describe_members(const struct job *job, uint32_t rank, Wire__Member **members) {
    FOR_EACH_MEMBER(job, replica) {
        Wire__Member *member = members[replica->index];
        wire__member__init(member);
        member->id = replica->id;
        member->name = replica->name;
        member->addresses = replica->ranks[rank].hello->addresses;
        member->idle = replica->idle;
        member->source = replica->source ? replica->source->index + 1 : 0;
    }
}

static void enter_quorum(struct process *process, const Wire__Quorum *quorum) {
    process->report->phase = WIRE__PHASE__PHASE_RUNNING;
    process->report->cause = WIRE__CAUSE__CAUSE_NONE;
    process->report->quorum = quorum->id;
    process->report->quorum_size = (uint32_t)quorum->n_members;
    process->waiting_since_ms = 0;
}

void issue_quorum(struct job *job, void (*deliver)(struct process *, Wire__Quorum *, void *), void *context) {
    char secret[SECRET_SIZE];
    draw_secret(job->core, secret);
    Wire__Quorum quorum = WIRE__QUORUM__INIT;
    job->quorum = quorum.id = draw_id(job->core);
    job->broken = false;
    job->waiting_since_ms = 0;
    quorum.secret = secret;
    FOR_EACH_REPLICA(job, replica) {
        replica->member = replica->chosen;
        replica->index = replica->chosen ? (uint32_t)quorum.n_members++ : 0;
    }
    Wire__Member *members = checked(calloc(quorum.n_members + 1, sizeof *members));
    quorum.members = checked(calloc(quorum.n_members + 1, sizeof(Wire__Member *)));
    for (size_t i = 0; i < quorum.n_members; i++)
        quorum.members[i] = &members[i];
    quorum.n_siblings = job->settings->ranks;
    quorum.siblings = checked(calloc(quorum.n_siblings, sizeof *quorum.siblings));
    FOR_EACH_MEMBER(job, replica) {
        quorum.self = replica->index;
        for (uint32_t rank = 0; rank < replica->rank_count; rank++)
            quorum.siblings[rank] = replica->ranks[rank].hello->addresses->across;
        for (uint32_t rank = 0; rank < replica->rank_count; rank++) {
            describe_members(job, rank, quorum.members);
            deliver(&replica->ranks[rank], &quorum, context);
            enter_quorum(&replica->ranks[rank], &quorum);
        }
    }
    free(quorum.siblings);
    free(quorum.members);
    free(members);
}

/* Turns decisions into actions. */
#include "lighthouse/model.h"

enum { TELL_WAITERS_AFTER_MS = 1000 };

void add_action(struct quorum_core *core, struct quorum_action action) {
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

void job_log(struct job *job, enum event_kind kind, const char *format, ...) {
    char text[TEXT_SIZE], line[TEXT_SIZE + NAME_SIZE + 8];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    text_format(line, sizeof line, "job %s: %s", job->name, text);
    add_action(job->core, (struct quorum_action){ACTION_LOG, .packet.data = checked(strdup(line)),
                                                 .level = event_kinds[kind].level});
    history_add(&job->history, job_now(job), kind, text);
}

bool job_explain_wait(struct job *job, const char *reason) {
    if (strcmp(reason, job->waiting_for) != 0) {
        TEXT_COPY(job->waiting_for, reason);
        job->waiting_for_since_ms = job_now(job);
        job->waiting_told = false;
    }
    if (!*reason || job->waiting_told || job_now(job) - job->waiting_for_since_ms < TELL_WAITERS_AFTER_MS)
        return false;
    job_log(job, EVENT_WAIT, "waiting for %s", reason);
    return job->waiting_told = true;
}

void notify(const struct replica *replica, Wire__Notice notice) {
    notice.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&wire__notice__descriptor);
    FOR_EACH_RANK(replica, process)
        send_order(replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(NOTICE, notice, &notice));
}

void warn(const struct replica *replica, const char *text) {
    notify(replica, (Wire__Notice){.text = text, .warning = true});
}

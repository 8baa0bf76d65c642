/* The lighthouse's rules. They take events and the time, and return actions: no sockets, threads or clock.
 * docs/protocol.md states them. Running out of memory aborts, which a job survives as it does any crash of
 * the lighthouse. */
#ifndef LIGHTHOUSE_QUORUM_H
#define LIGHTHOUSE_QUORUM_H

#include "base/error.h"
#include "transport/wire.h"
#include <jansson.h>

struct quorum_core;

struct quorum_action {
    enum {
        ACTION_SEND,
        ACTION_CLOSE,
        ACTION_LOG,
        /* Only for torchft. */
        ACTION_REPLY,  /* To a call. Without data, with the last reply. */
        ACTION_REFUSE, /* A call, with text. */
        ACTION_PROBE,  /* Call quorum_torchft_hangup if the connection has closed. */
        ACTION_KILL,   /* Send the packet to `port` on the host that the connection is from. */
    } kind;
    void *stream;         /* The caller's own handle. Nothing follows its ACTION_CLOSE. */
    struct packet packet; /* An order, or the text to log. The caller frees it. */
    convoy_log_level level;
    uint64_t connection;
    uint16_t port;
};

/* Ids and secrets are derived from `seed`, which no other lighthouse may share. Time starts at 0, and
 * nothing is decided before `grace_ms`, so that running jobs can reconnect first. */
struct quorum_core *quorum_create(const char *seed, uint64_t grace_ms);
void quorum_destroy(struct quorum_core *core);

void quorum_receive(struct quorum_core *core, uint64_t now_ms, void *stream, const uint8_t *data,
                    size_t size);
void quorum_closed(struct quorum_core *core, uint64_t now_ms, void *stream);

/* Call it after each burst of events, and at least every QUORUM_TICK_MS. */
enum { QUORUM_TICK_MS = 20 };
void quorum_decide(struct quorum_core *core, uint64_t now_ms);

/* Take all actions after each call above. Returns false once there are no more. */
bool quorum_next_action(struct quorum_core *core, struct quorum_action *action);

/* Carries out an operator's command, or writes why it cannot. */
void quorum_command(struct quorum_core *core, const Wire__Command *command, char problem[TEXT_SIZE]);
/* An empty `job` means all. */
json_t *quorum_status(const struct quorum_core *core, const char *job);

/* Stock torchft's replicas form one more job, under this name. */
#define TORCHFT_JOB "torchft"

struct torchft_settings {
    uint64_t min_replicas, join_timeout_ms, heartbeat_timeout_ms;
};

enum torchft_method { TORCHFT_QUORUM, TORCHFT_HEARTBEAT };

struct torchft_call {
    void *call;
    enum torchft_method method;
    uint64_t connection; /* 0 if it is not known. */
    const uint8_t *data;
    size_t size;
    uint64_t unix_us;
};

void quorum_serve_torchft(struct quorum_core *core, const struct torchft_settings *settings);
void quorum_torchft_call(struct quorum_core *core, uint64_t now_ms, const struct torchft_call *call);
void quorum_torchft_hangup(struct quorum_core *core, uint64_t connection);

#endif

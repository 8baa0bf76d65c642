/* The lighthouse's rules. They take events and the time, and return actions: no sockets, threads or clock.
 * docs/protocol.md states them. Running out of memory aborts, which a job survives as it does any crash of
 * the lighthouse. */
#ifndef LIGHTHOUSE_QUORUM_H
#define LIGHTHOUSE_QUORUM_H

#include "base/error.h"
#include "transport/wire.h"

struct quorum_core;

struct quorum_action {
    enum { ACTION_SEND, ACTION_CLOSE, ACTION_LOG } kind;
    void *stream;         /* The caller's own handle. Nothing follows its ACTION_CLOSE. */
    struct packet packet; /* An order, or the text to log. The caller frees it. */
    convoy_log_level level;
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

/* JSON, from malloc. An empty `job` means all. */
char *quorum_status(const struct quorum_core *core, const char *job);

#endif

/* Authenticated gRPC streams of byte messages, for clients and servers alike.
 * One thread owns a loop and its streams; only rpc_wake may come from another. */
#ifndef TRANSPORT_RPC_H
#define TRANSPORT_RPC_H

#include "transport/address.h"
#include "transport/tls.h"
#include "transport/wire.h"

struct rpc_loop;
struct rpc_stream;

enum rpc_event_kind {
    RPC_NOTHING, /* The deadline passed, or rpc_wake was called. */
    RPC_MESSAGE,
    RPC_CALL,   /* Of an open method. Answer it once, at any time. It has no other event. */
    RPC_CLOSED, /* A stream's last event. It is freed by the next rpc_next. */
};

/* What it points to is valid until the next rpc_next. */
struct rpc_event {
    enum rpc_event_kind kind;
    struct rpc_stream *stream;
    const uint8_t *data;
    size_t size;
    bool denied; /* Closed because the token was wrong. */
    const char *detail;
    unsigned method;     /* Of a call: its place among the open methods, */
    uint64_t connection; /* and what it came over, for doorman_find; or 0. */
};

/* Whom a client believes. Without certificates there is no TLS. */
struct trust {
    char *certificates;
    const char *name; /* The server's, as host:port. */
};

enum { RPC_OPEN_METHODS = 2 };

convoy_status rpc_loop_create(const char *token, struct rpc_loop **loop, struct error *error);
/* Cancels the streams that are still open. */
void rpc_loop_destroy(struct rpc_loop *loop);

struct rpc_event rpc_next(struct rpc_loop *loop, uint64_t deadline_ms);
void rpc_wake(struct rpc_loop *loop);

/* Fills in the port if it was 0. Streams with a wrong token deliver no message. `open_methods` are plain
 * calls that anybody may make. They and `identity` may be NULL. */
convoy_status rpc_listen(struct rpc_loop *loop, struct address *address, const struct identity *identity,
                         const char *const open_methods[RPC_OPEN_METHODS], struct error *error);
/* Takes the packet. One without data stands for the one before it, which is then shared and not copied. */
void rpc_reply(struct rpc_stream *call, struct packet packet);
void rpc_refuse(struct rpc_stream *call, const char *why);
/* Makes a plain call, without the token and without waiting for its answer. */
void rpc_tell(struct rpc_loop *loop, const struct address *address, const char *method, struct packet packet);

/* Returns NULL if memory ran out. A failure to connect shows as RPC_CLOSED. */
struct rpc_stream *rpc_connect(struct rpc_loop *loop, const struct address *address,
                               const struct trust *trust);
/* Why TLS failed, if that is what closed a stream; or NULL. */
const char *rpc_tls_trouble(const struct rpc_event *closing);

/* Takes the packet and queues it. A stream that cannot keep up is cancelled. */
void rpc_send(struct rpc_stream *stream, struct packet packet);
bool rpc_is_sending(const struct rpc_stream *stream);
/* Closes once the queue has been sent. */
void rpc_finish(struct rpc_stream *stream);
bool rpc_is_finishing(const struct rpc_stream *stream);
void rpc_cancel(struct rpc_stream *stream);

#endif

/* What the loop and the two sides of rpc.h share. */
#ifndef TRANSPORT_RPC_LOOP_H
#define TRANSPORT_RPC_LOOP_H

#include "base/alloc.h"
#include "base/secret.h"
#include "transport/doorman.h"
#include "transport/rpc.h"
#include <grpc/grpc_security.h>

#define METHOD "/convoy.Lighthouse/Attend"
#define PROOF_KEY "convoy-proof"
#define NUMBER_ARGUMENT(name, number)                                                                        \
    { GRPC_ARG_INTEGER, name, .value.integer = (number) }

enum { KEEPALIVE_MS = 60000 };
enum batch_kind { BATCH_ACCEPT, BATCH_OPEN, BATCH_RECEIVE, BATCH_SEND, BATCH_STATUS, BATCH_KINDS };

struct batch {
    struct rpc_stream *stream;
    enum batch_kind kind;
};

struct queued {
    struct packet packet;
    struct queued *prev, *next;
};

struct open_method {
    void *handle;
};

struct rpc_stream {
    struct rpc_loop *loop;
    grpc_channel *channel; /* NULL on the server's side. */
    grpc_call *call;
    struct batch batches[BATCH_KINDS];
    int in_flight;
    struct queued *queue;
    int queue_length;
    grpc_byte_buffer *outgoing, *incoming;
    bool sending, finishing, finished;
    grpc_metadata proof;
    grpc_metadata_array metadata, trailers;
    grpc_call_details details;
    grpc_status_code status;
    grpc_slice status_text;
    int cancelled;
    struct open_method *method; /* Of a plain call that has come in. */
    gpr_timespec deadline;
    struct rpc_stream *prev, *next;
};

struct rpc_loop {
    grpc_completion_queue *completions;
    /* The C core has no alarm. An empty batch completes at once, so a call that goes nowhere serves. */
    grpc_channel *wake_channel;
    grpc_call *wake_call;
    grpc_server *server;
    struct open_method methods[RPC_OPEN_METHODS];
    grpc_slice reply; /* The last that was given. */
    char proof[SECRET_SIZE];
    struct rpc_stream *streams;
    bool closing;

    /* What the last event points to. */
    struct rpc_stream *closed;
    grpc_slice message;
    char detail[TEXT_SIZE];
};

/* rpc.c */

struct rpc_stream *stream_create(struct rpc_loop *loop);
void stream_start(struct rpc_stream *stream, enum batch_kind kind, const grpc_op *operations, size_t count);
void stream_receive_next(struct rpc_stream *stream);

/* rpc_server.c */

/* Follows a BATCH_ACCEPT that has succeeded. */
void server_accept(struct rpc_stream *stream);

#endif

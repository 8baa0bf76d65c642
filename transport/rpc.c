#include "transport/rpc_loop.h"

#include "base/clock.h"
#include "base/thread.h"
#include <grpc/byte_buffer_reader.h>
#include <grpc/support/log.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

enum { QUEUE_LIMIT = 1024 };

struct rpc_stream *stream_create(struct rpc_loop *loop) {
    struct rpc_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    stream->loop = loop;
    stream->status_text = grpc_empty_slice();
    grpc_call_details_init(&stream->details);
    for (enum batch_kind kind = 0; kind < BATCH_KINDS; kind++)
        stream->batches[kind] = (struct batch){stream, kind};
    DL_APPEND(loop->streams, stream);
    return stream;
}

static struct packet dequeue(struct rpc_stream *stream) {
    struct queued *first = stream->queue;
    struct packet packet = first->packet;
    DL_DELETE(stream->queue, first);
    stream->queue_length--;
    free(first);
    return packet;
}

static void stream_destroy(struct rpc_stream *stream) {
    DL_DELETE(stream->loop->streams, stream);
    while (stream->queue)
        free(dequeue(stream).data);
    grpc_metadata_array_destroy(&stream->metadata);
    grpc_metadata_array_destroy(&stream->trailers);
    grpc_call_details_destroy(&stream->details);
    grpc_slice_unref(stream->status_text);
    grpc_byte_buffer_destroy(stream->incoming);
    if (stream->call)
        grpc_call_unref(stream->call);
    if (stream->channel)
        grpc_channel_destroy(stream->channel);
    free(stream);
}

void stream_start(struct rpc_stream *stream, enum batch_kind kind, const grpc_op *operations, size_t count) {
    if (grpc_call_start_batch(stream->call, operations, count, &stream->batches[kind], NULL) == GRPC_CALL_OK)
        stream->in_flight++;
    else
        rpc_cancel(stream);
}

void stream_receive_next(struct rpc_stream *stream) {
    grpc_op receive = {GRPC_OP_RECV_MESSAGE, .data.recv_message = {&stream->incoming}};
    stream_start(stream, BATCH_RECEIVE, &receive, 1);
}

static void send_next(struct rpc_stream *stream) {
    if (stream->sending || stream->finished || (!stream->queue && !stream->finishing))
        return;
    grpc_op operation = {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};
    if (stream->queue) {
        struct packet packet = dequeue(stream);
        grpc_slice slice = grpc_slice_new(packet.data, packet.size, free);
        stream->outgoing = grpc_raw_byte_buffer_create(&slice, 1);
        grpc_slice_unref(slice);
        operation = (grpc_op){GRPC_OP_SEND_MESSAGE, .data.send_message = {stream->outgoing}};
    } else {
        stream->finished = true;
        if (!stream->channel)
            operation = (grpc_op){GRPC_OP_SEND_STATUS_FROM_SERVER,
                                  .data.send_status_from_server.status = stream->status};
    }
    stream->sending = true;
    stream_start(stream, BATCH_SEND, &operation, 1);
}

void rpc_send(struct rpc_stream *stream, struct packet packet) {
    if (stream->finishing) {
        free(packet.data);
        return;
    }
    struct queued *queued = packet.data && stream->queue_length < QUEUE_LIMIT ? malloc(sizeof *queued) : NULL;
    if (!queued) {
        free(packet.data);
        rpc_cancel(stream);
        return;
    }
    queued->packet = packet;
    DL_APPEND(stream->queue, queued);
    stream->queue_length++;
    send_next(stream);
}

bool rpc_is_sending(const struct rpc_stream *stream) {
    return stream->sending;
}

void rpc_finish(struct rpc_stream *stream) {
    stream->finishing = true;
    send_next(stream);
}

bool rpc_is_finishing(const struct rpc_stream *stream) {
    return stream->finishing;
}

void rpc_cancel(struct rpc_stream *stream) {
    stream->finishing = stream->finished = true;
    if (stream->call)
        grpc_call_cancel(stream->call, NULL);
}

static bool take_message(struct rpc_stream *stream, grpc_slice *message) {
    grpc_byte_buffer_reader reader;
    bool whole = stream->incoming && grpc_byte_buffer_reader_init(&reader, stream->incoming);
    if (whole) {
        *message = grpc_byte_buffer_reader_readall(&reader);
        grpc_byte_buffer_reader_destroy(&reader);
    }
    grpc_byte_buffer_destroy(stream->incoming);
    stream->incoming = NULL;
    return whole;
}

static struct rpc_event complete(struct rpc_loop *loop, const struct batch *batch, bool success) {
    struct rpc_stream *stream = batch->stream;
    stream->in_flight--;
    if (batch->kind == BATCH_ACCEPT && success && !loop->closing) {
        server_accept(stream);
        if (stream->method) {
            take_message(stream, &loop->message);
            return (struct rpc_event){RPC_CALL,
                                      stream,
                                      GRPC_SLICE_START_PTR(loop->message),
                                      GRPC_SLICE_LENGTH(loop->message),
                                      .method = (unsigned)(stream->method - loop->methods),
                                      doorman_identify(stream->call)};
        }
    } else if (batch->kind == BATCH_SEND) {
        grpc_byte_buffer_destroy(stream->outgoing);
        stream->outgoing = NULL;
        stream->sending = false;
        send_next(stream);
    } else if (batch->kind == BATCH_RECEIVE) {
        if (take_message(stream, &loop->message)) {
            stream_receive_next(stream);
            return (struct rpc_event){RPC_MESSAGE, stream, GRPC_SLICE_START_PTR(loop->message),
                                      .size = GRPC_SLICE_LENGTH(loop->message)};
        }
        rpc_finish(stream);
    }
    if (stream->in_flight)
        return (struct rpc_event){.kind = RPC_NOTHING};
    if (stream->method) {
        stream_destroy(stream);
        return (struct rpc_event){.kind = RPC_NOTHING};
    }
    loop->closed = stream;
    stream->finishing = stream->finished = true;
    text_format(loop->detail, sizeof loop->detail, "%.*s", (int)GRPC_SLICE_LENGTH(stream->status_text),
                (const char *)GRPC_SLICE_START_PTR(stream->status_text));
    return (struct rpc_event){RPC_CLOSED, stream, .denied = stream->status == GRPC_STATUS_UNAUTHENTICATED,
                              .detail = loop->detail};
}

static void release_last_event(struct rpc_loop *loop) {
    grpc_slice_unref(loop->message);
    loop->message = grpc_empty_slice();
    if (loop->closed)
        stream_destroy(loop->closed);
    loop->closed = NULL;
}

struct rpc_event rpc_next(struct rpc_loop *loop, uint64_t deadline_ms) {
    release_last_event(loop);
    for (;;) {
        gpr_timespec wait = gpr_time_from_millis(clock_ms_until(deadline_ms), GPR_TIMESPAN);
        gpr_timespec deadline = deadline_ms ? gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), wait)
                                            : gpr_inf_past(GPR_CLOCK_MONOTONIC);
        grpc_event done = grpc_completion_queue_next(loop->completions, deadline, NULL);
        if (done.type != GRPC_OP_COMPLETE || !done.tag)
            return (struct rpc_event){.kind = RPC_NOTHING};
        struct rpc_event event = complete(loop, done.tag, done.success);
        if (event.kind != RPC_NOTHING)
            return event;
    }
}

void rpc_wake(struct rpc_loop *loop) {
    grpc_call_start_batch(loop->wake_call, NULL, 0, NULL, NULL);
}

/* Failures reach the user through our own messages. */
static void drop_log_line(gpr_log_func_args *line) {
    (void)line;
}

convoy_status rpc_loop_create(const char *token, struct rpc_loop **created, struct error *error) {
    struct rpc_loop *loop = *created = calloc(1, sizeof *loop);
    if (!loop)
        return fail_memory(error);
    secret_derive(token, METHOD, strlen(METHOD), loop->proof);
    gpr_set_log_function(drop_log_line);
    sigset_t previous = signals_block();
    grpc_init();
    signals_restore(&previous);
    loop->message = loop->reply = grpc_empty_slice();
    loop->completions = grpc_completion_queue_create_for_next(NULL);
    loop->wake_channel = grpc_lame_client_channel_create("wake", GRPC_STATUS_UNKNOWN, "");
    loop->wake_call = grpc_channel_create_call(loop->wake_channel, NULL, 0, loop->completions,
                                               grpc_slice_from_static_string(METHOD), NULL,
                                               gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    return CONVOY_OK;
}

void rpc_loop_destroy(struct rpc_loop *loop) {
    if (!loop)
        return;
    loop->closing = true;
    release_last_event(loop);
    if (loop->server) {
        grpc_server_shutdown_and_notify(loop->server, loop->completions, NULL);
        grpc_server_cancel_all_calls(loop->server);
    }
    for (struct rpc_stream *stream = loop->streams, *next = NULL; stream; stream = next) {
        next = stream->next;
        rpc_cancel(stream);
        if (stream->method && !stream->in_flight)
            stream_destroy(stream);
    }
    while (loop->streams) {
        rpc_next(loop, clock_ms() + 100);
        release_last_event(loop);
    }
    grpc_call_unref(loop->wake_call);
    grpc_channel_destroy(loop->wake_channel);
    grpc_completion_queue_shutdown(loop->completions);
    gpr_timespec never = gpr_inf_future(GPR_CLOCK_MONOTONIC);
    while (grpc_completion_queue_next(loop->completions, never, NULL).type != GRPC_QUEUE_SHUTDOWN) {
    }
    if (loop->server)
        grpc_server_destroy(loop->server);
    grpc_completion_queue_destroy(loop->completions);
    grpc_slice_unref(loop->reply);
    grpc_shutdown();
    free(loop);
}

/* The server's side of rpc.h: listening, admitting callers, and answering plain calls. */
#include "transport/rpc_loop.h"

#include "transport/tcp.h"
#include <stdlib.h>

enum {
    REQUEST_LIMIT = 64 * KIB,
    CALLS_PER_CONNECTION = 64,
    HANDSHAKE_MS = 10000,
    IDLE_MS = 30000, /* Without any call. */
};

/* `method` is NULL for the streams. */
static bool await_caller(struct rpc_loop *loop, struct open_method *method) {
    struct rpc_stream *stream = stream_create(loop);
    if (!stream)
        return false;
    stream->in_flight++;
    stream->method = method;
    void *tag = &stream->batches[BATCH_ACCEPT];
    if (method)
        grpc_server_request_registered_call(loop->server, method->handle, &stream->call, &stream->deadline,
                                            &stream->metadata, &stream->incoming, loop->completions,
                                            loop->completions, tag);
    else
        grpc_server_request_call(loop->server, &stream->call, &stream->details, &stream->metadata,
                                 loop->completions, loop->completions, tag);
    return true;
}

static grpc_status_code admit(const struct rpc_stream *stream) {
    if (grpc_slice_str_cmp(stream->details.method, METHOD))
        return GRPC_STATUS_UNIMPLEMENTED;
    for (size_t i = 0; i < stream->metadata.count; i++) {
        const grpc_metadata *item = &stream->metadata.metadata[i];
        if (!grpc_slice_str_cmp(item->key, PROOF_KEY) &&
            secret_matches(stream->loop->proof, (const char *)GRPC_SLICE_START_PTR(item->value),
                           GRPC_SLICE_LENGTH(item->value)))
            return GRPC_STATUS_OK;
    }
    return GRPC_STATUS_UNAUTHENTICATED;
}

void server_accept(struct rpc_stream *stream) {
    await_caller(stream->loop, stream->method);
    if (stream->method)
        return;
    stream_start(stream, BATCH_OPEN, &(grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA}, 1);
    stream_start(stream, BATCH_STATUS,
                 &(grpc_op){GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server = {&stream->cancelled}},
                 1);
    stream->status = admit(stream);
    if (stream->status == GRPC_STATUS_OK)
        stream_receive_next(stream);
    else
        rpc_finish(stream);
}

static void conclude(struct rpc_stream *call, grpc_status_code status) {
    grpc_op operations[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA},
        {GRPC_OP_SEND_STATUS_FROM_SERVER,
         .data.send_status_from_server = {.status = status, status ? &call->status_text : NULL}},
        {GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server = {&call->cancelled}},
        {GRPC_OP_SEND_MESSAGE, .data.send_message = {call->outgoing}}};
    call->finishing = call->finished = true;
    stream_start(call, BATCH_SEND, operations, LENGTH(operations) - !call->outgoing);
}

void rpc_reply(struct rpc_stream *call, struct packet packet) {
    struct rpc_loop *loop = call->loop;
    if (packet.data) {
        grpc_slice_unref(loop->reply);
        loop->reply = grpc_slice_new(packet.data, packet.size, free);
    }
    call->outgoing = grpc_raw_byte_buffer_create(&loop->reply, 1);
    conclude(call, GRPC_STATUS_OK);
}

void rpc_refuse(struct rpc_stream *call, const char *why) {
    call->status_text = grpc_slice_from_copied_string(why);
    conclude(call, GRPC_STATUS_INVALID_ARGUMENT);
}

static grpc_server_credentials *credentials_of(const struct identity *identity) {
    if (!identity || !identity->key)
        return grpc_insecure_server_credentials_create();
    return grpc_ssl_server_credentials_create(
        NULL, &(grpc_ssl_pem_key_cert_pair){identity->key, identity->chain}, 1, 0, NULL);
}

convoy_status rpc_listen(struct rpc_loop *loop, struct address *address, const struct identity *identity,
                         const char *const open_methods[RPC_OPEN_METHODS], struct error *error) {
    /* gRPC does not say why a port cannot be had, so ask the system first. */
    struct address trial = *address;
    int listener = tcp_listen(&trial, error);
    if (listener < 0)
        return error->status;
    tcp_close(&listener);

    grpc_arg arguments[] = {
        NUMBER_ARGUMENT(GRPC_ARG_ALLOW_REUSEPORT, 0),
        NUMBER_ARGUMENT(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, REQUEST_LIMIT),
        NUMBER_ARGUMENT(GRPC_ARG_MAX_CONCURRENT_STREAMS, CALLS_PER_CONNECTION),
        NUMBER_ARGUMENT(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, HANDSHAKE_MS),
        NUMBER_ARGUMENT(GRPC_ARG_MAX_CONNECTION_IDLE_MS, IDLE_MS),
        NUMBER_ARGUMENT(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, KEEPALIVE_MS / 2),
        NUMBER_ARGUMENT(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
        NUMBER_ARGUMENT(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        NUMBER_ARGUMENT(GRPC_ARG_ENABLE_CHANNELZ, 0),
        /* A compressed request would get past the limit on size before it is checked. */
        NUMBER_ARGUMENT(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1),
    };
    loop->server = grpc_server_create(&(grpc_channel_args){LENGTH(arguments), arguments}, NULL);
    grpc_server_register_completion_queue(loop->server, loop->completions, NULL);
    for (size_t i = 0; open_methods && i < RPC_OPEN_METHODS; i++)
        loop->methods[i].handle = grpc_server_register_method(loop->server, open_methods[i], NULL,
                                                              GRPC_SRM_PAYLOAD_READ_INITIAL_BYTE_BUFFER, 0);
    char text[ADDRESS_TEXT_SIZE];
    grpc_server_credentials *credentials = credentials_of(identity);
    int port = grpc_server_add_http2_port(loop->server, address_format(address, text), credentials);
    grpc_server_credentials_release(credentials);
    grpc_server_start(loop->server);
    if (!port)
        return fail(error, CONVOY_SYSTEM, "cannot listen on %s", text);
    address_set_port(address, (uint16_t)port);
    bool whole = await_caller(loop, NULL);
    for (size_t i = 0; open_methods && i < RPC_OPEN_METHODS; i++)
        whole &= await_caller(loop, &loop->methods[i]);
    return whole ? CONVOY_OK : fail_memory(error);
}

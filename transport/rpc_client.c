/* The client's side of rpc.h. */
#include "transport/rpc_loop.h"

#include <stdlib.h>
#include <string.h>

enum { ORDER_LIMIT = 64 * MIB, CALL_SECONDS = 10 };

static struct rpc_stream *dial(struct rpc_loop *loop, const struct address *address,
                               const struct trust *trust, const char *method, gpr_timespec deadline) {
    struct rpc_stream *stream = stream_create(loop);
    if (!stream)
        return NULL;
    char text[ADDRESS_TEXT_SIZE], target[ADDRESS_TEXT_SIZE + 8];
    text_format(target, sizeof target, "ipv%d:%s", address->any.sa_family == AF_INET6 ? 6 : 4,
                address_format(address, text));
    grpc_arg arguments[] = {
        NUMBER_ARGUMENT(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        NUMBER_ARGUMENT(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1), /* A connection of its own. */
        NUMBER_ARGUMENT(GRPC_ARG_ENABLE_RETRIES, 0),
        NUMBER_ARGUMENT(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, ORDER_LIMIT),
        /* Slow, because giving up on a paused lighthouse would look like a crash to it. */
        NUMBER_ARGUMENT(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
        NUMBER_ARGUMENT(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_MS),
        NUMBER_ARGUMENT(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        {GRPC_ARG_STRING, GRPC_SSL_TARGET_NAME_OVERRIDE_ARG,
         .value.string = trust ? (char *)trust->name : NULL},
    };
    grpc_channel_credentials *credentials =
        trust ? grpc_ssl_credentials_create(trust->certificates, NULL, NULL, NULL)
              : grpc_insecure_credentials_create();
    stream->channel =
        grpc_channel_create(target, credentials, &(grpc_channel_args){LENGTH(arguments) - !trust, arguments});
    grpc_channel_credentials_release(credentials);
    stream->call = grpc_channel_create_call(stream->channel, NULL, 0, loop->completions,
                                            grpc_slice_from_static_string(method), NULL, deadline, NULL);
    stream->proof.key = grpc_slice_from_static_string(PROOF_KEY);
    stream->proof.value = grpc_slice_from_static_string(loop->proof);
    grpc_op open[] = {{GRPC_OP_SEND_INITIAL_METADATA,
                       .data.send_initial_metadata = {!strcmp(method, METHOD), &stream->proof}},
                      {GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&stream->metadata}}};
    grpc_op status = {
        GRPC_OP_RECV_STATUS_ON_CLIENT,
        .data.recv_status_on_client = {&stream->trailers, &stream->status, &stream->status_text}};
    stream_start(stream, BATCH_OPEN, open, LENGTH(open));
    stream_start(stream, BATCH_STATUS, &status, 1);
    stream_receive_next(stream);
    return stream;
}

struct rpc_stream *rpc_connect(struct rpc_loop *loop, const struct address *address,
                               const struct trust *trust) {
    return dial(loop, address, trust && trust->certificates ? trust : NULL, METHOD,
                gpr_inf_future(GPR_CLOCK_MONOTONIC));
}

void rpc_tell(struct rpc_loop *loop, const struct address *address, const char *method,
              struct packet packet) {
    gpr_timespec deadline =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_seconds(CALL_SECONDS, GPR_TIMESPAN));
    struct rpc_stream *stream = dial(loop, address, NULL, method, deadline);
    if (!stream) {
        free(packet.data);
        return;
    }
    rpc_send(stream, packet);
    rpc_finish(stream);
}

const char *rpc_tls_trouble(const struct rpc_event *closing) {
    const char *trouble = strstr(closing->detail, "Ssl handshake failed");
    return trouble ? trouble : strstr(closing->detail, "Peer name");
}

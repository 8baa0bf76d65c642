/* Times quorum rounds in torchft's protocol, with a connection for each replica, and prints a line of JSON.
 *
 *     load-torchft HOST:PORT REPLICAS ROUNDS
 *
 * It speaks gRPC on bare HTTP/2, which leaves more of the machine to the lighthouse than gRPC's own client
 * would. It sends no heartbeats, so the lighthouse needs a long timeout, and `min_replicas` must be REPLICAS.
 */
#include "base/alloc.h"
#include "base/clock.h"
#include "torchft.pb-c.h"
#include "transport/tcp.h"
#include "transport/wire.h"
#include <err.h>
#include <nghttp2/nghttp2.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

enum { PREFIX = 5, WINDOW = 1 << 30, PATIENCE_MS = 120000 };

struct client {
    int socket;
    nghttp2_session *session;
    uint8_t request[256];
    size_t request_size, received;
};

static struct client *clients;
static size_t client_count, unanswered;
static uint8_t reply[4 * MIB]; /* The first client's. */

static ssize_t give_request(nghttp2_session *session, int32_t stream, uint8_t *buffer, size_t room,
                            uint32_t *flags, nghttp2_data_source *source, void *context) {
    (void)session, (void)stream, (void)room, (void)source;
    const struct client *client = context;
    memcpy(buffer, client->request, client->request_size);
    *flags = NGHTTP2_DATA_FLAG_EOF;
    return (ssize_t)client->request_size;
}

static int take_data(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *data,
                     size_t size, void *context) {
    (void)session, (void)flags, (void)stream;
    struct client *client = context;
    if (client == clients && client->received + size <= sizeof reply)
        memcpy(reply + client->received, data, size);
    client->received += size;
    return 0;
}

static int take_end(nghttp2_session *session, int32_t stream, uint32_t code, void *context) {
    (void)session, (void)stream, (void)code, (void)context;
    unanswered--;
    return 0;
}

static void flush(const struct client *client) {
    uint8_t bytes[4 * KIB];
    size_t size = 0;
    const uint8_t *frame = NULL;
    for (ssize_t length; (length = nghttp2_session_mem_send(client->session, &frame)) > 0;
         size += (size_t)length)
        memcpy(bytes + size, frame, (size_t)length);
    if (size && write(client->socket, bytes, size) != (ssize_t)size)
        err(1, "write");
}

static void ask(struct client *client, int64_t step) {
#define HEADER(name, value)                                                                                  \
    { (uint8_t *)(name), (uint8_t *)(value), sizeof(name) - 1, sizeof(value) - 1 }
    static const nghttp2_nv headers[] = {HEADER(":method", "POST"),
                                         HEADER(":scheme", "http"),
                                         HEADER(":path", "/torchft.LighthouseService/Quorum"),
                                         HEADER(":authority", "localhost"),
                                         HEADER("content-type", "application/grpc"),
                                         HEADER("te", "trailers")};
    char id[64];
    text_format(id, sizeof id, "replica_%zu:0b5c6f1e-8f0a-4c59-9d5e-3f1b2a7c4d60",
                (size_t)(client - clients));
    Torchft__Member member = {PROTOBUF_C_MESSAGE_INIT(&torchft__member__descriptor),
                              id,
                              "http://localhost:40001",
                              "localhost:40002",
                              step,
                              1,
                              .data = ""};
    Torchft__Ask request = {PROTOBUF_C_MESSAGE_INIT(&torchft__ask__descriptor), &member};
    client->request[PREFIX - 1] = (uint8_t)torchft__ask__pack(&request, client->request + PREFIX);
    client->request_size = PREFIX + client->request[PREFIX - 1];
    client->received = 0;
    nghttp2_submit_request(client->session, NULL, headers, LENGTH(headers),
                           &(nghttp2_data_provider){.read_callback = give_request}, NULL);
    flush(client);
}

static void await_replies(int poller) {
    static uint8_t bytes[256 * KIB];
    for (struct epoll_event events[64]; unanswered;) {
        int count = epoll_wait(poller, events, LENGTH(events), PATIENCE_MS);
        if (count <= 0)
            errx(1, "no reply");
        for (int i = 0; i < count; i++) {
            const struct client *client = events[i].data.ptr;
            ssize_t size = read(client->socket, bytes, sizeof bytes);
            if (size <= 0 || nghttp2_session_mem_recv(client->session, bytes, (size_t)size) < 0)
                errx(1, "a connection failed");
            flush(client);
        }
    }
}

static void check_replies(int64_t step) {
    Torchft__Reply *first = clients->received > PREFIX
                                ? torchft__reply__unpack(NULL, clients->received - PREFIX, reply + PREFIX)
                                : NULL;
    bool right = first && first->quorum && first->quorum->n_participants == client_count;
    for (size_t i = 0; right && i < client_count; i++)
        right = first->quorum->participants[i]->step == step && clients[i].received == clients->received;
    if (!right)
        errx(1, "a quorum is wrong");
    wire_free(first);
}

static void connect_client(struct client *client, const struct address *address, int poller) {
    nghttp2_session_callbacks *callbacks = NULL;
    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, take_data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, take_end);
    nghttp2_session_client_new(&client->session, callbacks, client);
    nghttp2_session_callbacks_del(callbacks);
    nghttp2_submit_settings(client->session, 0,
                            &(nghttp2_settings_entry){NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, WINDOW}, 1);
    nghttp2_session_set_local_window_size(client->session, 0, 0, WINDOW);
    client->socket = tcp_dial(address);
    if (client->socket < 0 || poll(&(struct pollfd){client->socket, POLLOUT}, 1, PATIENCE_MS) != 1 ||
        epoll_ctl(poller, EPOLL_CTL_ADD, client->socket, &(struct epoll_event){EPOLLIN, {client}}))
        err(1, "connect");
}

int main(int count, char **arguments) {
    struct address address;
    struct error error;
    uint64_t rounds = 0;
    if (count != 4 || address_parse(arguments[1], &address, &error) ||
        !text_to_number(arguments[2], &client_count) || !text_to_number(arguments[3], &rounds) ||
        !client_count)
        errx(2, "see the top of bench/load_torchft.c for the arguments");
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){2 * client_count + 64, 2 * client_count + 64});
    clients = calloc(client_count, sizeof *clients);
    int poller = epoll_create1(0);
    for (size_t i = 0; i < client_count; i++)
        connect_client(&clients[i], &address, poller);
    printf("{\"ms\": [");
    for (int64_t round = 0; round <= (int64_t)rounds; round++) { /* The first warms up. */
        uint64_t start = clock_us();
        for (unanswered = 0; unanswered < client_count; unanswered++)
            ask(&clients[unanswered], round);
        await_replies(poller);
        if (round)
            printf("%s%.3f", round > 1 ? ", " : "", clock_ms_since(start));
        check_replies(round);
    }
    puts("]}");
    return 0;
}

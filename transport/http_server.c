#include "transport/http_server.h"

#include "base/thread.h"
#include "transport/fork_guard.h"
#include "transport/tcp.h"
#include <microhttpd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CONNECTION_LIMIT = 4096, CONNECTIONS_PER_HOST = 1024, IDLE_SECONDS = 30 };

struct http_server {
    struct MHD_Daemon *daemon;
    http_handler *handler;
    void *context;
    struct claim claim;
};

struct http_reply http_text(unsigned status, const char *text) {
    return (struct http_reply){.status = status, .body = text, .size = strlen(text)};
}

const char *http_argument(const struct http_request *request, const char *name) {
    const char *value = MHD_lookup_connection_value(request->connection, MHD_GET_ARGUMENT_KIND, name);
    return value ? value : "";
}

/* Narrows the reply to "bytes=first-last" or "bytes=first-". HTTP lets a server ignore other forms. */
static void apply_range(struct http_reply *reply, const char *range, char content_range[80]) {
    char first_text[21], last_text[21] = "";
    uint64_t first = 0, last = UINT64_MAX;
    if (strchr(range, ',') || sscanf(range, "bytes=%20[0-9]-%20[0-9]", first_text, last_text) < 1 ||
        !text_to_number(first_text, &first) || (*last_text && !text_to_number(last_text, &last)))
        return;
    if (first >= reply->size || last < first) {
        sprintf(content_range, "bytes */%zu", reply->size);
        reply->status = MHD_HTTP_RANGE_NOT_SATISFIABLE;
        reply->size = 0;
        return;
    }
    if (last >= reply->size)
        last = reply->size - 1;
    sprintf(content_range, "bytes %zu-%zu/%zu", (size_t)first, (size_t)last, reply->size);
    reply->status = HTTP_PARTIAL;
    reply->body = (const char *)reply->body + first;
    reply->size = last - first + 1;
}

static enum MHD_Result send_reply(struct MHD_Connection *connection, struct http_reply reply) {
    char content_range[80] = "";
    const char *range = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Range");
    if (range && reply.status == HTTP_OK)
        apply_range(&reply, range, content_range);
    struct MHD_Response *response = MHD_create_response_from_buffer_with_free_callback_cls(
        reply.size, (void *)reply.body, reply.release, reply.owner);
    if (!response) {
        if (reply.release)
            reply.release(reply.owner);
        return MHD_NO;
    }
    MHD_add_response_header(response, "Content-Type", reply.type ? reply.type : "text/plain; charset=utf-8");
    MHD_add_response_header(response, "Content-Security-Policy",
                            reply.policy ? reply.policy : "default-src 'none'");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "Cache-Control", "no-store");
    if (reply.status == HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    if (*content_range)
        MHD_add_response_header(response, "Content-Range", content_range);
    enum MHD_Result result = MHD_queue_response(connection, reply.status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result
answer(void *context, struct MHD_Connection *connection, const char *path, const char *method,
       const char *version, const char *upload,
       size_t *upload_size, /* NOLINT(readability-non-const-parameter): the library's type */
       void **seen) {
    (void)version, (void)upload;
    struct http_server *server = context;
    if (*upload_size)
        return MHD_NO;
    bool is_post = !strcmp(method, "POST");
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0 && !is_post)
        return send_reply(connection, http_text(HTTP_WRONG_METHOD, "only GET and POST are served\n"));
    if (!*seen) { /* Answering the first call would close the connection afterwards. */
        *seen = server;
        return MHD_YES;
    }
    const char *credentials = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Authorization");
    struct http_request request = {
        path, credentials && !strncasecmp(credentials, "Bearer ", 7) ? credentials + 7 : "", is_post,
        connection};
    return send_reply(connection, server->handler(server->context, &request));
}

convoy_status http_server_start(struct address *address, const struct identity *identity,
                                http_handler *handler, void *context, struct http_server **started,
                                struct error *error) {
    struct http_server *server = *started = calloc(1, sizeof *server);
    if (!server)
        return fail_memory(error);
    *server = (struct http_server){.handler = handler, .context = context};
    int listener = tcp_listen(address, error);
    if (listener < 0)
        return error->status;
    fork_guard_claim(&server->claim, address);
    sigset_t previous = signals_block();
    /* A thread per connection, so that parallel ranges really are sent in parallel. */
    unsigned mode = MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC |
                    (identity->key ? MHD_USE_TLS : 0);
    struct MHD_OptionItem tls[] = {{MHD_OPTION_HTTPS_MEM_KEY, 0, identity->key},
                                   {MHD_OPTION_HTTPS_MEM_CERT, 0, identity->chain},
                                   {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"},
                                   {MHD_OPTION_END}};
    server->daemon = MHD_start_daemon(mode, 0, NULL, NULL, answer, server, MHD_OPTION_LISTEN_SOCKET, listener,
                                      MHD_OPTION_CONNECTION_LIMIT, (unsigned)CONNECTION_LIMIT,
                                      MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS,
                                      MHD_OPTION_PER_IP_CONNECTION_LIMIT, (unsigned)CONNECTIONS_PER_HOST,
                                      MHD_OPTION_ARRAY, identity->key ? tls : &tls[3], MHD_OPTION_END);
    signals_restore(&previous);
    return server->daemon ? CONVOY_OK : fail(error, CONVOY_SYSTEM, "cannot start an HTTP server");
}

void http_server_stop(struct http_server *server) {
    if (!server)
        return;
    if (server->daemon)
        MHD_stop_daemon(server->daemon);
    fork_guard_release(&server->claim);
    free(server);
}

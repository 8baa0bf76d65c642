#include "checkpoint/serve.h"

#include "base/secret.h"
#include "transport/http_server.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct snapshot_server {
    struct http_server *http;
    pthread_mutex_t lock; /* A leaf lock, for the two below. */
    struct snapshot *snapshot;
    char secret[SECRET_SIZE];
};

static void release(void *snapshot) {
    snapshot_release(snapshot);
}

static struct http_reply answer(void *context, const struct http_request *request) {
    struct snapshot_server *server = context;
    if (strcmp(request->path, SNAPSHOT_PATH) != 0)
        return http_text(HTTP_NOT_FOUND, "there is only " SNAPSHOT_PATH "\n");
    if (request->is_post)
        return http_text(HTTP_WRONG_METHOD, "only GET is served\n");
    struct http_reply reply = http_text(HTTP_UNAVAILABLE, "there is no snapshot now\n");
    pthread_mutex_lock(&server->lock);
    struct snapshot *snapshot = server->snapshot;
    if (!*request->bearer ||
        (snapshot && !secret_matches(server->secret, request->bearer, strlen(request->bearer))))
        reply = http_text(HTTP_UNAUTHORIZED, "this needs the quorum's secret\n");
    else if (snapshot)
        reply = (struct http_reply){HTTP_OK, "application/octet-stream", snapshot->bytes, snapshot->size,
                                    release, snapshot_retain(snapshot)};
    pthread_mutex_unlock(&server->lock);
    return reply;
}

convoy_status snapshot_server_start(struct address *address, const struct identity *identity,
                                    struct snapshot_server **started, struct error *error) {
    struct snapshot_server *server = *started = calloc(1, sizeof *server);
    if (!server)
        return fail_memory(error);
    pthread_mutex_init(&server->lock, NULL);
    return http_server_start(address, identity, answer, server, &server->http, error);
}

void snapshot_server_stop(struct snapshot_server *server) {
    if (!server)
        return;
    http_server_stop(server->http);
    snapshot_release(server->snapshot);
    pthread_mutex_destroy(&server->lock);
    free(server);
}

void snapshot_server_publish(struct snapshot_server *server, struct snapshot *snapshot, const char *secret) {
    pthread_mutex_lock(&server->lock);
    struct snapshot *previous = server->snapshot;
    server->snapshot = snapshot;
    TEXT_COPY(server->secret, secret);
    pthread_mutex_unlock(&server->lock);
    snapshot_release(previous);
}

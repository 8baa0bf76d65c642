#include "lighthouse/service.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/secret.h"
#include "base/thread.h"
#include "lighthouse/quorum.h"
#include "transport/http_server.h"
#include "transport/rpc.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    START_GRACE_MS = 1000,
    /* The rules' clock moves by no more than this at a time, so a pause of ours is nobody's silence. */
    LONGEST_STRIDE_MS = 50,
    BURST_LIMIT = 4096,
};

struct lighthouse {
    char *token;
    const struct logger *logger;
    struct rpc_loop *loop;
    struct http_server *http;
    pthread_t thread;
    bool started;
    atomic_bool stopping;
    uint64_t now_ms, read_ms;
    pthread_mutex_t lock; /* Held while the thread changes the core, and while HTTP reads it. */
    struct quorum_core *core;
};

static uint64_t read_clock(struct lighthouse *lighthouse) {
    uint64_t now = clock_ms();
    lighthouse->now_ms += MIN(now - lighthouse->read_ms, LONGEST_STRIDE_MS);
    lighthouse->read_ms = now;
    return lighthouse->now_ms;
}

static void take_actions(struct lighthouse *lighthouse) {
    for (struct quorum_action action; quorum_next_action(lighthouse->core, &action);)
        if (action.kind == ACTION_SEND) {
            rpc_send(action.stream, action.packet);
        } else if (action.kind == ACTION_CLOSE) {
            rpc_finish(action.stream);
        } else {
            log_write(lighthouse->logger, action.level, "%s", (const char *)action.packet.data);
            free(action.packet.data);
        }
}

/* RPC_NOTHING asks for decisions. */
static void apply(struct lighthouse *lighthouse, struct rpc_event event) {
    uint64_t now = read_clock(lighthouse);
    pthread_mutex_lock(&lighthouse->lock);
    if (event.kind == RPC_NOTHING)
        quorum_decide(lighthouse->core, now);
    else if (event.kind == RPC_CLOSED)
        quorum_closed(lighthouse->core, now, event.stream);
    else if (!rpc_is_finishing(event.stream))
        quorum_receive(lighthouse->core, now, event.stream, event.data, event.size);
    pthread_mutex_unlock(&lighthouse->lock);
    if (event.denied)
        log_warning(lighthouse->logger, "refused a caller whose token is wrong");
    take_actions(lighthouse);
}

static void *serve(void *argument) {
    struct lighthouse *lighthouse = argument;
    lighthouse->read_ms = clock_ms();
    while (!atomic_load(&lighthouse->stopping)) {
        struct rpc_event event = rpc_next(lighthouse->loop, clock_ms() + QUORUM_TICK_MS);
        for (int count = 1; event.kind != RPC_NOTHING; count++) {
            apply(lighthouse, event);
            event = count < BURST_LIMIT ? rpc_next(lighthouse->loop, 0) : (struct rpc_event){RPC_NOTHING};
        }
        apply(lighthouse, event);
    }
    return NULL;
}

convoy_status lighthouse_start(const struct lighthouse_options *options, struct address *address,
                               struct lighthouse **started, struct error *error) {
    struct lighthouse *lighthouse = *started = calloc(1, sizeof *lighthouse);
    if (!lighthouse || !(lighthouse->token = strdup(options->token)))
        return fail_memory(error);
    lighthouse->logger = options->logger;
    pthread_mutex_init(&lighthouse->lock, NULL);
    char seed[SECRET_SIZE];
    if (secret_generate(seed, error) || rpc_loop_create(options->token, &lighthouse->loop, error) ||
        rpc_listen(lighthouse->loop, address, error))
        return error->status;
    lighthouse->core = quorum_create(seed, options->is_first ? 0 : START_GRACE_MS);
    lighthouse->started = !thread_start(&lighthouse->thread, "lighthouse", serve, lighthouse, error);
    return lighthouse->started ? CONVOY_OK : error->status;
}

static struct http_reply answer_http(void *context, const struct http_request *request) {
    struct lighthouse *lighthouse = context;
    if (!strcmp(request->path, "/health"))
        return http_text(HTTP_OK, "ok\n");
    if (strcmp(request->path, "/status") != 0)
        return http_text(HTTP_NOT_FOUND, "there are /health and /status\n");
    if (!secret_matches(lighthouse->token, request->bearer, strlen(request->bearer)))
        return http_text(HTTP_UNAUTHORIZED, "send the header \"Authorization: Bearer TOKEN\"\n");
    pthread_mutex_lock(&lighthouse->lock);
    char *json = quorum_status(lighthouse->core, "");
    pthread_mutex_unlock(&lighthouse->lock);
    return (struct http_reply){HTTP_OK, "application/json", json, strlen(json), free, json};
}

convoy_status lighthouse_serve_http(struct lighthouse *lighthouse, struct address *address,
                                    struct error *error) {
    return http_server_start(address, answer_http, lighthouse, &lighthouse->http, error);
}

void lighthouse_stop(struct lighthouse *lighthouse) {
    if (!lighthouse)
        return;
    http_server_stop(lighthouse->http);
    if (lighthouse->started) {
        atomic_store(&lighthouse->stopping, true);
        rpc_wake(lighthouse->loop);
        pthread_join(lighthouse->thread, NULL);
    }
    rpc_loop_destroy(lighthouse->loop);
    quorum_destroy(lighthouse->core);
    free(lighthouse->token);
    free(lighthouse);
}

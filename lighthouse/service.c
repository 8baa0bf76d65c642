#include "lighthouse/service.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "base/secret.h"
#include "base/thread.h"
#include "transport/doorman.h"
#include "transport/rpc.h"
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    START_GRACE_MS = 1000,
    /* The rules' clock moves by no more than this at a time, so a pause of ours is nobody's silence. */
    LONGEST_STRIDE_MS = 50,
    BURST_LIMIT = 4096,
    STUCK_MS = 10000,
    REFUSAL_LOG_MS = 1000,
};

static const char *const torchft_methods[RPC_OPEN_METHODS] = {
    [TORCHFT_QUORUM] = "/torchft.LighthouseService/Quorum",
    [TORCHFT_HEARTBEAT] = "/torchft.LighthouseService/Heartbeat"};

/* Another thread's question. */
struct errand {
    const Wire__Command *command;
    char *problem;
    json_t *status;
    sem_t done;
};

struct lighthouse {
    const struct logger *logger;
    struct rpc_loop *loop;
    pthread_t thread;
    bool started;
    atomic_bool stopping;
    atomic_uint_fast64_t read_ms;
    pthread_mutex_t asking; /* Held by the thread whose errand it is. */
    _Atomic(struct errand *) errand;

    /* The thread's own. */
    uint64_t now_ms, refusal_logged_ms;
    struct quorum_core *core;
};

static uint64_t read_clock(struct lighthouse *lighthouse) {
    uint64_t now = clock_ms(),
             passed = now - atomic_exchange_explicit(&lighthouse->read_ms, now, memory_order_relaxed);
    return lighthouse->now_ms += MIN(passed, LONGEST_STRIDE_MS);
}

static void take_action(struct lighthouse *lighthouse, struct quorum_action *action) {
    struct address caller;
    bool connected = action->connection && doorman_find(action->connection, &caller);
    if (action->kind == ACTION_SEND || action->kind == ACTION_REPLY) {
        (action->kind == ACTION_SEND ? rpc_send : rpc_reply)(action->stream, action->packet);
        return;
    }
    if (action->kind == ACTION_KILL && connected) {
        address_set_port(&caller, action->port);
        rpc_tell(lighthouse->loop, &caller, "/torchft.ManagerService/Kill", action->packet);
        return;
    }
    if (action->kind == ACTION_CLOSE)
        rpc_finish(action->stream);
    else if (action->kind == ACTION_REFUSE)
        rpc_refuse(action->stream, (const char *)action->packet.data);
    else if (action->kind == ACTION_PROBE && !connected)
        quorum_torchft_hangup(lighthouse->core, action->connection);
    else if (action->kind == ACTION_LOG)
        log_write(lighthouse->logger, action->level, "%s", (const char *)action->packet.data);
    free(action->packet.data);
}

static void run_errand(struct lighthouse *lighthouse) {
    struct errand *errand = atomic_exchange(&lighthouse->errand, NULL);
    if (!errand)
        return;
    quorum_command(lighthouse->core, errand->command, errand->problem);
    errand->status = quorum_status(lighthouse->core, errand->command->job);
    sem_post(&errand->done);
}

/* RPC_NOTHING asks for decisions. */
static void apply(struct lighthouse *lighthouse, struct rpc_event event) {
    uint64_t now = read_clock(lighthouse);
    if (event.kind == RPC_NOTHING) {
        run_errand(lighthouse);
        quorum_decide(lighthouse->core, now);
    } else if (event.kind == RPC_CLOSED) {
        quorum_closed(lighthouse->core, now, event.stream);
    } else if (event.kind == RPC_CALL) {
        quorum_torchft_call(lighthouse->core, now,
                            &(struct torchft_call){event.stream, event.method, event.connection, event.data,
                                                   event.size, clock_unix_us()});
    } else if (!rpc_is_finishing(event.stream)) {
        quorum_receive(lighthouse->core, now, event.stream, event.data, event.size);
    }
    if (event.denied && clock_ms() >= lighthouse->refusal_logged_ms + REFUSAL_LOG_MS) {
        lighthouse->refusal_logged_ms = clock_ms();
        log_warning(lighthouse->logger, "refused a caller whose token is wrong");
    }
    for (struct quorum_action action; quorum_next_action(lighthouse->core, &action);)
        take_action(lighthouse, &action);
}

static void *serve(void *argument) {
    struct lighthouse *lighthouse = argument;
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
    if (!lighthouse)
        return fail_memory(error);
    lighthouse->logger = options->logger;
    pthread_mutex_init(&lighthouse->asking, NULL);
    char seed[SECRET_SIZE];
    if (secret_generate(seed, error) || rpc_loop_create(options->token, &lighthouse->loop, error) ||
        rpc_listen(lighthouse->loop, address, options->identity, options->torchft ? torchft_methods : NULL,
                   error))
        return error->status;
    lighthouse->core = quorum_create(seed, options->is_first ? 0 : START_GRACE_MS);
    if (options->torchft)
        quorum_serve_torchft(lighthouse->core, options->torchft);
    atomic_init(&lighthouse->read_ms, clock_ms());
    lighthouse->started = !thread_start(&lighthouse->thread, "lighthouse", serve, lighthouse, error);
    return lighthouse->started ? CONVOY_OK : error->status;
}

json_t *lighthouse_ask(struct lighthouse *lighthouse, const Wire__Command *command, char problem[TEXT_SIZE]) {
    struct errand errand = {command, problem};
    sem_init(&errand.done, 0, 0);
    pthread_mutex_lock(&lighthouse->asking);
    atomic_store(&lighthouse->errand, &errand);
    rpc_wake(lighthouse->loop);
    while (sem_wait(&errand.done)) {
    }
    pthread_mutex_unlock(&lighthouse->asking);
    return errand.status;
}

bool lighthouse_is_turning(struct lighthouse *lighthouse) {
    return atomic_load(&lighthouse->read_ms) + STUCK_MS > clock_ms();
}

void lighthouse_stop(struct lighthouse *lighthouse) {
    if (!lighthouse)
        return;
    if (lighthouse->started) {
        atomic_store(&lighthouse->stopping, true);
        rpc_wake(lighthouse->loop);
        pthread_join(lighthouse->thread, NULL);
    }
    rpc_loop_destroy(lighthouse->loop);
    quorum_destroy(lighthouse->core);
    free(lighthouse);
}

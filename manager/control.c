/* The stream to the lighthouse, kept up by a thread of its own: reports and heartbeats out, orders in. */
#include "manager/manager.h"

#include "base/thread.h"
#include "transport/fork_guard.h"
#include "transport/rpc.h"
#include "transport/tcp.h"

enum {
    HEARTBEATS_PER_TIMEOUT = 5,
    RETRY_MS = 100,
    PROBE_MS = 1000,
    LAST_WORD_MS = 1000,
    NAME_PATIENCE_MS = 500
};

struct control {
    convoy_manager *manager;
    struct rpc_loop *loop;
    pthread_t thread;
    bool started;
    atomic_bool stopping;
    uint64_t process, opened_ms;
    char family_secret[SECRET_SIZE];

    /* The thread's own. */
    struct claim claim;
    struct rpc_stream *stream;
    Wire__Quorum *last_quorum;
    uint64_t retry_ms, heartbeat_ms, name_taken_ms;
    uint64_t told_held_until_ms;
    bool told_leaving, said_last_word;

    /* Under the manager's lock. */
    bool connected, was_connected;
};

void control_wake(struct control *control) {
    rpc_wake(control->loop);
}

bool control_is_connected(const struct control *control) {
    return control->connected;
}

/* gRPC would resolve the name and connect too, but it says neither why that failed nor where we called from.
 */
static convoy_status locate(const char *lighthouse, struct address *remote, struct address *local,
                            bool *resolved, struct error *error) {
    struct address_list choices;
    *resolved = !address_resolve(lighthouse, &choices, error);
    return *resolved ? tcp_probe(&choices, PROBE_MS, remote, local, error) : error->status;
}

static struct packet pack_hello(struct control *control) {
    convoy_manager *manager = control->manager;
    char snapshots[ADDRESS_TEXT_SIZE];
    Wire__Addresses addresses = WIRE__ADDRESSES__INIT;
    addresses.across = manager->across.endpoint->address;
    addresses.inside = manager->inside.endpoint->address;
    addresses.snapshots = address_format(&manager->server_address, snapshots);
    addresses.pin = manager->config.identity.pin;
    Wire__Report report = step_report(&manager->core);
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.version = WIRE_VERSION;
    hello.job = manager->config.job;
    hello.replica = manager->config.replica;
    hello.rank = manager->config.rank;
    hello.process = control->process;
    hello.settings = &manager->config.settings;
    hello.addresses = &addresses;
    hello.report = &report;
    hello.start_replicas = manager->config.start_replicas;
    hello.age_ms = clock_ms() - control->opened_ms;
    hello.family_secret = control->family_secret;
    return wire_pack(&(&(Wire__Request)WIRE_REQUEST(HELLO, hello, &hello))->base);
}

static struct packet pack_heartbeat(struct control *control) {
    convoy_manager *manager = control->manager;
    Wire__Heartbeat heartbeat = step_heartbeat(&manager->core, manager->across.count, manager->waiting);
    heartbeat.moved_bytes = manager->moved_bytes;
    heartbeat.step_ms = manager->step_ms;
    heartbeat.hold_ms = (uint32_t)clock_ms_until(control->told_held_until_ms);
    heartbeat.leaving = control->told_leaving;
    return wire_pack(&(&(Wire__Request)WIRE_REQUEST(HEARTBEAT, heartbeat, &heartbeat))->base);
}

static struct packet pack_report(struct control *control) {
    Wire__Report report = step_report(&control->manager->core);
    return wire_pack(&(&(Wire__Request)WIRE_REQUEST(REPORT, report, &report))->base);
}

/* A Hello carries the report too, so it also settles one that is due. */
static void send_state(struct control *control, struct packet (*pack)(struct control *)) {
    convoy_manager *manager = control->manager;
    manager_lock(manager);
    struct packet packet = pack(control);
    if (pack != pack_heartbeat) {
        manager->report_due = false;
        control->said_last_word = manager->core.end;
    }
    manager_unlock(manager);
    rpc_send(control->stream, packet);
    if (control->said_last_word)
        rpc_finish(control->stream);
}

static void connect_stream(struct control *control) {
    struct address remote, local;
    struct error error;
    bool resolved = false;
    if (!locate(control->manager->config.lighthouse, &remote, &local, &resolved, &error)) {
        fork_guard_claim(&control->claim, &remote);
        control->stream = rpc_connect(control->loop, &remote, &control->manager->config.trust);
    }
    control->retry_ms = clock_ms() + RETRY_MS;
    control->heartbeat_ms = 0;
    if (control->stream)
        send_state(control, pack_hello);
}

/* News of a leave goes first, or the lighthouse would deal this replica another step. */
static void send_what_is_due(struct control *control) {
    convoy_manager *manager = control->manager;
    manager_lock(manager);
    bool report_due = manager->report_due, heartbeat_due = manager->heartbeat_due;
    manager->heartbeat_due = false;
    manager_unlock(manager);
    uint64_t now = clock_ms(), held_until_ms = atomic_load(&manager->held_until_ms);
    bool leaving = atomic_load(&manager->leaving), timely = now >= control->heartbeat_ms;
    bool has_news = heartbeat_due || leaving != control->told_leaving ||
                    held_until_ms != control->told_held_until_ms || !control->heartbeat_ms;
    control->told_leaving = leaving;
    control->told_held_until_ms = held_until_ms;
    if (has_news || (timely && !rpc_is_sending(control->stream)))
        send_state(control, pack_heartbeat);
    if (timely)
        control->heartbeat_ms = now + manager->config.settings.heartbeat_timeout_ms / HEARTBEATS_PER_TIMEOUT;
    if (report_due)
        send_state(control, pack_report);
}

/* The holder of our name may be our own predecessor, whose death takes a heartbeat timeout to show. */
static bool should_try_again(struct control *control, const Wire__Order *order) {
    if (order->body_case != WIRE__ORDER__BODY_DISMISSAL || !order->dismissal->retry)
        return false;
    control->name_taken_ms = control->name_taken_ms ? control->name_taken_ms : clock_ms();
    return clock_ms() <
           control->name_taken_ms + control->manager->config.settings.heartbeat_timeout_ms + NAME_PATIENCE_MS;
}

static void take_message(struct control *control, const struct rpc_event *event) {
    convoy_manager *manager = control->manager;
    const char *problem = NULL;
    Wire__Order *order = wire_read_order(event->data, event->size, &control->last_quorum, &problem);
    manager_lock(manager);
    if (!order) {
        manager_fail(manager, CONVOY_CORRUPT, "cannot use a message from the lighthouse at %s: %s",
                     manager->config.lighthouse, problem);
    } else if (order->body_case == WIRE__ORDER__BODY_WELCOME) {
        if (control->was_connected)
            manager_note(manager, CONVOY_LOG_INFO, "the lighthouse is back");
        control->connected = control->was_connected = true;
        control->name_taken_ms = 0;
        manager_changed(manager);
    } else if (!should_try_again(control, order)) {
        manager_take_order(manager, order);
    }
    manager_unlock(manager);
    wire_free(order);
}

static void take_closing(struct control *control, const struct rpc_event *event) {
    convoy_manager *manager = control->manager;
    control->stream = NULL;
    manager_lock(manager);
    /* A lighthouse that comes back with another token must not end a job that is running. */
    if (event->denied && !control->was_connected)
        manager_fail(manager, CONVOY_DENIED,
                     "the lighthouse at %s refused the token; set CONVOY_TOKEN to the one that it uses",
                     manager->config.lighthouse);
    else if (rpc_tls_trouble(event) && !control->was_connected)
        manager_fail(manager, CONVOY_DENIED,
                     "no TLS with the lighthouse at %s; check tls_ca (CONVOY_TLS_CA): %s",
                     manager->config.lighthouse, rpc_tls_trouble(event));
    else if (control->connected && !manager->core.end)
        manager_note(manager, CONVOY_LOG_WARNING,
                     "lost the lighthouse at %s; training goes on until a replica fails",
                     manager->config.lighthouse);
    control->connected = false;
    manager_unlock(manager);
}

static void *run_control(void *argument) {
    struct control *control = argument;
    for (uint64_t last_ms = 0; !last_ms || (control->stream && clock_ms() < last_ms);) {
        if (!last_ms && atomic_load(&control->stopping))
            last_ms = clock_ms() + LAST_WORD_MS;
        if (!control->stream && !control->said_last_word && !last_ms && clock_ms() >= control->retry_ms)
            connect_stream(control);
        if (control->stream && !control->said_last_word)
            send_what_is_due(control);
        if (last_ms && !control->stream)
            break;
        uint64_t due_ms = control->stream ? control->heartbeat_ms : control->retry_ms;
        struct rpc_event event =
            rpc_next(control->loop, control->said_last_word ? clock_ms() + RETRY_MS : due_ms);
        if (event.kind == RPC_MESSAGE)
            take_message(control, &event);
        else if (event.kind == RPC_CLOSED)
            take_closing(control, &event);
    }
    return NULL;
}

/* The lighthouse may be starting at the same time as we are. */
static convoy_status find_host(const convoy_manager *manager, uint64_t deadline_ms, struct address *host,
                               struct error *error) {
    const struct config *config = &manager->config;
    struct address remote;
    bool resolved = false;
    for (int tries = 1; locate(config->lighthouse, &remote, host, &resolved, error); tries++) {
        if (config->while_waiting)
            config->while_waiting(config->waiting_context);
        if (atomic_load(&manager->cancelled))
            return fail(error, CONVOY_CANCELLED, "convoy_cancel was called");
        if (!resolved || clock_ms() >= deadline_ms)
            return fail(error, error->status, "cannot reach the lighthouse: %s", error->text);
        if (tries == 1000 / RETRY_MS)
            log_info(&manager->logger, "waiting for the lighthouse: %s", error->text);
        clock_sleep_ms(RETRY_MS);
    }
    if (*config->host && address_resolve_host(config->host, host, error))
        return error->status;
    if (address_is_wildcard(host))
        return fail(error, CONVOY_INVALID,
                    "host is %s; it must be an address at which peers can reach this process", config->host);
    return CONVOY_OK;
}

static bool is_welcome(convoy_manager *manager, void *unused) {
    (void)unused;
    return manager->control->was_connected;
}

convoy_status control_start(convoy_manager *manager, struct error *error) {
    const struct config *config = &manager->config;
    uint64_t now = clock_ms(), deadline_ms = now + config->connect_timeout_ms;
    struct address host;
    if (find_host(manager, deadline_ms, &host, error) || manager_listen(manager, &host, error))
        return error->status;
    struct control *control = calloc(1, sizeof *control);
    if (!control)
        return fail_memory(error);
    *control = (struct control){.manager = manager, .opened_ms = now};
    if (random_fill(&control->process, sizeof control->process, error) ||
        secret_generate(control->family_secret, error) ||
        rpc_loop_create(config->token, &control->loop, error)) {
        control_stop(control);
        return error->status;
    }
    manager_lock(manager);
    manager->control = control;
    control->started = !thread_start(&control->thread, "convoy-control", run_control, control, error);
    bool welcome =
        control->started && manager_wait(manager, &(struct wait){is_welcome, NULL, &manager->across,
                                                                 "the lighthouse", deadline_ms});
    manager_unlock(manager);
    if (control->started && !welcome)
        return fail(error, CONVOY_UNREACHABLE,
                    "what listens at %s did not answer as a lighthouse within %u ms%s", config->lighthouse,
                    config->connect_timeout_ms,
                    config->trust.certificates ? "" : "; if it uses TLS, set CONVOY_TLS_CA");
    return welcome ? CONVOY_OK : error->status;
}

void control_stop(struct control *control) {
    if (!control)
        return;
    if (control->started) {
        atomic_store(&control->stopping, true);
        control_wake(control);
        pthread_join(control->thread, NULL);
    }
    rpc_loop_destroy(control->loop);
    fork_guard_release(&control->claim);
    wire_free(control->last_quorum);
    free(control);
}

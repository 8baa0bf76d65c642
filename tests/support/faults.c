#include "tests/support/faults.h"

#include "base/clock.h"
#include "checkpoint/fetch.h"
#include "checkpoint/serve.h"
#include "collectives/socket/mesh.h"
#include "transport/http_server.h"
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { LONGER_THAN_A_HEARTBEAT_MS = 500 };

static char armed[32];
static uint64_t from_step;
static atomic_uint_fast64_t current_step;
static atomic_bool spent;

bool faults_arm(const char *text) {
    static const char *const names[] = {"compute",  "reduce",       "vote",  "connect", "replay",  "heal",
                                        "serve",    "lie",          "reset", "break",   "flip",    "short",
                                        "throttle", "commit-alone", "open",  "tell",    "impostor"};
    size_t length = strcspn(text, "@");
    text_format(armed, sizeof armed, "%.*s", (int)length, text);
    size_t skipped = !strncmp(armed, "kill-", 5) || !strncmp(armed, "stop-", 5) ? 5 : 0;
    for (size_t i = 0; i < LENGTH(names); i++)
        if (!strcmp(armed + skipped, names[i]))
            return !text[length] || text_to_number(text + length + 1, &from_step);
    return false;
}

static bool is_due(const char *name) {
    return !strcmp(armed, name) && atomic_load(&current_step) >= from_step;
}

static bool fires_once(const char *name) {
    if (!is_due(name) || atomic_exchange(&spent, true))
        return false;
    fprintf(stderr, "fault: %s\n", name);
    return true;
}

static void pass_point(const char *point) {
    char kill_name[32], stop_name[32];
    text_format(kill_name, sizeof kill_name, "kill-%s", point);
    text_format(stop_name, sizeof stop_name, "stop-%s", point);
    if (fires_once(kill_name))
        raise(SIGKILL);
    if (fires_once(stop_name))
        raise(SIGSTOP);
}

void faults_in_compute(uint64_t step) {
    atomic_store(&current_step, step);
    /* Until a heartbeat has told of the last commit, a peer that is slow to count its vote may replay that
     * step instead, and tests could not say which step loses this replica. */
    if (!atomic_load(&spent) && (is_due("kill-compute") || is_due("stop-compute")))
        clock_sleep_ms(LONGER_THAN_A_HEARTBEAT_MS);
    pass_point("compute");
}

static void reset_links(struct mesh *mesh) {
    FOR_EACH_PEER(mesh, peer)
        shutdown(mesh->links[peer].socket, SHUT_RDWR);
}

/* The first pass sends what the sockets take, so a fault after it finds the collective under way. */
static convoy_status advance_collective(struct mesh *mesh, uint64_t deadline_ms, struct error *error) {
    static struct { uint64_t group, step; } last = {.step = UINT64_MAX};
    struct group *group = &mesh->base;
    struct collective *collective = mesh->collective;
    bool is_vote = collective->signature.is_vote;
    if (is_vote && fires_once("commit-alone")) {
        raise(SIGSTOP);
        memcpy(collective->output, collective->input, collective->output_bytes);
        collective->done = true;
        return CONVOY_OK;
    }
    if (!is_vote && (is_due("break") || fires_once("reset")))
        reset_links(mesh);
    convoy_status status = mesh_methods.advance(group, 0, error);
    if (!is_vote && last.step == collective->signature.step && last.group != group->membership.id)
        pass_point("replay");
    last.group = group->membership.id;
    last.step = collective->signature.step;
    pass_point(is_vote ? "vote" : "reduce");
    if (status == CONVOY_PENDING)
        status = mesh_methods.advance(group, deadline_ms, error);
    if (is_vote || !is_error(status) || !fires_once("lie"))
        return status;
    memset(collective->output, 0x42, collective->output_bytes);
    collective->done = true;
    return CONVOY_OK;
}

static convoy_status faulty_advance(struct group *group, uint64_t deadline_ms, struct error *error) {
    struct mesh *mesh = (struct mesh *)group;
    if (group->membership.size == 1 || !strncmp(group->membership.peers->name, "rank ", 5))
        return mesh_methods.advance(group, deadline_ms, error);
    if (mesh->connected && mesh->collective)
        return advance_collective(mesh, deadline_ms, error);
    convoy_status status = mesh_methods.advance(group, 0, error);
    pass_point("connect");
    return status == CONVOY_PENDING ? mesh_methods.advance(group, deadline_ms, error) : status;
}

static struct backend faulty_backend;
static struct group_methods faulty_methods;

/* Only over TCP does every transfer use the socket that these faults reset or tell of. */
static convoy_status faulty_listen(const struct backend *backend, const struct address *host,
                                   struct endpoint **endpoint, struct error *error) {
    bool needs_tcp = !strcmp(armed, "reset") || !strcmp(armed, "break") || !strcmp(armed, "tell");
    convoy_status status = socket_backend.listen(needs_tcp ? &tcp_backend : backend, host, endpoint, error);
    if (!status)
        (*endpoint)->backend = backend;
    return status;
}

static convoy_status faulty_open(struct endpoint *endpoint, const struct membership *membership,
                                 struct group **group, struct error *error) {
    if (is_due("tell") && *endpoint->address)
        fprintf(stderr, "tell: group %" PRIu64 " of %u has %s at %s\n", membership->id, membership->size,
                membership->secret, endpoint->address);
    if (membership->size > 1)
        pass_point("open");
    convoy_status status = socket_backend.open(endpoint, membership, group, error);
    if (!status)
        (*group)->methods = &faulty_methods;
    return status;
}

static http_handler *honest_handler;

static struct http_reply faulty_handler(void *context, const struct http_request *request) {
    static atomic_int answers;
    struct http_reply reply = honest_handler(context, request);
    /* The first two are for the head. */
    if (reply.status == HTTP_OK && atomic_fetch_add(&answers, 1) >= 2)
        pass_point("serve");
    if (reply.status == HTTP_OK && is_due("short"))
        reply.size -= 100;
    return reply;
}

static bool (*honest_watch)(void *context, size_t bytes);

static bool faulty_watch(void *context, size_t bytes) {
    if (bytes > 4 * KIB)
        pass_point("heal");
    bool wanted = honest_watch(context, 0);
    for (size_t done = 0, piece = 0; wanted && done < bytes; done += piece) {
        piece = MIN(bytes - done, 64 * KIB);
        clock_sleep_ms(is_due("throttle") ? piece / (2 * KIB) : 0);
        wanted = honest_watch(context, piece);
    }
    return wanted;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*): the linker fixes these names */
__typeof__(backend_find) __real_backend_find, __wrap_backend_find;
__typeof__(http_server_start) __real_http_server_start, __wrap_http_server_start;
__typeof__(snapshot_fetch) __real_snapshot_fetch, __wrap_snapshot_fetch;
__typeof__(snapshot_server_publish) __real_snapshot_server_publish, __wrap_snapshot_server_publish;

convoy_status __wrap_backend_find(const char *name, const struct backend **backend, struct error *error) {
    convoy_status status = __real_backend_find(name, backend, error);
    if (status || !*armed || *backend != &socket_backend)
        return status;
    faulty_backend = socket_backend;
    faulty_backend.listen = faulty_listen;
    faulty_backend.open = faulty_open;
    faulty_methods = mesh_methods;
    faulty_methods.advance = faulty_advance;
    *backend = &faulty_backend;
    return CONVOY_OK;
}

convoy_status __wrap_http_server_start(struct address *address, const struct identity *identity,
                                       http_handler *handler, void *context, struct http_server **server,
                                       struct error *error) {
    honest_handler = handler;
    static struct identity other;
    char text[ADDRESS_TEXT_SIZE];
    if (is_due("impostor") && !identity_generate(&other, error))
        identity = &other;
    convoy_status status = __real_http_server_start(address, identity, *armed ? faulty_handler : handler,
                                                    context, server, error);
    if (is_due("tell"))
        fprintf(stderr, "tell: snapshots at %s\n", address_format(address, text));
    return status;
}

convoy_status __wrap_snapshot_fetch(const struct fetch *fetch, struct snapshot **snapshot,
                                    struct error *error) {
    struct fetch watched = *fetch;
    honest_watch = fetch->watch;
    watched.watch = *armed ? faulty_watch : fetch->watch;
    return __real_snapshot_fetch(&watched, snapshot, error);
}

void __wrap_snapshot_server_publish(struct snapshot_server *server, struct snapshot *snapshot,
                                    const char *secret) {
    if (snapshot && is_due("flip"))
        snapshot->bytes[(size_t)random() % snapshot->size] ^= 0x10;
    __real_snapshot_server_publish(server, snapshot, secret);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

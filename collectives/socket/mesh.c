/* The socket back end's table, and the lifetime of its endpoints and groups. */
#include "collectives/socket/mesh.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "transport/local.h"
#include "transport/tcp.h"
#include <stdlib.h>
#include <string.h>

/* Over TCP large chunks save system calls. Shared memory has none, and small ones keep all in the cache. */
enum { CHUNK_BYTES = 512 * KIB, SHARED_CHUNK_BYTES = 128 * KIB };

convoy_status mesh_link_failed(struct mesh *mesh, uint32_t peer, int cause, struct error *error) {
    mesh->base.suspects[peer] = true;
    return fail(error, CONVOY_UNREACHABLE, "the link to %s at %s failed: %s", mesh_name(mesh, peer),
                mesh->base.membership.peers[peer].address, cause ? strerror(cause) : "it was closed");
}

bool mesh_poll(struct mesh *mesh, size_t count, int timeout_ms) {
    mesh->polls[count] = (struct pollfd){.fd = mesh->base.membership.alarm->descriptor, .events = POLLIN};
    mesh->polls[count + 1] = (struct pollfd){.fd = mesh->bell, .events = POLLIN};
    return poll(mesh->polls, count + 2, timeout_ms) > (mesh->polls[count].revents != 0);
}

static void socket_unlisten(struct endpoint *base) {
    struct socket_endpoint *endpoint = (struct socket_endpoint *)base;
    for (size_t i = 0; i < endpoint->caller_count; i++)
        caller_drop(&endpoint->callers[i]);
    tcp_close(&endpoint->listeners[0]);
    tcp_close(&endpoint->listeners[1]);
    fork_guard_release(&endpoint->claim);
    pages_free(endpoint->scratch, SCRATCH_BYTES);
    free(endpoint->callers);
    free(endpoint);
}

static convoy_status start_listening(struct socket_endpoint *endpoint, struct address address,
                                     struct error *error) {
    address_set_port(&address, 0);
    endpoint->listeners[0] = tcp_listen(&address, error);
    if (endpoint->listeners[0] < 0)
        return error->status;
    fork_guard_claim(&endpoint->claim, &address);
    address_format(&address, endpoint->base.address);
    if (endpoint->base.backend != &tcp_backend)
        endpoint->listeners[1] = local_listen(endpoint->base.address);
    return CONVOY_OK;
}

static convoy_status socket_listen(const struct backend *backend, const struct address *host,
                                   struct endpoint **created, struct error *error) {
    struct socket_endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return fail_memory(error);
    endpoint->base.backend = backend;
    endpoint->listeners[0] = endpoint->listeners[1] = -1;
    endpoint->scratch = pages_allocate(SCRATCH_BYTES);
    convoy_status status = endpoint->scratch ? CONVOY_OK : fail_memory(error);
    if (!status && host)
        status = start_listening(endpoint, *host, error);
    if (status)
        socket_unlisten(&endpoint->base);
    else
        *created = &endpoint->base;
    return status;
}

static void socket_close(struct group *group) {
    struct mesh *mesh = (struct mesh *)group;
    for (uint32_t i = 0; mesh->links && i < group->membership.size; i++) {
        tcp_close(&mesh->links[i].socket);
        rings_detach(&mesh->links[i].rings);
        fork_guard_release(&mesh->links[i].claim);
    }
    free(mesh->links);
    free(mesh->polls);
    free(mesh->sources);
    free(mesh);
}

static void socket_submit(struct group *group, struct collective *collective) {
    mesh_submit((struct mesh *)group, collective);
}

static convoy_status socket_advance(struct group *group, uint64_t deadline_ms, struct error *error) {
    struct mesh *mesh = (struct mesh *)group;
    return mesh->connected ? mesh_transfer(mesh, deadline_ms, error) : mesh_connect(mesh, deadline_ms, error);
}

convoy_status mesh_find_hangups(struct mesh *mesh, struct error *error) {
    uint32_t size = mesh->base.membership.size;
    for (uint32_t i = 0; i < size; i++)
        mesh->polls[i] = (struct pollfd){mesh->links[i].up ? mesh->links[i].socket : -1, .events = POLLRDHUP};
    convoy_status status = CONVOY_OK;
    if (poll(mesh->polls, size, 0) > 0)
        for (uint32_t i = 0; i < size; i++)
            status = mesh->polls[i].revents ? mesh_link_failed(mesh, i, 0, error) : status;
    return status;
}

/* Buffers are touched only inside `advance`, so there is nothing to stop. But one broken link does not show
 * which of its ends is at fault, and the state of the other links does. */
static convoy_status socket_abort(struct group *group, struct error *error) {
    struct mesh *mesh = (struct mesh *)group;
    (void)error;
    if (!mesh->mismatched)
        mesh_find_hangups(mesh, &(struct error){0});
    return CONVOY_OK;
}

const struct group_methods mesh_methods = {socket_submit, socket_advance, socket_abort, socket_close};

/* All members must cut a collective alike, so this goes by their addresses and not by one member's links. */
static bool shares_memory(const struct endpoint *endpoint, const struct membership *membership) {
    const char *port = strrchr(endpoint->address, ':');
    bool shares = port && endpoint->backend != &tcp_backend;
    for (uint32_t i = 0; shares && i < membership->size; i++)
        shares =
            !strncmp(membership->peers[i].address, endpoint->address, (size_t)(port + 1 - endpoint->address));
    return shares;
}

static convoy_status socket_open(struct endpoint *endpoint, const struct membership *membership,
                                 struct group **group, struct error *error) {
    struct mesh *mesh = calloc(1, sizeof *mesh);
    if (!mesh)
        return fail_memory(error);
    mesh->base = (struct group){&mesh_methods, *membership, mesh->suspects};
    mesh->bell = -1;
    mesh->chunk_bytes = shares_memory(endpoint, membership) ? SHARED_CHUNK_BYTES : CHUNK_BYTES;
    mesh->endpoint = (struct socket_endpoint *)endpoint;
    mesh->links = calloc(membership->size, sizeof *mesh->links);
    for (uint32_t i = 0; mesh->links && i < membership->size; i++)
        mesh->links[i].socket = -1;
    mesh->polls = calloc(membership->size + CALLER_LIMIT + 4, sizeof *mesh->polls);
    mesh->sources = calloc(membership->size, sizeof *mesh->sources);
    if (!mesh->links || !mesh->polls || !mesh->sources) {
        socket_close(&mesh->base);
        return fail_memory(error);
    }
    *group = &mesh->base;
    return CONVOY_OK;
}

const struct backend socket_backend = {"socket", .listen = socket_listen, socket_unlisten, socket_open};
const struct backend tcp_backend = {"tcp", .listen = socket_listen, socket_unlisten, socket_open};

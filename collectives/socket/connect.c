/* Builds a mesh. Each member calls those before it, and both ends prove that they know the group's secret. */
#include "collectives/socket/mesh.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "transport/local.h"
#include "transport/tcp.h"
#include <errno.h>
#include <string.h>

enum { POLL_MS = 50 };

static struct greeting make_greeting(const struct membership *membership, uint32_t from, uint32_t to) {
    struct greeting greeting = {"convoy1", membership->id, from, to, ""};
    char proof[SECRET_SIZE];
    secret_derive(membership->secret, &greeting, offsetof(struct greeting, proof), proof);
    memcpy(greeting.proof, proof, sizeof greeting.proof);
    return greeting;
}

static bool is_genuine(const struct membership *membership, const struct greeting *offered, uint32_t from) {
    struct greeting expected = make_greeting(membership, from, membership->self);
    char proof[SECRET_SIZE] = "";
    memcpy(proof, expected.proof, sizeof expected.proof);
    return !memcmp(&expected, offered, offsetof(struct greeting, proof)) &&
           secret_matches(proof, offered->proof, sizeof offered->proof);
}

/* The buffer of a new socket takes a greeting whole. */
static bool greet(const struct membership *membership, int socket, uint32_t to, int memory) {
    struct greeting greeting = make_greeting(membership, membership->self, to);
    return send_with_descriptor(socket, &greeting, sizeof greeting, memory) == sizeof greeting;
}

/* Returns false, with errno 0 if it was closed, once the connection is of no more use. */
static bool hear(int socket, struct greeting *greeting, size_t *received, int *memory) {
    errno = 0;
    ssize_t count =
        receive_with_descriptor(socket, (char *)greeting + *received, sizeof *greeting - *received, memory);
    if (count > 0)
        *received += (size_t)count;
    return count > 0 || errno == EAGAIN;
}

/* Leaves the link as it was if the peer is not on this host. */
static void call_locally(struct mesh *mesh, uint32_t peer) {
    const struct membership *membership = &mesh->base.membership;
    struct link *link = &mesh->links[peer];
    link->socket = local_dial(membership->peers[peer].address);
    int memory = link->socket < 0 ? -1 : rings_create(&link->rings, membership->size);
    link->greeted = memory >= 0 && greet(membership, link->socket, peer, memory);
    tcp_close(&memory);
    if (link->greeted)
        return;
    tcp_close(&link->socket);
    rings_detach(&link->rings);
}

static convoy_status call(struct mesh *mesh, uint32_t peer, struct error *error) {
    const struct membership *membership = &mesh->base.membership;
    struct link *link = &mesh->links[peer];
    if (link->socket < 0 && mesh->endpoint->listeners[1] >= 0)
        call_locally(mesh, peer);
    if (link->socket < 0) {
        struct address address;
        if (address_parse(membership->peers[peer].address, &address, error))
            return mesh_link_failed(mesh, peer, EADDRNOTAVAIL, error);
        fork_guard_claim(&link->claim, &address);
        link->socket = tcp_dial(&address);
        if (link->socket < 0)
            return mesh_link_failed(mesh, peer, errno, error);
    }
    if (!link->greeted) {
        link->greeted = greet(membership, link->socket, peer, -1);
        return link->greeted || errno == EAGAIN ? CONVOY_OK : mesh_link_failed(mesh, peer, errno, error);
    }
    if (!hear(link->socket, &link->reply, &link->reply_received, NULL))
        return mesh_link_failed(mesh, peer, errno, error);
    if (link->reply_received < sizeof link->reply)
        return CONVOY_OK;
    link->up = is_genuine(membership, &link->reply, peer);
    return link->up ? CONVOY_OK : mesh_link_failed(mesh, peer, EPROTO, error);
}

/* Returns whether to keep the caller waiting. Strangers are dropped without harm to the group. */
static bool serve_caller(struct mesh *mesh, struct caller *caller, uint64_t now) {
    const struct membership *membership = &mesh->base.membership;
    const struct greeting *greeting = &caller->greeting;
    if (caller->received < sizeof *greeting &&
        !hear(caller->socket, &caller->greeting, &caller->received, &caller->memory))
        return false;
    if (caller->received < sizeof *greeting || greeting->group != membership->id)
        return now < caller->since_ms + membership->link_timeout_ms;
    uint32_t from = greeting->from;
    if (from <= membership->self || from >= membership->size || mesh->links[from].up ||
        !is_genuine(membership, greeting, from))
        return false;
    struct link *link = &mesh->links[from];
    link->up = (!local_is(caller->socket) || rings_attach(&link->rings, membership->size, caller->memory)) &&
               greet(membership, caller->socket, from, -1);
    if (link->up) {
        link->socket = caller->socket;
        caller->socket = -1;
    } else {
        rings_detach(&link->rings);
    }
    return false;
}

void caller_drop(struct caller *caller) {
    tcp_close(&caller->socket);
    tcp_close(&caller->memory);
}

static convoy_status accept_callers(struct socket_endpoint *endpoint, int listener, uint64_t now,
                                    struct error *error) {
    while (listener >= 0 && endpoint->caller_count < CALLER_LIMIT) {
        if (!array_reserve(&endpoint->callers, &endpoint->caller_capacity, endpoint->caller_count + 1,
                           sizeof *endpoint->callers))
            return fail_memory(error);
        int socket = tcp_accept(listener);
        if (socket < 0 && (errno == EMFILE || errno == ENFILE))
            return fail(error, CONVOY_SYSTEM, "cannot accept a link: %s", strerror(errno));
        if (socket < 0)
            break;
        endpoint->callers[endpoint->caller_count++] = (struct caller){socket, -1, now};
    }
    return CONVOY_OK;
}

static convoy_status serve_callers(struct mesh *mesh, uint64_t now, struct error *error) {
    struct socket_endpoint *endpoint = mesh->endpoint;
    for (size_t i = 0; i < LENGTH(endpoint->listeners); i++)
        if (accept_callers(endpoint, endpoint->listeners[i], now, error))
            return error->status;
    size_t kept = 0;
    for (size_t i = 0; i < endpoint->caller_count; i++)
        if (serve_caller(mesh, &endpoint->callers[i], now))
            endpoint->callers[kept++] = endpoint->callers[i];
        else
            caller_drop(&endpoint->callers[i]);
    endpoint->caller_count = kept;
    return CONVOY_OK;
}

static void wait_for_news(struct mesh *mesh, int timeout_ms) {
    const struct socket_endpoint *endpoint = mesh->endpoint;
    size_t count = 0;
    for (uint32_t peer = 0; peer < mesh->base.membership.self; peer++) {
        const struct link *link = &mesh->links[peer];
        if (!link->up)
            mesh->polls[count++] = (struct pollfd){link->socket, .events = link->greeted ? POLLIN : POLLOUT};
    }
    for (size_t i = 0; i < endpoint->caller_count; i++)
        if (endpoint->callers[i].received < sizeof(struct greeting))
            mesh->polls[count++] = (struct pollfd){endpoint->callers[i].socket, .events = POLLIN};
    for (size_t i = 0; i < LENGTH(endpoint->listeners) && endpoint->caller_count < CALLER_LIMIT; i++)
        mesh->polls[count++] = (struct pollfd){endpoint->listeners[i], .events = POLLIN};
    mesh_poll(mesh, count, timeout_ms);
}

convoy_status mesh_connect(struct mesh *mesh, uint64_t deadline_ms, struct error *error) {
    const struct membership *membership = &mesh->base.membership;
    if (!mesh->opened_ms)
        mesh->opened_ms = clock_ms();
    for (;;) {
        uint64_t now = clock_ms();
        for (uint32_t peer = 0; peer < membership->self; peer++)
            if (!mesh->links[peer].up && call(mesh, peer, error))
                return error->status;
        if (serve_callers(mesh, now, error))
            return error->status;
        uint32_t missing = membership->size;
        FOR_EACH_PEER(mesh, peer) {
            bool up = mesh->links[peer].up;
            mesh->base.suspects[peer] = !up && now > mesh->opened_ms + membership->link_timeout_ms / 2;
            missing = up ? missing : peer;
        }
        mesh->connected = missing == membership->size;
        if (mesh->connected)
            return CONVOY_OK;
        if (now > mesh->opened_ms + membership->link_timeout_ms)
            return mesh_link_failed(mesh, missing, ETIMEDOUT, error);
        if (now >= deadline_ms || atomic_load(&membership->alarm->raised))
            return CONVOY_PENDING;
        wait_for_news(mesh, MIN(POLL_MS, clock_ms_until(deadline_ms)));
    }
}

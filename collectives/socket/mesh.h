/* The socket back end's own structures: a full mesh of links, over TCP or shared memory, driven by one thread
 * at a time. */
#ifndef COLLECTIVES_SOCKET_MESH_H
#define COLLECTIVES_SOCKET_MESH_H

#include "base/secret.h"
#include "collectives/backend.h"
#include "collectives/socket/ring.h"
#include "transport/fork_guard.h"
#include <poll.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "headers and tensors cross the wire as they are");

/* Each side of a new link sends one, the caller first. */
struct greeting {
    char protocol[8];
    uint64_t group;
    uint32_t from, to;
    char proof[SECRET_SIZE - 1]; /* Of the fields above, under the group's secret. */
};

/* An accepted connection that is not a link yet. Its group may be one that we have not heard of so far. */
struct caller {
    int socket, memory;
    uint64_t since_ms;
    struct greeting greeting;
    size_t received;
};

enum { CALLER_LIMIT = 2 * MAX_REPLICAS };

struct socket_endpoint {
    struct endpoint base;
    int listeners[2]; /* For TCP, and for this host. Either may be -1. */
    struct claim claim;
    struct caller *callers;
    size_t caller_count, caller_capacity;
    uint8_t *scratch; /* Pages, shared by its groups. */
};

/* Opens every message. */
struct header {
    struct signature signature;
    double weight;
};

/* One direction of a link, within one operation: a header, then numbered pieces. */
struct flow {
    struct collective *operation;
    struct header header;
    size_t header_done;
    size_t piece, piece_done;
    bool blocked; /* The socket said to try again. */
};

struct link {
    int socket;
    struct rings rings;
    bool up;
    struct claim claim;
    bool greeted; /* We called, and have sent our greeting. */
    struct greeting reply;
    size_t reply_received;
    uint64_t trouble_since_ms;
    bool suspected;
    struct flow out, in;
    struct collective *sends, *receives; /* Waiting their turn. */
};

/* How the collective in progress is cut up. */
struct schedule {
    bool chunked;   /* Otherwise each flow is one piece. */
    size_t element; /* Bytes. */
    size_t total;   /* Elements in all members' blocks together. */
    size_t slot;    /* Bytes of scratch for one peer's piece. */
    size_t rounds;
    size_t reduced; /* Rounds done. */
    bool agreed;    /* All headers are in, and match. */
};

struct mesh {
    struct group base;
    struct socket_endpoint *endpoint;
    struct link *links; /* By member. Our own is unused. */
    struct pollfd *polls;
    const void **sources;
    size_t chunk_bytes;
    uint64_t opened_ms, checked_ms;
    /* While the links' data goes by another way: a descriptor that ends a wait, as a hangup then does; or -1.
     */
    int bell;
    bool connected;
    bool suspects[MAX_REPLICAS];
    bool mismatched; /* The suspects are then exactly those who issued something else. */
    struct collective *collective;
    struct schedule schedule;
};

#define FOR_EACH_PEER(mesh, peer)                                                                            \
    for (uint32_t peer = 0; (peer) < (mesh)->base.membership.size; (peer)++)                                 \
        if ((peer) != (mesh)->base.membership.self)

static inline const char *mesh_name(const struct mesh *mesh, uint32_t member) {
    return mesh->base.membership.peers[member].name;
}

/* mesh.c */

extern const struct group_methods mesh_methods;

/* Blames `peer`. `cause` is an errno, or 0 for a link that the peer closed. */
convoy_status mesh_link_failed(struct mesh *mesh, uint32_t peer, int cause, struct error *error);
convoy_status mesh_find_hangups(struct mesh *mesh, struct error *error);
/* Polls the first `count` of mesh->polls, the bell and the alarm. Returns whether any but the last is ready.
 */
bool mesh_poll(struct mesh *mesh, size_t count, int timeout_ms);

/* connect.c */

void caller_drop(struct caller *caller);
convoy_status mesh_connect(struct mesh *mesh, uint64_t deadline_ms, struct error *error);

/* transfer.c */

void mesh_submit(struct mesh *mesh, struct collective *collective);
convoy_status mesh_transfer(struct mesh *mesh, uint64_t deadline_ms, struct error *error);
/* Looks for links that have failed, without using them. */
convoy_status mesh_watch(struct mesh *mesh, struct error *error);

/* schedule.c: which bytes go where, and when. It does no I/O. */

enum { SCRATCH_BYTES = 16 << 20 };

struct piece {
    enum { PIECE_READY, PIECE_LATER, PIECE_NO_MORE } state;
    uint8_t *data;
    size_t size;
};

void schedule_begin(struct mesh *mesh);
struct piece schedule_outgoing(const struct mesh *mesh, uint32_t peer);
struct piece schedule_incoming(const struct mesh *mesh, uint32_t peer);
/* Once headers agree: does the next local work whose inputs have arrived. Returns whether there was any. */
bool schedule_work(struct mesh *mesh);

#endif

/* Moves the pieces that the schedule names over the links, and watches those meanwhile. */
#include "collectives/socket/mesh.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "transport/tcp.h"
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <utlist.h>

enum {
    CHECK_MS = 50,
    /* Waking from a sleep costs more than a small message does, so a wait first yields for this long. */
    SPIN_US = 100,
    CALL_BYTES = 1 * MIB, /* Per system call, so that links take turns and an abort is prompt. */
};

/* What one pass over the links achieved. */
struct pass {
    bool moved, finished;
};

static void flow_begin(struct flow *flow, struct collective *operation) {
    *flow = (struct flow){.operation = operation};
    if (operation)
        flow->header = (struct header){operation->signature, operation->weight};
}

void mesh_submit(struct mesh *mesh, struct collective *collective) {
    if (collective_is_pairwise(collective)) {
        struct link *link = &mesh->links[collective->peer];
        bool sends = collective->kind == CONVOY_SEND;
        struct collective **queue = sends ? &link->sends : &link->receives;
        struct flow *flow = sends ? &link->out : &link->in;
        if (flow->operation)
            LL_APPEND(*queue, collective);
        else
            flow_begin(flow, collective);
        return;
    }
    mesh->collective = collective;
    schedule_begin(mesh);
    FOR_EACH_PEER(mesh, peer) {
        flow_begin(&mesh->links[peer].out, collective);
        flow_begin(&mesh->links[peer].in, collective);
    }
}

static bool has_header(const struct flow *flow) {
    return flow->header_done == sizeof flow->header;
}

static bool header_differs(const struct flow *flow) {
    return has_header(flow) &&
           memcmp(&flow->header.signature, &flow->operation->signature, sizeof(struct signature)) != 0;
}

/* Skips empty pieces. */
static struct piece current_piece(struct mesh *mesh, uint32_t peer, struct flow *flow) {
    for (;; flow->piece++, flow->piece_done = 0) {
        struct piece piece =
            flow == &mesh->links[peer].out ? schedule_outgoing(mesh, peer) : schedule_incoming(mesh, peer);
        if (piece.state != PIECE_READY || flow->piece_done < piece.size)
            return piece;
    }
}

static bool flow_is_over(struct mesh *mesh, uint32_t peer, struct flow *flow) {
    return current_piece(mesh, peer, flow).state == PIECE_NO_MORE && has_header(flow);
}

/* One system call, which takes what is left of the header and of the current piece together. */
static convoy_status flow_move(struct mesh *mesh, uint32_t peer, struct flow *flow, struct pass *pass,
                               struct error *error) {
    struct link *link = &mesh->links[peer];
    if (!flow->operation || flow->blocked || header_differs(flow))
        return CONVOY_OK;
    struct piece piece = current_piece(mesh, peer, flow);
    struct iovec parts[2];
    struct msghdr message = {.msg_iov = parts};
    size_t header_left = sizeof flow->header - flow->header_done;
    size_t piece_left = piece.state == PIECE_READY ? MIN(piece.size - flow->piece_done, CALL_BYTES) : 0;
    if (header_left)
        parts[message.msg_iovlen++] = (struct iovec){(char *)&flow->header + flow->header_done, header_left};
    if (piece_left)
        parts[message.msg_iovlen++] = (struct iovec){piece.data + flow->piece_done, piece_left};
    if (!message.msg_iovlen)
        return CONVOY_OK;
    bool sending = flow == &link->out;
    ssize_t count = link->rings.shared
                        ? rings_move(&link->rings, link->socket, sending, parts, message.msg_iovlen)
                    : sending ? sendmsg(link->socket, &message, MSG_NOSIGNAL)
                              : recvmsg(link->socket, &message, 0);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        return mesh_link_failed(mesh, peer, count ? errno : 0, error);
    flow->blocked = count < 0;
    if (flow->blocked)
        return CONVOY_OK;
    flow->header_done += MIN((size_t)count, header_left);
    flow->piece_done += (size_t)count - MIN((size_t)count, header_left);
    if (!sending && flow->operation->kind != CONVOY_ALLREDUCE)
        flow->operation->touched = true;
    current_piece(mesh, peer, flow);
    pass->moved = true;
    return CONVOY_OK;
}

static convoy_status mismatch(struct mesh *mesh, uint32_t peer, struct error *error) {
    const struct flow *flow = &mesh->links[peer].in;
    char ours[SIGNATURE_TEXT_SIZE], theirs[SIGNATURE_TEXT_SIZE];
    if (!mesh->mismatched)
        memset(mesh->base.suspects, 0, sizeof mesh->suspects);
    mesh->mismatched = mesh->base.suspects[peer] = true;
    return fail(error, CONVOY_MISMATCH, "%s issued %s, but %s %s %s", mesh_name(mesh, peer),
                signature_describe(&flow->header.signature, theirs),
                mesh_name(mesh, mesh->base.membership.self),
                collective_is_pairwise(flow->operation) ? "expected" : "issued",
                signature_describe(&flow->operation->signature, ours));
}

/* Judges only once all headers are in: who else differs tells which side is the odd one. */
static convoy_status compare_headers(struct mesh *mesh, struct pass *pass, struct error *error) {
    FOR_EACH_PEER(mesh, peer) {
        if (!has_header(&mesh->links[peer].in))
            return CONVOY_OK;
    }
    convoy_status status = CONVOY_OK;
    FOR_EACH_PEER(mesh, peer) {
        if (header_differs(&mesh->links[peer].in))
            status = mismatch(mesh, peer, error);
    }
    if (!status)
        mesh->schedule.agreed = mesh->collective->touched = pass->moved = true;
    return status;
}

static convoy_status settle_collective(struct mesh *mesh, struct pass *pass, struct error *error) {
    if (!mesh->schedule.agreed && compare_headers(mesh, pass, error))
        return error->status;
    if (!mesh->schedule.agreed)
        return CONVOY_OK;
    bool over = true;
    FOR_EACH_PEER(mesh, peer) {
        over &= flow_is_over(mesh, peer, &mesh->links[peer].in);
        over &= flow_is_over(mesh, peer, &mesh->links[peer].out);
    }
    pass->moved |= schedule_work(mesh);
    if (!over || mesh->schedule.reduced < mesh->schedule.rounds)
        return CONVOY_OK;
    FOR_EACH_PEER(mesh, peer) {
        mesh->links[peer].out.operation = mesh->links[peer].in.operation = NULL;
    }
    mesh->collective->done = pass->finished = true;
    mesh->collective = NULL;
    return CONVOY_OK;
}

static void settle_flow(struct mesh *mesh, uint32_t peer, struct flow *flow, struct collective **queue,
                        struct pass *pass) {
    if (!flow->operation || !flow_is_over(mesh, peer, flow))
        return;
    flow->operation->done = pass->finished = true;
    flow_begin(flow, *queue);
    if (*queue)
        *queue = (*queue)->next;
}

static convoy_status settle_pairs(struct mesh *mesh, struct pass *pass, struct error *error) {
    FOR_EACH_PEER(mesh, peer) {
        struct link *link = &mesh->links[peer];
        if (link->in.operation && header_differs(&link->in))
            return mismatch(mesh, peer, error);
        settle_flow(mesh, peer, &link->out, &link->sends, pass);
        settle_flow(mesh, peer, &link->in, &link->receives, pass);
    }
    return CONVOY_OK;
}

static convoy_status run_pass(struct mesh *mesh, struct pass *pass, struct error *error) {
    uint32_t self = mesh->base.membership.self, size = mesh->base.membership.size;
    /* Each member starts with a different peer, so that they do not all crowd the first. */
    for (uint32_t i = 1; i < size; i++)
        if (flow_move(mesh, (self + i) % size, &mesh->links[(self + i) % size].out, pass, error))
            return error->status;
    FOR_EACH_PEER(mesh, peer) {
        if (flow_move(mesh, peer, &mesh->links[peer].in, pass, error))
            return error->status;
    }
    return mesh->collective ? settle_collective(mesh, pass, error) : settle_pairs(mesh, pass, error);
}

/* A cut network raises no error for many minutes, but it shows in what goes unacknowledged. */
static convoy_status check_links(struct mesh *mesh, uint64_t now, struct error *error) {
    if (now < mesh->checked_ms + CHECK_MS)
        return CONVOY_OK;
    uint64_t timeout = mesh->base.membership.link_timeout_ms;
    bool continuous = now < mesh->checked_ms + timeout / 2;
    mesh->checked_ms = now;
    convoy_status status = CONVOY_OK;
    FOR_EACH_PEER(mesh, peer) {
        struct link *link = &mesh->links[peer];
        if (!tcp_unacknowledged(link->socket))
            link->trouble_since_ms = 0;
        else if (!link->trouble_since_ms || !continuous)
            link->trouble_since_ms = now;
        uint64_t trouble = link->trouble_since_ms ? now - link->trouble_since_ms : 0;
        bool suspect = trouble > timeout / 2;
        if (suspect != link->suspected) /* Another mesh may share the list. */
            mesh->base.suspects[peer] = link->suspected = suspect;
        if (trouble > timeout)
            status = mesh_link_failed(mesh, peer, ETIMEDOUT, error);
    }
    return status;
}

convoy_status mesh_watch(struct mesh *mesh, struct error *error) {
    return mesh_find_hangups(mesh, error) ? error->status : check_links(mesh, clock_ms(), error);
}

static bool unblock(struct link *link, struct flow *flow) {
    if (!link->rings.shared || !flow->blocked || !rings_can_move(&link->rings, flow == &link->out))
        return false;
    flow->blocked = false;
    return true;
}

/* Returns whether any flow over shared memory can go on. */
static bool look_at_rings(struct mesh *mesh) {
    bool any = false;
    FOR_EACH_PEER(mesh, peer) {
        struct link *link = &mesh->links[peer];
        any |= unblock(link, &link->out);
        any |= unblock(link, &link->in);
    }
    return any;
}

static void set_asleep(struct mesh *mesh, bool asleep) {
    FOR_EACH_PEER(mesh, peer) {
        if (mesh->links[peer].rings.shared && mesh->polls[peer].fd >= 0)
            rings_set_asleep(&mesh->links[peer].rings, asleep);
    }
}

static void take_events(struct mesh *mesh) {
    FOR_EACH_PEER(mesh, peer) {
        struct link *link = &mesh->links[peer];
        short events = mesh->polls[peer].revents;
        if (link->rings.shared && events)
            rings_hear(&link->rings, link->socket);
        link->in.blocked &= link->rings.shared || !(events & ~POLLOUT);
        link->out.blocked &= link->rings.shared || !(events & ~POLLIN);
    }
    look_at_rings(mesh);
}

static void wait_for_links(struct mesh *mesh, uint64_t deadline_ms) {
    uint32_t size = mesh->base.membership.size;
    bool ready = false, over_tcp = false;
    for (uint32_t i = 0; i < size; i++) {
        const struct link *link = &mesh->links[i];
        short events = (short)((link->in.blocked ? POLLIN : 0) | (link->out.blocked ? POLLOUT : 0) |
                               (mesh->bell >= 0 ? POLLRDHUP : 0));
        mesh->polls[i] = (struct pollfd){events ? link->socket : -1,
                                         .events = (short)(link->rings.shared ? POLLIN : events)};
        over_tcp |= events && !link->rings.shared;
    }
    for (uint64_t end = deadline_ms ? clock_us() + SPIN_US : 0; !ready && clock_us() < end;) {
        sched_yield();
        ready = (over_tcp && mesh_poll(mesh, size, 0)) || look_at_rings(mesh);
    }
    if (!ready) {
        set_asleep(mesh, true);
        mesh_poll(mesh, size, look_at_rings(mesh) ? 0 : MIN(CHECK_MS, clock_ms_until(deadline_ms)));
        set_asleep(mesh, false);
    }
    take_events(mesh);
}

convoy_status mesh_transfer(struct mesh *mesh, uint64_t deadline_ms, struct error *error) {
    for (;;) {
        struct pass pass = {0};
        if (run_pass(mesh, &pass, error))
            return error->status;
        if (pass.finished)
            return CONVOY_OK;
        if (!pass.moved)
            wait_for_links(mesh, deadline_ms);
        uint64_t now = clock_ms();
        if (check_links(mesh, now, error))
            return error->status;
        if (now >= deadline_ms || (!pass.moved && mesh->bell >= 0) ||
            atomic_load(&mesh->base.membership.alarm->raised))
            return CONVOY_PENDING;
    }
}

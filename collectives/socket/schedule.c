/* The algorithms. All are direct: data crosses one link on its way, which beats a ring at these sizes.
 *
 * A small all-reduce sends everything to everyone, and each member reduces it all in member order.
 *
 * A large one gives each member a block to own, and works through the blocks in rounds. In a round a member
 * gets a chunk of its block from every peer, reduces the chunks while they are in the cache, and sends the
 * result back. Raw chunks run WINDOW rounds ahead of results, so a flow carries, for a window of 2:
 *
 *     raw 0, raw 1, result 0, raw 2, result 1, ...
 *
 * A reduce-scatter is the same without the results. */
#include "collectives/socket/mesh.h"

#include "base/alloc.h"
#include "collectives/reduce.h"
#include <string.h>

enum { WINDOW = 2, SMALL_BYTES = 96 * KIB, CACHE_LINE = 64 };

/* Pieces alternate between raw chunks and results. Those that fall outside the rounds are empty. */
static bool is_raw(size_t piece) {
    return piece % 2 == 0;
}

static size_t round_of(size_t piece) {
    return is_raw(piece) ? piece / 2 : piece / 2 - (WINDOW - 1); /* Wraps around before the first result. */
}

struct span {
    size_t offset, size;
};

static size_t block_start(const struct mesh *mesh, uint32_t member) {
    return mesh->schedule.total * member / mesh->base.membership.size * mesh->schedule.element;
}

static struct span chunk_of(const struct mesh *mesh, uint32_t owner, size_t round) {
    size_t end = block_start(mesh, owner + 1);
    size_t start = MIN(end, block_start(mesh, owner) + round * mesh->schedule.slot);
    return (struct span){start, MIN(mesh->schedule.slot, end - start)};
}

static uint8_t *slot_of(const struct mesh *mesh, uint32_t peer, size_t round) {
    const struct membership *membership = &mesh->base.membership;
    size_t index = round % WINDOW * (membership->size - 1) + peer - (peer > membership->self);
    return mesh->endpoint->scratch + index * mesh->schedule.slot;
}

static struct piece ready(const uint8_t *buffer, size_t offset, size_t size) {
    return (struct piece){PIECE_READY, size ? (uint8_t *)buffer + offset : NULL, size};
}

static const struct piece empty = {.state = PIECE_READY}, later = {.state = PIECE_LATER},
                          no_more = {.state = PIECE_NO_MORE};

void schedule_begin(struct mesh *mesh) {
    const struct collective *collective = mesh->collective;
    size_t size = mesh->base.membership.size, peers = MAX(size - 1, 1);
    struct schedule *schedule = &mesh->schedule;
    *schedule = (struct schedule){.element = dtype_size(collective->signature.dtype), .rounds = 1};
    schedule->total = collective->input_bytes / schedule->element;
    schedule->chunked =
        collective->kind == CONVOY_REDUCE_SCATTER ||
        (collective->kind == CONVOY_ALLREDUCE && collective->input_bytes * peers > SMALL_BYTES);
    if (!schedule->chunked) {
        schedule->slot = roundup(collective->input_bytes, CACHE_LINE);
        return;
    }
    schedule->slot = MIN(mesh->chunk_bytes, SCRATCH_BYTES / (WINDOW * peers) / CACHE_LINE * CACHE_LINE);
    schedule->rounds = howmany(howmany(schedule->total, size) * schedule->element, schedule->slot);
}

/* Returns false, and the piece in `*instead`, if the flow is at one that carries nothing. */
static bool carries_chunk(const struct mesh *mesh, const struct flow *flow, struct piece *instead) {
    *instead = flow->piece / 2 >= mesh->schedule.rounds + WINDOW - 1 ? no_more : empty;
    if (round_of(flow->piece) >= mesh->schedule.rounds)
        return false;
    return is_raw(flow->piece) ? flow->header.weight > 0 : flow->operation->kind == CONVOY_ALLREDUCE;
}

struct piece schedule_outgoing(const struct mesh *mesh, uint32_t peer) {
    const struct flow *flow = &mesh->links[peer].out;
    const struct collective *collective = flow->operation;
    uint32_t self = mesh->base.membership.self;
    if (!collective_is_pairwise(collective) && mesh->schedule.chunked) {
        struct piece instead;
        if (!carries_chunk(mesh, flow, &instead))
            return instead;
        size_t round = round_of(flow->piece);
        bool raw = is_raw(flow->piece);
        if (!raw && round >= mesh->schedule.reduced)
            return later;
        struct span chunk = chunk_of(mesh, raw ? peer : self, round);
        return ready(raw ? collective->input : collective->output, chunk.offset, chunk.size);
    }
    if (flow->piece > 0)
        return no_more;
    if (collective->kind != CONVOY_ALLTOALL)
        return ready(collective->input, 0, collective->input_bytes);
    size_t block = collective->input_bytes / mesh->base.membership.size;
    return ready(collective->input, peer * block, block);
}

static struct piece incoming_chunk(const struct mesh *mesh, uint32_t peer) {
    const struct flow *flow = &mesh->links[peer].in;
    struct piece instead;
    if (!mesh->schedule.agreed)
        return later;
    if (!carries_chunk(mesh, flow, &instead))
        return instead;
    size_t round = round_of(flow->piece);
    if (!is_raw(flow->piece)) {
        /* Safe in place: the peer could reduce this chunk only after we had sent it. */
        struct span chunk = chunk_of(mesh, peer, round);
        return ready(flow->operation->output, chunk.offset, chunk.size);
    }
    if (round >= mesh->schedule.reduced + WINDOW)
        return later;
    return ready(slot_of(mesh, peer, round), 0, chunk_of(mesh, mesh->base.membership.self, round).size);
}

struct piece schedule_incoming(const struct mesh *mesh, uint32_t peer) {
    const struct flow *flow = &mesh->links[peer].in;
    const struct collective *collective = flow->operation;
    if (!collective_is_pairwise(collective) && mesh->schedule.chunked)
        return incoming_chunk(mesh, peer);
    if (flow->piece > 0)
        return no_more;
    size_t block = collective->output_bytes / mesh->base.membership.size;
    switch (collective->kind) {
    case CONVOY_ALLREDUCE:
        return ready(slot_of(mesh, peer, 0), 0, collective->output_bytes);
    case CONVOY_ALLGATHER:
    case CONVOY_ALLTOALL:
        return ready(collective->output, peer * block, block);
    default:
        return ready(collective->output, 0, peer == collective->peer ? collective->output_bytes : 0);
    }
}

static void reduce_round(struct mesh *mesh, size_t round) {
    const struct membership *membership = &mesh->base.membership;
    const struct collective *collective = mesh->collective;
    struct span chunk = mesh->schedule.chunked ? chunk_of(mesh, membership->self, round)
                                               : (struct span){0, collective->input_bytes};
    if (!chunk.size)
        return;
    size_t skipped = collective->kind == CONVOY_REDUCE_SCATTER ? block_start(mesh, membership->self) : 0;
    struct reduction reduction = {.dtype = collective->signature.dtype,
                                  .operation = collective->signature.reduction,
                                  .sources = mesh->sources,
                                  .output = collective->output + (chunk.offset - skipped),
                                  .count = chunk.size / mesh->schedule.element};
    for (uint32_t member = 0; member < membership->size; member++) {
        bool own = member == membership->self;
        double weight = own ? collective->weight : mesh->links[member].in.header.weight;
        if (weight > 0) {
            reduction.divisor += weight;
            mesh->sources[reduction.source_count++] =
                own ? collective->input + chunk.offset : slot_of(mesh, member, round);
        }
    }
    reduce(&reduction);
}

static void copy_own_part(const struct mesh *mesh) {
    const struct collective *collective = mesh->collective;
    bool whole = collective->kind == CONVOY_BROADCAST;
    size_t size = whole ? collective->input_bytes : collective->output_bytes / mesh->base.membership.size;
    size_t offset = whole ? 0 : mesh->base.membership.self * size;
    if (!size)
        return;
    const uint8_t *from = collective->input + (collective->kind == CONVOY_ALLTOALL ? offset : 0);
    if (from != collective->output + offset)
        memcpy(collective->output + offset, from, size);
}

bool schedule_work(struct mesh *mesh) {
    struct schedule *schedule = &mesh->schedule;
    convoy_collective_kind kind = mesh->collective->kind;
    if (schedule->reduced == schedule->rounds)
        return false;
    if (kind == CONVOY_ALLREDUCE || kind == CONVOY_REDUCE_SCATTER) {
        FOR_EACH_PEER(mesh, peer) {
            const struct link *link = &mesh->links[peer];
            /* A small all-reduce in place overwrites what it sends. */
            if (link->in.piece <= 2 * schedule->reduced || (!schedule->chunked && !link->out.piece))
                return false;
        }
        reduce_round(mesh, schedule->reduced);
    } else {
        copy_own_part(mesh);
    }
    schedule->reduced++;
    return true;
}

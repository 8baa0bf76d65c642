#include "collectives/carried/direct.h"

enum { ALIGNMENT = 64 };

struct reducer {
    struct mover *mover;
    const struct collective *collective;
    const double *weights;
    size_t element, total, slot;
};

struct chunk {
    size_t offset, size;
};

static void post(struct mover *mover, bool sends, uint32_t peer, const uint8_t *buffer, struct chunk chunk) {
    if (chunk.size)
        mover->post(mover, sends, peer, (uint8_t *)buffer + chunk.offset, chunk.size);
}

/* Each member reduces one block, a chunk in each round. */
static struct chunk chunk_of(const struct reducer *reducer, uint32_t owner, size_t round) {
    size_t first = reducer->total * owner / reducer->mover->size * reducer->element;
    size_t end = reducer->total * (owner + 1) / reducer->mover->size * reducer->element;
    size_t start = MIN(end, first + round * reducer->slot);
    return (struct chunk){start, MIN(reducer->slot, end - start)};
}

/* A round carries its own raw chunks, and the results of the round before. */
static convoy_status run_round(const struct reducer *reducer, size_t round, struct error *error) {
    struct mover *mover = reducer->mover;
    const struct collective *collective = reducer->collective;
    struct chunk own = chunk_of(reducer, mover->self, round);
    struct combine work = {collective->signature.dtype, collective->signature.reduction,
                           .others = mover->scratch,    .stride = reducer->slot,
                           .own_place = UINT32_MAX,     .count = own.size / reducer->element};
    for (uint32_t member = 0, received = 0; member < mover->size; member++) {
        bool counts = reducer->weights[member] > 0;
        work.divisor += reducer->weights[member];
        work.sources += counts;
        if (member == mover->self) {
            work.own_place = counts ? received : UINT32_MAX;
            continue;
        }
        if (counts)
            post(mover, false, member, mover->scratch, (struct chunk){received++ * reducer->slot, own.size});
        if (collective->weight > 0)
            post(mover, true, member, collective->input, chunk_of(reducer, member, round));
        if (round > 0 && collective->kind == CONVOY_ALLREDUCE) {
            post(mover, false, member, collective->output, chunk_of(reducer, member, round - 1));
            post(mover, true, member, collective->output, chunk_of(reducer, mover->self, round - 1));
        }
    }
    if (mover->flush(mover, error))
        return error->status;
    if (own.size) {
        work.own = collective->input + own.offset;
        work.output =
            collective->output + (collective->kind == CONVOY_ALLREDUCE ? own.offset : round * reducer->slot);
        mover->combine(mover, &work);
    }
    return CONVOY_OK;
}

static convoy_status run_reduction(struct mover *mover, const struct collective *collective,
                                   const double *weights, struct error *error) {
    size_t element = dtype_size(collective->signature.dtype), peers = MAX(mover->size - 1, 1);
    struct reducer reducer = {mover,
                              collective,
                              weights,
                              element,
                              collective->input_bytes / element,
                              MIN(mover->chunk_bytes, MOVER_SCRATCH_BYTES / peers / ALIGNMENT * ALIGNMENT)};
    size_t rounds = howmany(howmany(reducer.total, mover->size) * element, reducer.slot);
    for (size_t round = 0; round < rounds + (collective->kind == CONVOY_ALLREDUCE); round++)
        if (run_round(&reducer, round, error))
            return error->status;
    return CONVOY_OK;
}

convoy_status direct_run(struct mover *mover, const struct collective *collective, const double *weights,
                         struct error *error) {
    convoy_collective_kind kind = collective->kind;
    if (kind == CONVOY_ALLREDUCE || kind == CONVOY_REDUCE_SCATTER)
        return run_reduction(mover, collective, weights, error);
    size_t block = collective->output_bytes / collective_output_blocks(kind, mover->size);
    for (uint32_t member = 0; block && member < mover->size; member++) {
        struct chunk from = {kind == CONVOY_ALLTOALL ? member * block : 0,
                             collective->input_bytes ? block : 0};
        struct chunk to = {kind == CONVOY_BROADCAST ? 0 : member * block,
                           kind != CONVOY_BROADCAST || member == collective->peer ? block : 0};
        if (member != mover->self) {
            post(mover, false, member, collective->output, to);
            post(mover, true, member, collective->input, from);
        } else if (to.size && collective->output + to.offset != collective->input + from.offset) {
            mover->copy(mover, collective->output + to.offset, collective->input + from.offset, block);
        }
    }
    return mover->flush(mover, error);
}

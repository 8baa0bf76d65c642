/* Collectives across replicas. Each goes out to one peer at a time, so a fault can leave it half sent. */
#include "tests/sim/sim.h"

void engine_attach(struct process *process) {
    struct engine *engine = &process->engine;
    engine->attached = true;
    engine->quorum = process->core.quorum->id;
    engine->done = step_is_undecided(&process->core) ? 0 : engine->issued;
    engine->sent = 0;
    engine->stuck_since = 0;
    engine->link_reset = false;
}

/* `culprit` is a member, or -1. */
static void halt(struct process *process, bool failed, int culprit) {
    struct engine *engine = &process->engine;
    bool suspects[REPLICAS] = {0};
    if (culprit >= 0)
        suspects[culprit] = true;
    struct error error = {CONVOY_UNREACHABLE, "a link failed"};
    bool intact = !engine->result_read && !(process->world->in_place && engine->touched);
    struct step_halt facts = {engine->issued > OP_VOTE && engine->done >= OP_VOTE, intact,
                              failed ? &error : NULL, suspects};
    engine->attached = engine->halt_wanted = false;
    step_halted(&process->core, &facts);
    process_act(process);
}

/* Who takes part in the operation that is in progress. */
struct party {
    uint32_t size, self;
    struct process *peers[REPLICAS]; /* NULL for the dead. */
};

static struct party find_party(const struct process *process) {
    const Wire__Quorum *quorum = process->core.quorum;
    bool ranks = process->engine.done == OP_RANKS_VOTE;
    struct party party = {(uint32_t)(ranks ? quorum->n_siblings : quorum->n_members),
                          ranks ? (uint32_t)process->rank : quorum->self};
    for (uint32_t i = 0; i < party.size; i++)
        party.peers[i] =
            process_at(process->world, ranks ? quorum->siblings[i] : quorum->members[i]->addresses->across);
    return party;
}

static struct message *slot(struct process *to, const struct engine *from, uint32_t sender) {
    return &to->engine.inbox[from->done][from->own.step % 2][sender];
}

static void complete(struct process *process, const struct party *party, bool garbled) {
    struct engine *engine = &process->engine;
    if (engine->done == OP_REDUCE)
        engine->result = (struct message){.sum = garbled};
    for (uint32_t i = 0; i < party->size && !garbled; i++) {
        const struct message *message = slot(process, engine, i);
        if (!tag_equal(message->tag, process->core.tag))
            violation(process->world, "the members of step %" PRIu64 " began it with different tags",
                      message->step);
        engine->result.sum += engine->done == OP_REDUCE ? message->sum : 0;
        if (engine->done == OP_VOTE && message->hash && engine->own.hash)
            engine->result.flags[VOTE_DIFFERS] |= message->hash != engine->own.hash;
        for (int flag = 0; flag < VOTE_FLAGS && engine->done != OP_REDUCE; flag++)
            engine->result.flags[flag] |= message->flags[flag];
    }
    engine->sent = 0;
    engine->stuck_since = 0;
    if (++engine->done == engine->issued && engine->issued > OP_VOTE) {
        step_voted(&process->core, engine->result.flags);
        process_act(process);
    }
}

static void send_to(struct process *process, const struct party *party, uint32_t index) {
    struct engine *engine = &process->engine;
    struct process *peer = party->peers[index];
    if (peer &&
        (peer->engine.quorum != engine->quorum || is_cut(process->world, process->replica, peer->replica)))
        return;
    engine->sent |= 1U << index;
    if (!peer)
        return;
    struct message *message = slot(peer, engine, party->self);
    *message = engine->own;
    message->quorum = engine->quorum;
    if (engine->done == OP_RANKS_VOTE)
        memcpy(message->flags, engine->result.flags, sizeof message->flags);
}

/* A peer that is merely slow is waited for. One that is dead, cut off or elsewhere breaks its link. */
static void wait_for(struct process *process, const struct party *party, uint32_t index) {
    struct world *world = process->world;
    struct engine *engine = &process->engine;
    const struct process *peer = party->peers[index];
    if (peer && peer->engine.quorum == engine->quorum && !is_cut(world, process->replica, peer->replica)) {
        engine->stuck_since = 0;
        return;
    }
    engine->stuck_since = engine->stuck_since ? engine->stuck_since : world->now;
    if (!peer && engine->done == OP_REDUCE && !slot(process, engine, index)->quorum && one_in(world, 8))
        complete(process, party, true); /* A back end that reports success after an abort. */
    else if (!peer || world->now > engine->stuck_since + LINK_TIMEOUT)
        halt(process, true, engine->done == OP_RANKS_VOTE ? -1 : (int)index);
}

static void advance(struct process *process) {
    struct engine *engine = &process->engine;
    struct party party = find_party(process);
    engine->touched = true;
    uint32_t first = (uint32_t)below(process->world, party.size);
    for (uint32_t i = 0; i < party.size && !one_in(process->world, 4); i++)
        if (!(engine->sent >> (first + i) % party.size & 1))
            send_to(process, &party, (first + i) % party.size);
    for (uint32_t i = 0; i < party.size; i++) {
        struct message *message = slot(process, engine, i);
        if (message->quorum != engine->quorum || message->step != engine->own.step)
            message->quorum = 0;
        if (!message->quorum || !(engine->sent >> i & 1)) {
            wait_for(process, &party, i);
            return;
        }
    }
    complete(process, &party, false);
}

void engine_tick(struct process *process) {
    struct engine *engine = &process->engine;
    struct world *world = process->world;
    bool has_work = engine->attached && engine->done < engine->issued;
    if (engine->halt_wanted && (!has_work || one_in(world, 2)))
        halt(process, false, -1);
    else if (has_work && engine->link_reset)
        halt(process, true, process->core.quorum->self ? 0 : -1);
    else if (has_work)
        advance(process);
}

/* The promises of docs/protocol.md, checked wherever an event could break one. */
#include "tests/sim/sim.h"

#include "base/hash.h"

#define HASH_FUNCTION(key, size, hash) ((hash) = (unsigned)hash_bytes(key, size, 0))
#include <uthash.h>

struct history {
    uint64_t key[4]; /* A tag and a rank. */
    uint64_t weights;
    UT_hash_handle hh;
};

static void check_one_state(struct process *process) {
    struct world *world = process->world;
    struct tag tag = process->core.tag;
    uint64_t key[4] = {tag.run, tag.steps, tag.quorum, (uint64_t)process->rank};
    struct history *known = NULL;
    HASH_FIND(hh, world->history, key, sizeof key, known);
    if (known && known->weights != process->model.weights)
        violation(world, "one state: two replicas hold different weights under one tag, at step %" PRIu64,
                  tag.steps);
    if (known)
        return;
    known = calloc(1, sizeof *known);
    memcpy(known->key, key, sizeof key);
    known->weights = process->model.weights;
    HASH_ADD(hh, world->history, key, sizeof key, known);
}

static void check_each_batch_once(const struct process *process) {
    const struct ledger *ledger = &process->core.ledger;
    uint64_t unaccounted = process->model.batch_sum;
    for (size_t i = 0; i < ledger->returned_count; i++)
        unaccounted += mix(ledger->returned[i]);
    for (uint64_t batch = 0; batch < ledger->cursor; batch++)
        unaccounted -= mix(batch);
    if (unaccounted || process->core.tag.batches != ledger->cursor - ledger->returned_count)
        violation(process->world, "each batch once: %c lost or repeated one", 'a' + process->replica);
}

void check_state(struct process *process) {
    check_one_state(process);
    check_each_batch_once(process);
}

void check_commit(const struct process *process) {
    const struct step_core *core = &process->core;
    uint64_t expected = 0;
    for (size_t i = 0; i < core->used_count; i++)
        expected += mix(core->used[i]);
    if (process->engine.result.sum != expected || !core->used_count)
        violation(process->world, "whole steps: %c committed a result that is not that of the step's batches",
                  'a' + process->replica);
    if (core->settings->batches_per_step && core->used_count != core->settings->batches_per_step)
        violation(process->world, "a fixed global batch came out short");
    process->world->tally->commits++;
}

void check_order(struct world *world, const struct packet *packet) {
    Wire__Order *order = wire__order__unpack(NULL, packet->size, packet->data);
    bool starts = order->body_case == WIRE__ORDER__BODY_START && order->start->quorum;

    if (starts && order->start->tag->batches < world->promised_batches)
        violation(world, "no silent fall back: a quorum starts from an older state");
    if (starts)
        world->promised_batches = order->start->tag->batches;
    wire_free(order);
}

void check_quorum(struct world *world, const Wire__Quorum *quorum) {
    if (quorum && quorum->n_members < world->settings.min_replicas)
        violation(world, "a quorum is smaller than min_replicas");
}

void check_discard(const struct process *process) {
    const struct world *world = process->world;
    const Wire__Settings *settings = &world->settings;
    bool could_replay = world->crashes_only && !world->in_place && !world->reads &&
                        !settings->batches_per_step && settings->min_replicas == 1 && settings->ranks == 1;
    /* In step 0, those who are left may all be waiting for their first state. */
    if (could_replay && process->core.tag.steps && process->core.batch_count && !process->core.end)
        violation(world, "%c lost a step to a crash that it could have replayed", 'a' + process->replica);
    world->tally->discards++;
}

void check_heal(const struct process *process) {
    if (process->world->crashes_only && process->core.used_count)
        violation(process->world, "%c survived a crash, and yet had to heal", 'a' + process->replica);
    process->world->tally->heals++;
}

void promises_free(struct world *world) {
    struct history *entry = world->history;
    HASH_CLEAR(hh, world->history);
    for (struct history *next = NULL; entry; entry = next) {
        next = entry->hh.next;
        free(entry);
    }
}

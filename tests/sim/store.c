/* The durable store. Any shard but those of the first checkpoint may turn out to be damaged. */
#include "tests/sim/sim.h"

void store_save_if_due(struct process *process) {
    struct world *world = process->world;
    const struct step_core *core = &process->core;
    uint64_t steps = core->tag.steps;
    if (!world->settings.has_store || !steps || steps % CHECKPOINT_EVERY || core->quorum->self)
        return;
    struct checkpoint *checkpoint = &world->store[steps / CHECKPOINT_EVERY - 1];
    struct snapshot *shard = &checkpoint->shards[process->rank];
    for (uint32_t rank = 0; rank < world->settings.ranks; rank++)
        if (checkpoint->shards[rank].tag.run && !tag_equal(checkpoint->shards[rank].tag, core->tag))
            return;
    checkpoint->written += !shard->tag.run;
    checkpoint->damaged[process->rank] |= !shard->tag.run && checkpoint != world->store && one_in(world, 5);
    *shard = (struct snapshot){0, core->tag, process->model, core->ledger};
}

void store_search(struct process *process) {
    const struct world *world = process->world;
    process->trouble = FINE;
    for (int place = process->rejected ? process->rejected - 1 : CHECKPOINTS; place > 0; place--) {
        const struct checkpoint *checkpoint = &world->store[place - 1];
        if (checkpoint->written == world->settings.ranks &&
            checkpoint->shards->tag.batches > process->core.start->tag->batches) {
            process->checkpoint = place;
            process->fetched = checkpoint->shards[process->rank];
            process->trouble = checkpoint->damaged[process->rank] ? DAMAGED : FINE;
            return;
        }
    }
}

void store_conclude(struct process *process, enum trouble trouble) {
    bool loads = !trouble && process->checkpoint;
    if (trouble != UNABLE)
        process->rejected = trouble ? process->checkpoint : 0;
    if (loads)
        process->model = process->fetched.model;
    process->world->tally->restores += loads;
    step_restored(&process->core, !trouble, process->fetched.tag, loads ? &process->fetched.ledger : NULL);
}

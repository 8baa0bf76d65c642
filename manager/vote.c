/* Convoy's own collectives: the vote that commits a step, and the agreement among a replica's ranks. */
#include "manager/manager.h"

#include <string.h>

/* 0 abstains. */
static void ballot_set_number(struct ballot *ballot, uint64_t number) {
    uint64_t complement = number ? ~number : 0;
    memcpy(ballot->number, &number, sizeof number);
    memcpy(ballot->complement, &complement, sizeof complement);
}

static bool ballot_numbers_differ(const struct ballot *ballot) {
    bool differ = false;
    for (size_t i = 0; i < sizeof ballot->number; i++)
        differ |= ballot->number[i] + ballot->complement[i] > UINT8_MAX;
    return differ;
}

/* Takes the maximum of `ballots[0]` over the members, into `ballots[1]`. */
static convoy_future *issue(struct lane *lane, enum channel channel, uint64_t step,
                            struct ballot ballots[2]) {
    struct collective vote = {
        .signature = {step, sizeof *ballots, .dtype = CONVOY_U8, .reduction = CONVOY_MAX, .is_vote = true},
        .input = (const uint8_t *)&ballots[0],
        .output = (uint8_t *)&ballots[1],
        .input_bytes = sizeof *ballots,
        .output_bytes = sizeof *ballots,
        .weight = 1};
    return lane_append(lane, &vote, channel, NULL);
}

static enum channel last_channel(const convoy_manager *manager) {
    return manager->config.settings.ranks > 1 ? CHANNEL_RANKS : CHANNEL_MEMBERS;
}

void vote_cast(convoy_manager *manager) {
    const struct step_core *core = &manager->core;
    uint8_t *flags = manager->votes[0].flags;
    bool is_next_to_last =
        core->tag.steps + 2 == core->settings->steps; /* The run ends on an audited state. */
    flags[VOTE_VETO] = core->vetoed;
    flags[VOTE_BOUNDARY] = core->boundary_wanted || atomic_load(&manager->leaving);
    flags[VOTE_NO_AUDIT] = !is_next_to_last && clock_us() < manager->auditor.next_us;
    save_propose(manager, flags);
    ballot_set_number(&manager->votes[0], core->state_hash);
    manager->voting = true;
    for (enum channel channel = 0; channel <= last_channel(manager); channel++)
        issue(&manager->across, channel, core->tag.steps, &manager->votes[channel]);
}

void vote_count(convoy_manager *manager, enum channel channel) {
    struct step_core *core = &manager->core;
    struct ballot *result = &manager->votes[channel + 1];
    /* Hashes are of one rank's shard, so the ranks share only whether theirs differed. */
    result->flags[VOTE_DIFFERS] |= ballot_numbers_differ(result);
    ballot_set_number(result, 0);
    if (channel != last_channel(manager))
        return;
    manager->voting = false;
    /* The lighthouse hears at once that a new quorum works, and so that its joiners have healed. */
    if (manager->control && core->tag.quorum != core->quorum->id) {
        manager->heartbeat_due = true;
        control_wake(manager->control);
    }
    if (step_is_undecided(core)) {
        audit_take_result(manager, result->flags);
        save_take_result(manager, result->flags);
    }
    step_voted(core, result->flags);
    manager_act(manager);
}

bool vote_among_ranks(convoy_manager *manager, uint8_t *trouble, uint64_t number, bool *differs) {
    if (manager->config.settings.ranks == 1 || manager->core.end)
        return !manager->core.end;
    struct ballot *ballots = manager->agreement;
    ballots[0].flags[0] = *trouble;
    ballot_set_number(&ballots[0], number);
    lane_clear(&manager->inside);
    /* Ranks agree on the count of attempts, even when one of them has not heard which step this is. */
    convoy_future *future = issue(&manager->inside, CHANNEL_MEMBERS, manager->core.attempts, ballots);
    if (!future || !future_await(future, 0) || future_status(future) != CONVOY_OK)
        return false;
    *trouble = ballots[1].flags[0];
    *differs = ballot_numbers_differ(&ballots[1]);
    return true;
}

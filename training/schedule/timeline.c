/* Plays a schedule through, with transfers that take no time. */
#include "training/schedule/schedule.h"

#include <stdlib.h>

struct play {
    const convoy_schedule *schedule;
    uint32_t (*ready)[2]; /* By pair: 1 + when its input, and its output's gradient, are there; or 0. */
    struct runner {
        size_t next;
        uint32_t time;
        bool queued;
    } * runners;
    uint32_t *queue, queued;
};

static void wake(struct play *play, uint32_t rank) {
    if (!play->runners[rank].queued)
        play->queue[play->queued++] = rank;
    play->runners[rank].queued = true;
}

/* 1 + the time from which it can run, or 0. */
static uint32_t ready_at(const struct play *play, struct action action) {
    return neighbour_of(play->schedule, action, false) < 0
               ? 1
               : play->ready[pair_of(play->schedule, action.stage, action.microbatch)][action.deed != DO_F];
}

static void hand_on(struct play *play, struct action action, uint32_t time) {
    const convoy_schedule *schedule = play->schedule;
    bool sends = action.deed == DO_SEND_F || action.deed == DO_SEND_B;
    action.deed = action.deed == DO_SEND_F ? DO_F : sends ? DO_B : action.deed;
    int taker = neighbour_of(schedule, action, true);
    if (taker < 0 || sends != (schedule->shape.is_lowered && is_remote(schedule, action, taker)))
        return;
    play->ready[pair_of(schedule, (uint32_t)taker, action.microbatch)][action.deed != DO_F] = time + 1;
    wake(play, schedule->rank_of[taker]);
}

/* A compound starts only once both its parts can. */
static const struct action *find_blocked(const struct play *play, const struct action *action) {
    return !ready_at(play, *action)                          ? action
           : action->with_next && !ready_at(play, action[1]) ? action + 1
                                                             : NULL;
}

static const struct action *next_of(const struct play *play, uint32_t rank) {
    const struct row *row = &play->schedule->rows[rank];
    return play->runners[rank].next < row->count ? &row->actions[play->runners[rank].next] : NULL;
}

/* Follows who waits for whom until it comes round, and tells that circle. */
static convoy_status tell_deadlock(struct play *play, uint32_t rank, struct error *error) {
    const convoy_schedule *schedule = play->schedule;
    error_set(error, CONVOY_INVALID, "deadlock:");
    for (uint32_t first = UINT32_MAX; rank != first;) {
        struct action blocked = *find_blocked(play, next_of(play, rank));
        int giver = neighbour_of(schedule, blocked, false);
        char text[ACTION_TEXT_SIZE], needed[ACTION_TEXT_SIZE];
        action_format(
            (struct action){blocked.deed == DO_F ? DO_F : DO_B, false, (uint16_t)giver, blocked.microbatch},
            needed);
        if (play->runners[rank].queued) {
            error_set(error, CONVOY_INVALID, "%s%s %s waits for %s", error->text,
                      first == UINT32_MAX ? "" : ", and",
                      action_describe(&schedule->rows[rank], blocked, text), needed);
            first = first == UINT32_MAX ? rank : first;
        }
        play->runners[rank].queued = true;
        rank = schedule->rank_of[giver];
    }
    return CONVOY_INVALID;
}

convoy_status schedule_simulate(const convoy_schedule *schedule,
                                void (*visit)(void *context, uint32_t rank, struct action action,
                                              uint32_t start),
                                void *context, struct error *error) {
    uint32_t ranks = schedule->shape.ranks;
    struct play play = {schedule, calloc(pair_of(schedule, schedule->shape.stages, 1), sizeof *play.ready),
                        calloc(ranks, sizeof *play.runners), calloc(ranks, sizeof *play.queue)};
    convoy_status status = play.ready && play.runners && play.queue ? CONVOY_OK : fail_memory(error);
    for (uint32_t rank = 0; !status && rank < ranks; rank++)
        wake(&play, rank);
    while (play.queued) {
        uint32_t rank = play.queue[--play.queued];
        struct runner *runner = &play.runners[rank];
        for (const struct action *action; (action = next_of(&play, rank)) && !find_blocked(&play, action);
             runner->next++) {
            runner->time = MAX(runner->time + 1,
                               MAX(ready_at(&play, *action), ready_at(&play, action[action->with_next]))) -
                           1;
            if (visit)
                visit(context, rank, *action, runner->time);
            hand_on(&play, *action, runner->time += duration_of(*action));
        }
        runner->queued = false;
    }
    for (uint32_t rank = 0; !status && rank < ranks; rank++)
        status = next_of(&play, rank) ? tell_deadlock(&play, rank, error) : CONVOY_OK;
    free(play.ready);
    free(play.runners);
    free(play.queue);
    return status;
}

/* Finds what is wrong with a schedule that was read. */
#include "training/schedule/schedule.h"

#include <stdlib.h>
#include <string.h>

#define SEEN(deed) (1U << (deed))
#define FOR_EACH_ACTION(row, each)                                                                           \
    for (const struct action *each = (row)->actions; each < (row)->actions + (row)->count; each++)

struct checker {
    convoy_schedule *schedule;
    uint8_t *seen; /* By pair. */
    struct {
        uint32_t backwards;
        bool unsharded, used, reduced;
    } stages[MAX_STAGES];
};

static convoy_status fault(convoy_schedule *schedule, const struct row *row, struct action action,
                           const char *what) {
    char text[ACTION_TEXT_SIZE];
    return fail(&schedule->error, CONVOY_INVALID, "%s %s", action_describe(row, action, text), what);
}

static convoy_status find_shape(convoy_schedule *schedule) {
    convoy_schedule_shape *shape = &schedule->shape;
    char what[TEXT_SIZE];
    memset(schedule->rank_of, 0xff, sizeof schedule->rank_of);
    for (uint32_t rank = 0; rank < shape->ranks; rank++) {
        const struct row *row = &schedule->rows[rank];
        FOR_EACH_ACTION(row, action) {
            shape->stages = MAX(shape->stages, action->stage + 1U);
            shape->microbatches = MAX(shape->microbatches, action->microbatch + 1);
            shape->is_lowered |= !computes(*action);
            if (shape->stages > MAX_STAGES || (uint64_t)shape->stages * shape->microbatches > MAX_PAIRS)
                return fault(schedule, row, *action,
                             "passes the limit of 4,096 stages, or of 4,194,304 stages times microbatches");
            uint16_t *owner = &schedule->rank_of[action->stage];
            if (*owner != UINT16_MAX && *owner != rank) {
                text_format(what, sizeof what, "is of a stage that row %u has too",
                            schedule->rows[*owner].line);
                return fault(schedule, row, *action, what);
            }
            *owner = rank;
        }
    }
    for (uint32_t stage = 0; stage < shape->stages; stage++)
        if (schedule->rank_of[stage] == UINT16_MAX)
            return fail(&schedule->error, CONVOY_INVALID, "no row has stage %u; stages count from 0", stage);
    return shape->ranks ? CONVOY_OK : fail(&schedule->error, CONVOY_INVALID, "it has no actions");
}

/* These return what is wrong with the action, or NULL. */

static const char *check_compute(struct checker *checker, struct action action, unsigned seen) {
    const convoy_schedule *schedule = checker->schedule;
    if (action.deed != DO_F && !(seen & SEEN(action.deed == DO_W ? DO_I : DO_F)))
        return action.deed == DO_W ? "comes before its I" : "comes before its F";
    if (action.deed != DO_W && seen & (SEEN(DO_B) | SEEN(DO_I)))
        return "is a second backward pass; use either B, or I and W";
    checker->stages[action.stage].backwards += action.deed == DO_B || action.deed == DO_W;
    checker->stages[action.stage].used = true;
    if (!schedule->shape.is_lowered)
        return NULL;
    if (!checker->stages[action.stage].unsharded)
        return "needs an UNSHARD before it, since the file has other lowered actions";
    bool received = seen & SEEN(action.deed == DO_F ? DO_RECV_F : DO_RECV_B);
    return is_remote(schedule, action, neighbour_of(schedule, action, false)) && !received
               ? "comes before its RECV"
               : NULL;
}

static const char *check_transfer(const convoy_schedule *schedule, struct action action, unsigned seen) {
    bool sends = action.deed == DO_SEND_F || action.deed == DO_SEND_B, forward = action.deed <= DO_RECV_F;
    struct action compute = {forward ? DO_F : DO_B, .stage = action.stage};
    if (!is_remote(schedule, compute, neighbour_of(schedule, compute, sends)))
        return "has no stage on another rank to talk to";
    return sends && !(seen & (forward ? SEEN(DO_F) : SEEN(DO_B) | SEEN(DO_I))) ? "comes before what it sends"
                                                                               : NULL;
}

static const char *check_sharding(struct checker *checker, struct action action) {
    __typeof__(*checker->stages) *stage = &checker->stages[action.stage], before = *stage;
    if (action.deed == DO_REDUCE_GRAD) {
        stage->reduced = true;
        return before.reduced ? "comes twice"
               : before.backwards < checker->schedule->shape.microbatches
                   ? "comes before the stage's last backward pass"
                   : NULL;
    }
    stage->unsharded = action.deed == DO_UNSHARD;
    stage->used = false;
    if (stage->unsharded)
        return before.unsharded ? "is of a stage that is unsharded already" : NULL;
    return before.unsharded && before.used
               ? NULL
               : "is of a stage that is sharded, or has not been used since its UNSHARD";
}

static const char *check_action(struct checker *checker, struct action action) {
    if (action.deed > DO_RECV_B)
        return check_sharding(checker, action);
    uint8_t *seen = &checker->seen[pair_of(checker->schedule, action.stage, action.microbatch)],
            before = *seen;
    *seen |= SEEN(action.deed);
    if (before == *seen)
        return "comes twice";
    return computes(action) ? check_compute(checker, action, before)
                            : check_transfer(checker->schedule, action, before);
}

/* DEEDS if nothing is missing. */
static enum deed find_missing(const struct checker *checker, struct action action) {
    const convoy_schedule *schedule = checker->schedule;
    unsigned seen = checker->seen[pair_of(schedule, action.stage, action.microbatch)];
    if (!(seen & SEEN(DO_F)) || !(seen & (SEEN(DO_B) | SEEN(DO_W))))
        return !(seen & SEEN(DO_F)) ? DO_F : seen & SEEN(DO_I) ? DO_W : DO_B;
    if (!schedule->shape.is_lowered)
        return DEEDS;
    if (is_remote(schedule, action, neighbour_of(schedule, action, true)) && !(seen & SEEN(DO_SEND_F)))
        return DO_SEND_F;
    if (is_remote(schedule, action, neighbour_of(schedule, action, false)) && !(seen & SEEN(DO_SEND_B)))
        return DO_SEND_B;
    return !checker->stages[action.stage].reduced    ? DO_REDUCE_GRAD
           : checker->stages[action.stage].unsharded ? DO_RESHARD
                                                     : DEEDS;
}

static convoy_status check_rows(struct checker *checker) {
    convoy_schedule *schedule = checker->schedule;
    for (const struct row *row = schedule->rows; row < schedule->rows + schedule->shape.ranks; row++)
        FOR_EACH_ACTION(row, action) {
            const char *what = check_action(checker, *action);
            if (what)
                return fault(schedule, row, *action, what);
        }
    for (uint32_t stage = 0; stage < schedule->shape.stages; stage++)
        for (uint32_t microbatch = 0; microbatch < schedule->shape.microbatches; microbatch++) {
            char text[ACTION_TEXT_SIZE];
            enum deed missing = find_missing(checker, (struct action){DO_F, false, stage, microbatch});
            if (missing == DEEDS)
                continue;
            action_format((struct action){missing, false, stage, microbatch}, text);
            return fail(&schedule->error, CONVOY_INVALID, "row %u lacks %s; the microbatches go up to %u",
                        schedule->rows[schedule->rank_of[stage]].line, text,
                        schedule->shape.microbatches - 1);
        }
    return CONVOY_OK;
}

static int peer_stage(struct action transfer) {
    return transfer.stage + (transfer.deed == DO_SEND_F || transfer.deed == DO_RECV_B ? 1 : -1);
}

/* Messages between two ranks arrive in the order in which they were sent. */
static convoy_status check_order_of_sends(convoy_schedule *schedule, uint32_t rank, size_t *cursors) {
    const struct row *row = &schedule->rows[rank];
    memset(cursors, 0, schedule->shape.ranks * sizeof *cursors);
    FOR_EACH_ACTION(row, send) {
        if (send->deed != DO_SEND_F && send->deed != DO_SEND_B)
            continue;
        uint32_t peer = schedule->rank_of[peer_stage(*send)];
        const struct action *next = NULL;
        do
            next = &schedule->rows[peer].actions[cursors[peer]++];
        while ((next->deed != DO_RECV_F && next->deed != DO_RECV_B) ||
               schedule->rank_of[peer_stage(*next)] != rank);
        if (next->deed != send->deed + 1 || next->stage != peer_stage(*send) ||
            next->microbatch != send->microbatch) {
            char text[ACTION_TEXT_SIZE], what[TEXT_SIZE];
            text_format(what, sizeof what, "would be taken by %s; receive in the order of sending",
                        action_describe(&schedule->rows[peer], *next, text));
            return fault(schedule, row, *send, what);
        }
    }
    return CONVOY_OK;
}

convoy_status schedule_check(convoy_schedule *schedule) {
    if (find_shape(schedule))
        return schedule->error.status;
    struct checker *checker = calloc(1, sizeof *checker);
    uint8_t *seen = calloc(pair_of(schedule, schedule->shape.stages, 1), 1);
    size_t *cursors = calloc(schedule->shape.ranks, sizeof *cursors);
    convoy_status status = checker && seen && cursors ? CONVOY_OK : fail_memory(&schedule->error);
    if (!status) {
        checker->schedule = schedule;
        checker->seen = seen;
        status = check_rows(checker);
    }
    for (uint32_t rank = 0; !status && rank < schedule->shape.ranks; rank++)
        status = check_order_of_sends(schedule, rank, cursors);
    free(cursors);
    free(seen);
    free(checker);
    return status ? status : schedule_simulate(schedule, NULL, NULL, &schedule->error);
}

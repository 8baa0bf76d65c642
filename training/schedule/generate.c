/* The schedules that have names. */
#include "training/schedule/schedule.h"

#include "base/bounds.h"
#include <strings.h>

enum style { GPIPE, ONE_F_ONE_B, INTERLEAVED, LOOPED_BFS, STYLES };

struct order {
    uint32_t per_rank, microbatches;
    uint32_t run;  /* Microbatches that a stage takes in a row. */
    bool descends; /* The microbatches do, going backward. */
};

static void add(convoy_schedule *schedule, uint32_t rank, const struct order *order, enum deed deed,
                uint32_t k) {
    uint32_t turn = k / order->run, local = turn % order->per_rank,
             microbatch = turn / order->per_rank * order->run + k % order->run;
    if (deed == DO_B) {
        local = order->per_rank - 1 - local;
        microbatch = order->descends ? order->microbatches - 1 - microbatch : microbatch;
    }
    uint16_t stage = (uint16_t)(rank + local * schedule->shape.ranks);
    schedule->rank_of[stage] = (uint16_t)rank;
    schedule_append(schedule, &schedule->rows[rank], (struct action){deed, false, stage, microbatch});
}

/* All four are some forward passes, then pairs, then the backward passes that are left. */
static void fill(convoy_schedule *schedule, enum style style, const struct order *order) {
    uint32_t total = order->per_rank * order->microbatches;
    for (uint32_t rank = 0; rank < schedule->shape.ranks; rank++) {
        uint32_t after = schedule->shape.ranks - 1 - rank;
        uint32_t ahead = MIN(total, style == ONE_F_ONE_B   ? after
                                    : style == INTERLEAVED ? (order->per_rank - 1) * order->run + 2 * after
                                                           : total);
        for (uint32_t k = 0; k < total + ahead; k++) {
            if (k < total)
                add(schedule, rank, order, DO_F, k);
            if (k >= ahead)
                add(schedule, rank, order, DO_B, k - ahead);
        }
    }
}

convoy_status convoy_schedule_generate(const char *name, uint32_t ranks, uint32_t stages_per_rank,
                                       uint32_t microbatches, convoy_schedule **created) {
    static const char *const names[STYLES] = {"GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS"};
    if (schedule_create(created))
        return CONVOY_SYSTEM;
    convoy_schedule *schedule = *created;
    struct error *error = &schedule->error;
    enum style style = 0;
    while (style < STYLES && (!name || strcasecmp(name, names[style]) != 0))
        style++;
    uint64_t stages = (uint64_t)ranks * stages_per_rank;
    if (style == STYLES)
        return fail(error, CONVOY_INVALID,
                    "there is no schedule \"%s\"; there are GPipe, 1F1B, Interleaved1F1B and LoopedBFS",
                    name ? name : "");
    if (!stages || !microbatches || ranks > MAX_RANKS || stages > MAX_STAGES ||
        stages * microbatches > MAX_PAIRS)
        return fail(error, CONVOY_INVALID,
                    "a schedule has 1 to %d ranks, up to %d stages, and 1 to %d stages times microbatches",
                    MAX_RANKS, MAX_STAGES, MAX_PAIRS);
    if (style < INTERLEAVED && stages_per_rank > 1)
        return fail(error, CONVOY_INVALID,
                    "%s has one stage a rank; for more, use Interleaved1F1B or LoopedBFS", names[style]);
    uint32_t rounds = style == INTERLEAVED ? MAX(1, microbatches / ranks) : 1;
    if (microbatches % rounds)
        return fail(error, CONVOY_INVALID,
                    "Interleaved1F1B on %u ranks takes %u microbatches in %u rounds, which must divide them",
                    ranks, microbatches, rounds);
    schedule->shape = (convoy_schedule_shape){ranks, (uint32_t)stages, microbatches};
    fill(schedule, style,
         &(struct order){stages_per_rank, microbatches, microbatches / rounds, style == LOOPED_BFS});
    return schedule_status(schedule);
}

/* What a schedule is made of, shared by the files that make, check, lower and run one. */
#ifndef TRAINING_SCHEDULE_SCHEDULE_H
#define TRAINING_SCHEDULE_SCHEDULE_H

#include "base/alloc.h"
#include "base/error.h"
#include <convoy/schedule.h>

enum { MAX_STAGES = 4096, MAX_PAIRS = 1 << 22 /* Of a stage and a microbatch. */, ACTION_TEXT_SIZE = 96 };

/* The first four compute, and those up to DO_RECV_B have a microbatch. */
enum deed {
    DO_F,
    DO_B,
    DO_I,
    DO_W,
    DO_SEND_F,
    DO_RECV_F,
    DO_SEND_B,
    DO_RECV_B,
    DO_UNSHARD,
    DO_RESHARD,
    DO_REDUCE_GRAD,
    DEEDS
};

extern const char *const deed_names[DEEDS];

struct action {
    uint8_t deed;
    bool with_next; /* The first part of a compound. */
    uint16_t stage;
    uint32_t microbatch;
    uint32_t column; /* In its file, from 1; or 0. */
};

struct row {
    struct action *actions;
    size_t count, capacity;
    uint32_t line; /* In its file, from 1; or 0. */
};

struct convoy_schedule {
    convoy_schedule_shape shape;
    struct row *rows;
    uint16_t rank_of[MAX_STAGES];
    bool out_of_memory;
    struct error error;
};

static inline bool computes(struct action action) {
    return action.deed <= DO_W;
}

static inline size_t pair_of(const convoy_schedule *schedule, uint32_t stage, uint32_t microbatch) {
    return (size_t)stage * schedule->shape.microbatches + microbatch;
}

/* The stage that takes an F's output, or a B's or I's input gradient; or the one that gives it what it needs.
 * -1 for none. */
static inline int neighbour_of(const convoy_schedule *schedule, struct action action, bool takes) {
    int stage = action.deed > DO_I ? -1 : action.stage + ((action.deed == DO_F) == takes ? 1 : -1);
    return stage < (int)schedule->shape.stages ? stage : -1;
}

static inline bool is_remote(const convoy_schedule *schedule, struct action action, int neighbour) {
    return neighbour >= 0 && schedule->rank_of[neighbour] != schedule->rank_of[action.stage];
}

/* schedule.c */

/* With room for the most ranks. Sets `*created` to NULL, and fails, if memory ran out. */
convoy_status schedule_create(convoy_schedule **created);
void schedule_append(convoy_schedule *schedule, struct row *row, struct action action);
/* Its error, which may be that an append has run out of memory. */
convoy_status schedule_status(convoy_schedule *schedule);
/* Such as "0F1". Returns the end of the text. */
char *action_format(struct action action, char *out);
/* With its cell, if it is from a file. Returns `out`. */
const char *action_describe(const struct row *row, struct action action, char out[ACTION_TEXT_SIZE]);

/* check.c. Works out the shape too. */
convoy_status schedule_check(convoy_schedule *schedule);

/* timeline.c */

/* In units of a forward pass. A full backward pass takes two. */
static inline uint32_t duration_of(struct action action) {
    return action.deed == DO_B ? 2 : computes(action);
}

/* Runs a schedule whose rows are sound. It fails on a deadlock. `visit` may be NULL. */
convoy_status schedule_simulate(const convoy_schedule *schedule,
                                void (*visit)(void *context, uint32_t rank, struct action action,
                                              uint32_t start),
                                void *context, struct error *error);

#endif

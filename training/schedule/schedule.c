/* A schedule's lifetime, and its text. */
#include "training/schedule/schedule.h"

#include "base/bounds.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const deed_names[DEEDS] = {"F",      "B",      "I",       "W",       "SEND_F",     "RECV_F",
                                       "SEND_B", "RECV_B", "UNSHARD", "RESHARD", "REDUCE_GRAD"};

convoy_status schedule_create(convoy_schedule **created) {
    convoy_schedule *schedule = *created = calloc(1, sizeof *schedule);
    if (!schedule)
        return CONVOY_SYSTEM;
    schedule->rows = calloc(MAX_RANKS, sizeof *schedule->rows);
    schedule->out_of_memory = !schedule->rows;
    return schedule_status(schedule);
}

void schedule_append(convoy_schedule *schedule, struct row *row, struct action action) {
    if (row->count < row->capacity ||
        array_reserve(&row->actions, &row->capacity, row->count + 1, sizeof action))
        row->actions[row->count++] = action;
    else
        schedule->out_of_memory = true;
}

convoy_status schedule_status(convoy_schedule *schedule) {
    return schedule->out_of_memory ? fail_memory(&schedule->error) : schedule->error.status;
}

const char *convoy_schedule_error(const convoy_schedule *schedule) {
    return schedule ? schedule->error.text : "out of memory";
}

void convoy_schedule_destroy(convoy_schedule *schedule) {
    if (!schedule)
        return;
    for (size_t rank = 0; schedule->rows && rank < MAX_RANKS; rank++)
        free(schedule->rows[rank].actions);
    free(schedule->rows);
    free(schedule);
}

convoy_schedule_shape convoy_schedule_get_shape(const convoy_schedule *schedule) {
    return schedule && !schedule->error.status ? schedule->shape : (convoy_schedule_shape){0};
}

uint32_t convoy_schedule_rank_of(const convoy_schedule *schedule, uint32_t stage) {
    return stage < convoy_schedule_get_shape(schedule).stages ? schedule->rank_of[stage] : UINT32_MAX;
}

char *action_format(struct action action, char *out) {
    return out + sprintf(out, action.deed <= DO_RECV_B ? "%u%s%u" : "%u%s%.0u", action.stage,
                         deed_names[action.deed], action.microbatch);
}

const char *action_describe(const struct row *row, struct action action, char out[ACTION_TEXT_SIZE]) {
    char *end = action_format(action, out);
    if (row->line)
        sprintf(end, " in row %u, column %u", row->line, action.column);
    return out;
}

char *convoy_schedule_csv(const convoy_schedule *schedule) {
    char *text = NULL, cell[ACTION_TEXT_SIZE];
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    for (uint32_t rank = 0; out && rank < convoy_schedule_get_shape(schedule).ranks; rank++) {
        const struct row *row = &schedule->rows[rank];
        for (size_t i = 0; i < row->count; i++) {
            char *end = action_format(row->actions[i], stpcpy(cell, row->actions[i].with_next ? "(" : ""));
            if (row->actions[i].with_next)
                end = stpcpy(action_format(row->actions[++i], stpcpy(end, ";")), ")OVERLAP_F_B");
            *end++ = i + 1 < row->count ? ',' : '\n';
            fwrite(cell, 1, (size_t)(end - cell), out);
        }
    }
    return out && !fclose(out) ? text : NULL;
}

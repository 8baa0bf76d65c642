/* Pipeline schedules: which rank runs which stage on which microbatch, and when. Nothing here needs a
 * manager. docs/pipelines.md gives the CSV form, which is PyTorch's. */
#ifndef CONVOY_SCHEDULE_H
#define CONVOY_SCHEDULE_H

#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_schedule convoy_schedule;

/* Whatever these three return, destroy `*schedule`: after a failure it holds the error. */

/* `name` is GPipe, 1F1B, Interleaved1F1B or LoopedBFS. Rank r has the stages r, r + ranks and so on. */
convoy_status convoy_schedule_generate(const char *name, uint32_t ranks, uint32_t stages_per_rank,
                                       uint32_t microbatches, convoy_schedule **schedule);
/* Reads a CSV file, lowered or not, and checks it. */
convoy_status convoy_schedule_read(const char *path, convoy_schedule **schedule);
/* Adds UNSHARD, RESHARD, REDUCE_GRAD, SEND and RECV, as PyTorch does. With 0, `max_active_stages` is 3. */
convoy_status convoy_schedule_lower(const convoy_schedule *compute, uint32_t max_active_stages,
                                    convoy_schedule **schedule);

/* The cause of the error, or "". */
const char *convoy_schedule_error(const convoy_schedule *schedule);
/* Accepts NULL. */
void convoy_schedule_destroy(convoy_schedule *schedule);

typedef struct convoy_schedule_shape {
    uint32_t ranks, stages, microbatches;
    bool is_lowered;
} convoy_schedule_shape;

convoy_schedule_shape convoy_schedule_get_shape(const convoy_schedule *schedule);
/* The row that has a stage. UINT32_MAX if there is no such stage. */
uint32_t convoy_schedule_rank_of(const convoy_schedule *schedule, uint32_t stage);

/* A row for each rank, from malloc; or NULL. */
char *convoy_schedule_csv(const convoy_schedule *schedule);

#ifdef __cplusplus
}
#endif
#endif

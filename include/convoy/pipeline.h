/* Runs a schedule over the ranks of a replica, through the caller's forward and backward functions.
 *
 * The ranks are split evenly, in order, among the schedule's rows. Each talks to the ranks in the same place
 * of the other rows. A failure ends the manager's loop. */
#ifndef CONVOY_PIPELINE_H
#define CONVOY_PIPELINE_H

#include <convoy/schedule.h>
#include <convoy/shards.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_pipeline convoy_pipeline;

/* The buffers are the pipeline's. Input and output keep their values until the microbatch's last backward
 * call. */
typedef struct convoy_microbatch {
    uint64_t batch;
    uint32_t stage, index;
    convoy_unsharded parameters;
    const void *input; /* NULL in the first stage. */
    void *output;      /* NULL in the last. The forward call writes it. */

    /* In a backward call. A schedule may ask for the two gradients in separate calls, the input's first. */
    const void *output_gradient; /* NULL in the last stage. */
    void *input_gradient;        /* Write it, unless it is NULL. */
    bool wants_weight_gradients; /* Add to `parameters.gradients`. */
} convoy_microbatch;

typedef struct convoy_pipeline_options {
    size_t size;                     /* sizeof(convoy_pipeline_options) */
    const convoy_schedule *schedule; /* Lowered. It outlives the pipeline. */
    convoy_shards *shards;           /* With the stages of this rank's row. */
    /* What each stage but the last gives the next for a microbatch: count, type, memory and stream, without
     * data. */
    const convoy_tensor *outputs;
    /* Anything but CONVOY_OK ends the loop. To give up only the step, call convoy_veto. */
    convoy_status (*forward)(void *context, const convoy_microbatch *microbatch);
    convoy_status (*backward)(void *context, const convoy_microbatch *microbatch);
    void *context;
    bool sum_microbatches; /* Otherwise gradients are divided by their number. */
} convoy_pipeline_options;

convoy_status convoy_pipeline_create(convoy_manager *manager, const convoy_pipeline_options *options,
                                     convoy_pipeline **pipeline);
/* Only after convoy_close. Accepts NULL. */
void convoy_pipeline_destroy(convoy_pipeline *pipeline);

/* Runs the schedule for each of the step's batches, and starts the means of the gradients. Call it once in
 * every step, also without batches, and then convoy_commit. Every stage ends sharded. */
convoy_status convoy_pipeline_run(convoy_pipeline *pipeline, const uint64_t *batches, size_t batch_count);

#ifdef __cplusplus
}
#endif
#endif

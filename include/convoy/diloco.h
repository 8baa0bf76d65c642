/* Streaming DiLoCo and LocalSGD: replicas train on their own, and meet only now and then.
 *
 * The parameters are cut into fragments, which take turns to be averaged. One such sync, with the inner steps
 * that lead up to it, is a step of the manager: that is what `steps`, checkpoints and the status count. */
#ifndef CONVOY_DILOCO_H
#define CONVOY_DILOCO_H

#include <convoy/collectives.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_diloco convoy_diloco;

/* What is done with the mean of the replicas' changes. */
typedef enum convoy_outer {
    CONVOY_OUTER_NESTEROV = 0,
    CONVOY_OUTER_SGD,
    CONVOY_OUTER_AVERAGE, /* LocalSGD. It alone keeps the local weights after a sync that is vetoed. */
} convoy_outer;

/* Zero means the default. Every replica must give the same. */
typedef struct convoy_diloco_options {
    size_t size;         /* sizeof(convoy_diloco_options) */
    uint32_t sync_every; /* Inner steps in which every fragment is averaged once. Needed; a multiple of
                            `fragments`. */
    uint32_t fragments;  /* 1 */
    const uint32_t *fragment_of; /* For each parameter; otherwise they are cut, in order, into equal parts. */
    uint32_t sync_delay; /* Inner steps that run while a fragment travels; below sync_every / fragments. */
    float mix;           /* From 0 to 1: how much of the local weights a sync keeps. */
    convoy_outer outer;
    float outer_rate;     /* 0.7 */
    float outer_momentum; /* 0.9 */
    convoy_compression compression;
    bool error_feedback; /* What compression loses is sent with the fragment's next sync. */
    size_t bucket_bytes; /* The most in one all-reduce; 1 GiB. */
} convoy_diloco_options;

/* Tracks the parameters as local state, and f32 copies as "global/NAME" and "outer_momentum/NAME". They are
 * f32, f16 or bf16, and all in one memory, on one stream. Track the inner optimizer yourself, as local state
 * too. A failure ends the manager's loop, and `*diloco` may still be passed on. */
convoy_status convoy_diloco_create(convoy_manager *manager, const convoy_parameter *parameters, size_t count,
                                   const convoy_diloco_options *options, convoy_diloco **diloco);
/* Only after convoy_close. Accepts NULL. */
void convoy_diloco_destroy(convoy_diloco *diloco);

typedef struct convoy_inner_step {
    uint64_t index;          /* Counts from 0 through the run. Those before a vetoed sync come again. */
    const uint64_t *batches; /* At least one; valid until the next call. */
    size_t batch_count;
    uint32_t is_leader;
    uint32_t reserved[7];
} convoy_inner_step;

/* Takes the place of convoy_next_step and convoy_commit. Each time that it returns CONVOY_OK, take one step
 * of the inner optimizer. When a sync is due, it starts the transfer and returns; `sync_delay` calls later it
 * waits for the result and applies it. A replica without batches follows the syncs inside the call. After
 * CONVOY_FINISHED the parameters are the global ones. */
convoy_status convoy_diloco_next(convoy_diloco *diloco, convoy_inner_step *step);

/* As convoy_look_ahead, for the inner steps after the current one. Only on the training thread. */
size_t convoy_diloco_look_ahead(convoy_diloco *diloco, uint64_t *batches, size_t capacity);

/* The global weights of a parameter, in its memory. The place never changes. */
const float *convoy_diloco_global(const convoy_diloco *diloco, size_t parameter);

#ifdef __cplusplus
}
#endif
#endif

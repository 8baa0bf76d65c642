/* Averages many gradients in few all-reduces, which can start while later gradients are still being computed.
 *
 * Small gradients are packed together, and large ones travel from where they are. The buckets leave in one
 * order on every replica, whatever the order in which they fill: roughly from the last gradient to the first.
 * Issue other collectives before the first convoy_buckets_add or after convoy_buckets_finish. */
#ifndef CONVOY_BUCKETS_H
#define CONVOY_BUCKETS_H

#include <convoy/collectives.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_buckets convoy_buckets;

typedef struct convoy_bucket_options {
    size_t size;         /* sizeof(convoy_bucket_options) */
    size_t bucket_bytes; /* Of packed gradients; 4 MiB. One of a quarter of that or more travels alone. */
    /* Reduce where the means are. Sum your gradients there too, and no second copy of them is needed, but the
     * loss of a replica may then discard the step. */
    bool in_place;
    convoy_compression compression; /* Of the gradients that are f32, f16 or bf16. */
    bool error_feedback;            /* It takes two more f32 copies of them. */
} convoy_bucket_options;

/* The gradients give counts and types, and need no data. They are all in one memory, where the means are too;
 * on the GPU, all work is on the first one's stream. All replicas must give the same ones and the same
 * `bucket_bytes`. `options` may be NULL. Returns CONVOY_INVALID for a wrong argument, or CONVOY_SYSTEM. */
convoy_status convoy_buckets_create(const convoy_tensor *gradients, size_t count,
                                    const convoy_bucket_options *options, convoy_buckets **buckets);
/* Not between an add or finish and the convoy_commit or convoy_close that follows. Accepts NULL. */
void convoy_buckets_destroy(convoy_buckets *buckets);

size_t convoy_buckets_count(const convoy_buckets *buckets);

/* Call it in every step, before the others. In place, it sets the means to zero. */
void convoy_buckets_begin(convoy_buckets *buckets);

/* Hands over a gradient that is final, summed over this replica's batches, and issues the buckets that can
 * leave. NULL means that it was not used. The memory must stay as it is until convoy_commit returns.
 * A second call for a gradient vetoes the step and returns CONVOY_INVALID. */
convoy_status convoy_buckets_add(convoy_buckets *buckets, convoy_manager *manager, size_t index,
                                 const void *data);

/* Adds those that are still missing, from `data`, which has an entry for every gradient or is NULL if none of
 * them was used. Call it in every step, before convoy_commit, also on a replica without batches. */
convoy_status convoy_buckets_finish(convoy_buckets *buckets, convoy_manager *manager,
                                    const void *const *data);

/* Where a gradient's mean is after a commit. The place never changes. */
void *convoy_buckets_mean(const convoy_buckets *buckets, size_t index);
/* After a commit, an entry for each gradient: whether any replica used it. The mean of one that none did is
 * 0. */
const uint8_t *convoy_buckets_used(const convoy_buckets *buckets);

#ifdef __cplusplus
}
#endif
#endif

/* Spreads parameters, their gradients and their optimizer state over the ranks of a replica.
 *
 * Parameters are grouped into stages, each of which is whole only from convoy_unshard to convoy_reshard. The
 * ranks that share a stage are consecutive, work on different samples, and make the same calls in the same
 * order. A failure ends the manager's loop. */
#ifndef CONVOY_SHARDS_H
#define CONVOY_SHARDS_H

#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_shards convoy_shards;

/* Zero means the default. */
typedef struct convoy_shard_options {
    size_t size;     /* sizeof(convoy_shard_options) */
    uint32_t shards; /* Ranks that share each stage; all of the replica's. */
    /* Of the unsharded weights: f32, f16 or bf16. Shards and gradients are always f32. */
    convoy_dtype dtype;
    /* A bucket holds up to bucket_bytes / tensor_parallel of gradients, and so as many weights. */
    size_t bucket_bytes;      /* 1,000 MiB */
    uint32_t tensor_parallel; /* 1 */
} convoy_shard_options;

/* Writes each parameter's bucket and returns how many there are. None is split. `options` may be NULL, here
 * and below. */
size_t convoy_shards_plan(const convoy_parameter *parameters, size_t count,
                          const convoy_shard_options *options, size_t *buckets);

convoy_status convoy_shards_create(convoy_manager *manager, const convoy_shard_options *options,
                                   convoy_shards **shards);
/* Only after convoy_close. Accepts NULL. */
void convoy_shards_destroy(convoy_shards *shards);

/* Flat f32 tensors of one length, which never move. An optimizer that works element by element can take them
 * as they are. */
typedef struct convoy_shard {
    convoy_tensor weights;
    convoy_tensor gradient; /* The mean over ranks and replicas, after a commit. */
} convoy_shard;

/* Copies this rank's part out of whole f32 parameters, and tracks it. Those without data start at zero. All
 * parameters are in one memory, on one stream. Stages may have any numbers below 4,096. */
convoy_status convoy_shards_add(convoy_shards *shards, uint32_t stage, const convoy_parameter *parameters,
                                size_t count, convoy_shard *shard);
/* Makes and tracks zeros like the stage's weights, such as an optimizer's moments, as "NAME/PARAMETER". */
convoy_status convoy_shards_add_state(convoy_shards *shards, uint32_t stage, const char *name,
                                      convoy_tensor *state);

/* The rest belongs inside a step. */

/* Starts to gather a stage that is sharded, and returns. Call it early to prefetch. */
convoy_status convoy_unshard(convoy_shards *shards, uint32_t stage);

/* An entry for each parameter. */
typedef struct convoy_unsharded {
    const void *const *weights; /* Until convoy_reshard. */
    float *const *gradients;    /* Add to them. They last through reshards, until convoy_reduce_grad. */
} convoy_unsharded;

/* Waits for the gather. Without `backward` there are no gradients, nor memory for them. */
convoy_status convoy_shards_use(convoy_shards *shards, uint32_t stage, bool backward,
                                convoy_unsharded *whole);
/* Lets go of the weights of a stage that has been used. It sends nothing. */
convoy_status convoy_reshard(convoy_shards *shards, uint32_t stage);
/* Starts the mean of the gradients over the ranks, divided by `divisor` too, and then over the replicas'
 * batches. Call it once a step for each stage, in one order on all replicas, also on one without batches. */
convoy_status convoy_reduce_grad(convoy_shards *shards, uint32_t stage, double divisor);
/* Call it before convoy_commit. Every stage must have been reduced, and none be gathering. It reshards them
 * all. */
convoy_status convoy_shards_finish(convoy_shards *shards);

#ifdef __cplusplus
}
#endif
#endif

/* How stages are laid out. A stage's parameters lie end to end, and each of its buckets is cut evenly among
 * the ranks. So a gather needs no packing or padding, and a rank's shard is its pieces of the buckets, end to
 * end. */
#ifndef TRAINING_SHARDS_H
#define TRAINING_SHARDS_H

#include "training/pool.h"
#include "training/refuse.h"
#include "training/schedule/schedule.h"

struct span {
    size_t start, count;
};

struct futures {
    convoy_future **items;
    size_t count, capacity;
};

struct stage {
    size_t count, bucket_count;
    struct member {
        char *name;
        convoy_tensor tensor; /* Its shape. */
        size_t start;         /* In the whole. */
        struct span own;      /* In the shard. */
        int64_t layout[1 + CONVOY_MAX_DIMENSIONS];
    } * members;
    size_t *bounds; /* Of the buckets, in the whole. */
    size_t own_count;
    float **
        flats; /* Like the shard: the weights, the sum over the ranks, the mean, and then the user's state. */
    size_t flat_count, flat_capacity;

    enum { SHARDED, GATHERING, UNSHARDED } state;
    bool reduced;
    struct buffer *weights, *gradients;
    struct futures gather;
    const void **weight_views;
    float **gradient_views;
};

enum { FLAT_WEIGHTS, FLAT_SUM, FLAT_MEAN, FLAT_OWN };

struct convoy_shards {
    convoy_manager *manager;
    convoy_shard_options options;
    uint32_t self, first_rank;
    bool has_place;
    convoy_tensor place;
    struct pool weights, gradients, inboxes;

    /* The one reduction that is under way. */
    struct stage *reducing;
    struct buffer *inbox;
    double divisor;
    struct futures scatter;

    uint32_t stage_limit; /* Above the highest number. */
    struct stage *stages[MAX_STAGES];
};

/* A rank's piece of a bucket, in the whole. */
static inline struct span piece_of(const convoy_shards *shards, const struct stage *stage, size_t bucket,
                                   uint32_t shard) {
    size_t start = stage->bounds[bucket], size = stage->bounds[bucket + 1] - start,
           ranks = shards->options.shards;
    return (struct span){start + size * shard / ranks, size * (shard + 1) / ranks - size * shard / ranks};
}

static inline convoy_status outcome_of(const convoy_shards *shards) {
    return shards ? convoy_outcome(shards->manager) : CONVOY_SYSTEM;
}

/* NULL, after failing the manager, if there is none or it has failed before. */
struct stage *shards_find(convoy_shards *shards, uint32_t number);
convoy_status shards_refuse(const convoy_shards *shards, convoy_status status, const char *format, ...)
    PRINTF_LIKE(3);

#endif

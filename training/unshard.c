/* A stage within a step: gathered, used, let go and reduced.
 *
 * The ranks that share it need not be the whole replica, so both collectives are made of sends and receives.
 * Those do not wait for one another, which also lets a gather pass a pipeline's receive that is still open.
 */
#include "training/shards.h"

static void post(convoy_shards *shards, struct futures *futures, bool sends, uint32_t shard,
                 convoy_tensor tensor) {
    if (!array_reserve(&futures->items, &futures->capacity, futures->count + 1, sizeof(convoy_future *))) {
        shards_refuse(shards, CONVOY_SYSTEM, "out of memory");
        return;
    }
    convoy_collective request = {sends ? CONVOY_SEND : CONVOY_RECEIVE, CONVOY_INSIDE_REPLICA, &tensor,
                                 &tensor, .peer = shards->first_rank + shard};
    futures->count += !convoy_issue(shards->manager, &request, &futures->items[futures->count]);
}

/* A poll starts them at once. */
static convoy_status launch(const convoy_shards *shards, const struct futures *futures) {
    if (futures->count)
        convoy_future_poll(futures->items[futures->count - 1]);
    return is_error(outcome_of(shards)) ? outcome_of(shards) : CONVOY_OK;
}

static convoy_status await(struct futures *futures) {
    convoy_status status = CONVOY_OK;
    for (size_t i = 0; i < futures->count && !status; i++)
        status = convoy_future_wait(futures->items[i], -1);
    futures->count = 0;
    return status;
}

static convoy_tensor part_of(const convoy_shards *shards, const struct buffer *buffer, struct span span,
                             convoy_dtype dtype) {
    return memory_view(&shards->place, buffer->data + span.start * dtype_size(dtype), span.count, dtype);
}

convoy_status convoy_unshard(convoy_shards *shards, uint32_t number) {
    struct stage *stage = shards_find(shards, number);
    if (!stage)
        return outcome_of(shards);
    if (stage->state != SHARDED)
        return shards_refuse(shards, CONVOY_INVALID, "stage %u is unsharded already", number);
    if (!(stage->weights = pool_take(&shards->weights)))
        return shards_refuse(shards, CONVOY_SYSTEM, "there is no memory to unshard stage %u", number);
    stage->state = GATHERING;
    convoy_dtype dtype = shards->options.dtype;
    for (size_t i = 0; i < stage->count; i++)
        stage->weight_views[i] = stage->weights->data + stage->members[i].start * dtype_size(dtype);
    for (size_t bucket = 0, at = 0; bucket < stage->bucket_count; bucket++) {
        convoy_tensor own =
            part_of(shards, stage->weights, piece_of(shards, stage, bucket, shards->self), dtype);
        memory_run(&shards->place, KERNEL_outer,
                   &(struct outer){OUTER_RESET, dtype, .count = own.count, own.data,
                                   stage->flats[FLAT_WEIGHTS] + at},
                   own.count);
        at += own.count;
        for (uint32_t shard = 0; shard < shards->options.shards; shard++)
            if (shard != shards->self) {
                post(shards, &stage->gather, true, shard, own);
                post(shards, &stage->gather, false, shard,
                     part_of(shards, stage->weights, piece_of(shards, stage, bucket, shard), dtype));
            }
    }
    return launch(shards, &stage->gather);
}

static convoy_status take_gradients(convoy_shards *shards, struct stage *stage, uint32_t number) {
    if (stage->reduced)
        return shards_refuse(shards, CONVOY_INVALID,
                             "the gradients of stage %u have been reduced in this step already", number);
    if (stage->gradients)
        return CONVOY_OK;
    if (!(stage->gradients = pool_take(&shards->gradients)))
        return shards_refuse(shards, CONVOY_SYSTEM, "there is no memory for the gradients of stage %u",
                             number);
    memory_zero(&shards->place, stage->gradients->data, stage->bounds[stage->bucket_count] * sizeof(float));
    for (size_t i = 0; i < stage->count; i++)
        stage->gradient_views[i] = (float *)stage->gradients->data + stage->members[i].start;
    return CONVOY_OK;
}

convoy_status convoy_shards_use(convoy_shards *shards, uint32_t number, bool backward,
                                convoy_unsharded *whole) {
    struct stage *stage = shards_find(shards, number);
    if (!stage)
        return outcome_of(shards);
    if (stage->state == SHARDED)
        return shards_refuse(shards, CONVOY_INVALID, "stage %u is sharded; call convoy_unshard first",
                             number);
    stage->state = UNSHARDED;
    *whole = (convoy_unsharded){stage->weight_views, backward ? stage->gradient_views : NULL};
    convoy_status status = await(&stage->gather);
    return status || !backward ? status : take_gradients(shards, stage, number);
}

convoy_status convoy_reshard(convoy_shards *shards, uint32_t number) {
    struct stage *stage = shards_find(shards, number);
    if (!stage)
        return outcome_of(shards);
    if (stage->state != UNSHARDED)
        return shards_refuse(shards, CONVOY_INVALID, "stage %u is %s", number,
                             stage->state == SHARDED ? "sharded already" : "still gathering");
    stage->state = SHARDED;
    stage->weights->users = 0;
    return CONVOY_OK;
}

/* The sums are kept apart from the means, so that the step can be replayed if another replica is lost. */
static convoy_status finish_reduction(convoy_shards *shards) {
    struct stage *stage = shards->reducing;
    if (!stage)
        return CONVOY_OK;
    shards->reducing = NULL;
    convoy_status status = await(&shards->scatter);
    for (size_t bucket = 0, at = 0; bucket < stage->bucket_count && !status; bucket++) {
        convoy_tensor own = part_of(shards, stage->gradients, piece_of(shards, stage, bucket, shards->self),
                                    CONVOY_F32),
                      sum = own, mean = own;
        sum.data = stage->flats[FLAT_SUM] + at;
        mean.data = stage->flats[FLAT_MEAN] + at;
        struct combine work = {CONVOY_F32,
                               CONVOY_MEAN,
                               shards->divisor * shards->options.shards,
                               shards->inbox->data + at * sizeof(float),
                               own.data,
                               stage->own_count * sizeof(float),
                               shards->options.shards,
                               shards->self,
                               sum.data,
                               own.count};
        memory_run(&shards->place, KERNEL_combine, &work, own.count);
        status = convoy_allreduce(shards->manager, &sum, &mean, CONVOY_MEAN, NULL);
        at += own.count;
    }
    stage->gradients->users = shards->inbox->users = 0;
    stage->gradients = NULL;
    return status;
}

convoy_status convoy_reduce_grad(convoy_shards *shards, uint32_t number, double divisor) {
    struct stage *stage = shards_find(shards, number);
    if (!stage)
        return outcome_of(shards);
    if (!(divisor > 0))
        return shards_refuse(shards, CONVOY_INVALID, "the divisor of stage %u is %g; it must be positive",
                             number, divisor);
    convoy_status status = finish_reduction(shards);
    if (status || (status = take_gradients(shards, stage, number)))
        return status;
    if (!(shards->inbox = pool_take(&shards->inboxes)))
        return shards_refuse(shards, CONVOY_SYSTEM, "there is no memory to reduce stage %u", number);
    stage->reduced = true;
    shards->reducing = stage;
    shards->divisor = divisor;
    for (size_t bucket = 0, at = 0; bucket < stage->bucket_count; bucket++) {
        size_t count = piece_of(shards, stage, bucket, shards->self).count;
        for (uint32_t shard = 0, others = 0; shard < shards->options.shards; shard++)
            if (shard != shards->self) {
                post(shards, &shards->scatter, true, shard,
                     part_of(shards, stage->gradients, piece_of(shards, stage, bucket, shard), CONVOY_F32));
                post(shards, &shards->scatter, false, shard,
                     part_of(shards, shards->inbox, (struct span){others++ * stage->own_count + at, count},
                             CONVOY_F32));
            }
        at += count;
    }
    return launch(shards, &shards->scatter);
}

convoy_status convoy_shards_finish(convoy_shards *shards) {
    if (!shards)
        return CONVOY_SYSTEM;
    convoy_status status = outcome_of(shards) ? outcome_of(shards) : finish_reduction(shards);
    for (uint32_t number = 0; number < shards->stage_limit; number++) {
        struct stage *stage = shards->stages[number];
        if (!stage)
            continue;
        if (!status && (stage->state == GATHERING || !stage->reduced))
            status = shards_refuse(shards, CONVOY_INVALID, "the step ends, but stage %u %s", number,
                                   stage->reduced ? "is still gathering" : "has had no convoy_reduce_grad");
        stage->state = SHARDED;
        stage->reduced = false;
    }
    pool_settle(&shards->weights);
    return status;
}

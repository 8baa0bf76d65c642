#include "training/shards.h"

#include <assert.h>
#include <stdlib.h>

enum direction { FORWARD, BACKWARD };

struct convoy_pipeline {
    convoy_manager *manager;
    convoy_pipeline_options options;
    convoy_tensor *outputs;
    uint32_t row, stride, column; /* This rank is row * stride + column. */
    struct pool pool;
    /* By pair: a stage's output, and the gradient of that. Each stage that touches one is a user, and so is a
     * send until it is issued. */
    struct buffer *(*edges)[2];
};

static convoy_status set_up(convoy_pipeline *pipeline, const convoy_pipeline_options *options,
                            struct error *error) {
    if (!options || options->size < sizeof *options || !options->shards || !options->forward ||
        !options->backward)
        return fail(error, CONVOY_INVALID,
                    "a pipeline's options need their size, shards, and both functions");
    const convoy_schedule *schedule = options->schedule;
    convoy_schedule_shape shape = convoy_schedule_get_shape(schedule);
    if (!shape.is_lowered || (shape.stages > 1 && !options->outputs))
        return fail(error, CONVOY_INVALID, "%s",
                    schedule && schedule->error.status
                        ? schedule->error.text
                        : "a pipeline needs a lowered schedule, and its stages' outputs");
    uint32_t rank = 0, ranks = 1;
    convoy_get_rank(pipeline->manager, &rank, &ranks);
    if (ranks % shape.ranks || ranks / shape.ranks % MAX(options->shards->options.shards, 1))
        return fail(error, CONVOY_INVALID, "a replica of %u ranks cannot run %u rows of %u shards", ranks,
                    shape.ranks, options->shards->options.shards);
    pipeline->options = *options;
    pipeline->stride = ranks / shape.ranks;
    pipeline->row = rank / pipeline->stride;
    pipeline->column = rank % pipeline->stride;
    pipeline->outputs = calloc(shape.stages, sizeof *pipeline->outputs);
    pipeline->edges = calloc(pair_of(schedule, shape.stages, 0), sizeof *pipeline->edges);
    if (!pipeline->outputs || !pipeline->edges)
        return fail_memory(error);
    for (uint32_t stage = 0; stage + 1 < shape.stages; stage++) {
        convoy_tensor *output = &pipeline->outputs[stage];
        *output = options->outputs[stage];
        output->data = NULL;
        if (tensor_check_form(output, "a stage's output", error) ||
            device_check(output, "a stage's output", error))
            return error->status;
        if (output->memory != pipeline->outputs->memory || output->stream != pipeline->outputs->stream)
            return fail(error, CONVOY_INVALID,
                        "the outputs of all stages must be in one memory, on one stream");
        if (schedule->rank_of[stage] == pipeline->row || schedule->rank_of[stage + 1] == pipeline->row)
            pipeline->pool.bytes = MAX(pipeline->pool.bytes, tensor_bytes(output));
    }
    pipeline->pool.place = *pipeline->outputs;
    return CONVOY_OK;
}

convoy_status convoy_pipeline_create(convoy_manager *manager, const convoy_pipeline_options *options,
                                     convoy_pipeline **created) {
    struct error error;
    convoy_pipeline *pipeline = *created = calloc(1, sizeof *pipeline);
    if (pipeline)
        pipeline->manager = manager;
    return refuse_if(manager, pipeline ? set_up(pipeline, options, &error) : fail_memory(&error), &error);
}

void convoy_pipeline_destroy(convoy_pipeline *pipeline) {
    if (!pipeline)
        return;
    pool_free(&pipeline->pool);
    free(pipeline->outputs);
    free(pipeline->edges);
    free(pipeline);
}

/* The edge after `stage`. NULL before the first stage and after the last. */
static struct buffer **edge_of(const convoy_pipeline *pipeline, int stage, uint32_t microbatch,
                               enum direction direction) {
    const convoy_schedule *schedule = pipeline->options.schedule;
    return stage >= 0 && stage + 1 < (int)schedule->shape.stages
               ? &pipeline->edges[pair_of(schedule, (uint32_t)stage, microbatch)][direction]
               : NULL;
}

static convoy_status fill_edge(convoy_pipeline *pipeline, struct buffer **edge, uint32_t users) {
    if (!edge)
        return CONVOY_OK;
    if (!(*edge = pool_take(&pipeline->pool)))
        return convoy_fail(pipeline->manager, CONVOY_SYSTEM, "there is no memory for a stage's output");
    (*edge)->users = users;
    return CONVOY_OK;
}

static convoy_status transfer(convoy_pipeline *pipeline, struct action action) {
    bool sends = action.deed == DO_SEND_F || action.deed == DO_SEND_B;
    bool with_next = action.deed == DO_SEND_F || action.deed == DO_RECV_B;
    int before = action.stage - !with_next;
    struct buffer **edge = edge_of(pipeline, before, action.microbatch, action.deed >= DO_SEND_B);
    convoy_status status = sends ? CONVOY_OK : fill_edge(pipeline, edge, 1);
    if (status || !edge)
        return status;
    assert(*edge); /* The schedule was checked. */
    convoy_tensor tensor = pipeline->outputs[before];
    tensor.data = (*edge)->data;
    uint32_t peer =
        pipeline->options.schedule->rank_of[before + with_next] * pipeline->stride + pipeline->column;
    status = convoy_issue(pipeline->manager,
                          &(convoy_collective){sends ? CONVOY_SEND : CONVOY_RECEIVE, CONVOY_INSIDE_REPLICA,
                                               &tensor, &tensor, .peer = peer},
                          &(*edge)->transfer);
    (*edge)->users -= sends;
    if (!status && sends)
        convoy_future_poll((*edge)->transfer); /* It starts at once then. */
    return status;
}

static void *data_of(struct buffer **edge) {
    return edge && *edge ? (*edge)->data : NULL;
}

static convoy_status compute(convoy_pipeline *pipeline, struct action action, uint64_t batch) {
    const convoy_pipeline_options *options = &pipeline->options;
    bool forward = action.deed == DO_F, for_weights = action.deed == DO_B || action.deed == DO_W;
    struct buffer **edges[] = {edge_of(pipeline, action.stage - 1, action.microbatch, FORWARD),
                               edge_of(pipeline, action.stage, action.microbatch, FORWARD),
                               edge_of(pipeline, action.stage, action.microbatch, BACKWARD),
                               edge_of(pipeline, action.stage - 1, action.microbatch, BACKWARD)};
    struct buffer **needed = edges[forward ? 0 : 2],
                  **made = action.deed == DO_W ? NULL : edges[forward ? 1 : 3];
    convoy_microbatch microbatch = {batch, action.stage, action.microbatch,
                                    .wants_weight_gradients = for_weights};
    convoy_status status =
        convoy_shards_use(options->shards, action.stage, for_weights, &microbatch.parameters);
    if (!status && needed && (*needed)->transfer)
        status = convoy_future_wait((*needed)->transfer, -1);
    if (status || (status = fill_edge(pipeline, made, 2)))
        return status;
    microbatch.input = data_of(edges[0]);
    microbatch.output = data_of(edges[1]);
    microbatch.output_gradient = forward ? NULL : data_of(edges[2]);
    microbatch.input_gradient = forward ? NULL : data_of(made);
    if ((forward ? options->forward : options->backward)(options->context, &microbatch))
        return shards_refuse(options->shards, CONVOY_FAILED, "the %s function of stage %u failed",
                             forward ? "forward" : "backward", action.stage);
    for (size_t i = 0; for_weights && i < LENGTH(edges); i++)
        if (edges[i])
            (*edges[i])->users--;
    return CONVOY_OK;
}

/* Gradients add up over the batches, and are reduced in the last. `batch` is NULL if there is none. */
static convoy_status run_row(convoy_pipeline *pipeline, const uint64_t *batch, bool reduces) {
    const convoy_pipeline_options *options = &pipeline->options;
    const struct row *row = &options->schedule->rows[pipeline->row];
    convoy_status status = CONVOY_OK;
    for (const struct action *action = row->actions; !status && action < row->actions + row->count; action++)
        if (action->deed == DO_REDUCE_GRAD && reduces)
            status =
                convoy_reduce_grad(options->shards, action->stage,
                                   options->sum_microbatches ? 1 : options->schedule->shape.microbatches);
        else if (action->deed == DO_REDUCE_GRAD || !batch)
            continue;
        else if (action->deed >= DO_UNSHARD)
            status = (action->deed == DO_UNSHARD ? convoy_unshard : convoy_reshard)(options->shards,
                                                                                    action->stage);
        else
            status = computes(*action) ? compute(pipeline, *action, *batch) : transfer(pipeline, *action);
    convoy_status settled = pool_settle(&pipeline->pool);
    return status ? status : settled;
}

convoy_status convoy_pipeline_run(convoy_pipeline *pipeline, const uint64_t *batches, size_t batch_count) {
    if (!pipeline || is_error(convoy_outcome(pipeline->manager)))
        return pipeline ? convoy_outcome(pipeline->manager) : CONVOY_SYSTEM;
    convoy_status status = CONVOY_OK;
    for (size_t i = 0; !status && i < MAX(batch_count, 1); i++)
        status = run_row(pipeline, batch_count ? &batches[i] : NULL, i + 1 >= batch_count);
    convoy_status finished = convoy_shards_finish(pipeline->options.shards);
    return status ? status : finished;
}

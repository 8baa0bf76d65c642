/* Runs eight stages on a replica of six ranks, with bf16 weights in several buckets of odd sizes, and checks
 * every value. Every other attempt is vetoed. Usage: pipeline-worker [cuda] */
#include "collectives/device/memory.h"
#include <convoy/convoy.h>
#include <err.h>
#include <stdio.h>

enum { STAGES = 8, SHARDS = 3, PARAMETERS = 3, LONGEST = 1001, MICROBATCHES = 4 };

static const size_t counts[PARAMETERS] = {LONGEST, 2, 500};
static convoy_tensor place;
static uint32_t shard;
static float host[2 * LONGEST];

static void move(void *to, const void *from, size_t bytes) {
    memory_copy(&place, to, from, bytes);
    if (on_device(&place))
        gpu->drain(place.stream, &(struct error){0});
}

static void expect(bool holds, const char *what) {
    if (!holds)
        errx(70, "WRONG RESULT: %s", what);
}

static float weight_of(uint32_t stage, size_t parameter, size_t i) {
    return (float)(stage + parameter + i % 200);
}

/* What passes between the stages names its microbatch, its shard and where it is going. */
static void pass(const convoy_microbatch *part, const void *from, void *to, int direction) {
    int32_t label = (int32_t)((part->index * SHARDS + shard) * STAGES + part->stage), found = label;
    move(&found, from, from ? sizeof found : 0);
    expect(found == label, "a stage got what was meant for another");
    move(to, &(int32_t){label + direction}, to ? sizeof label : 0);
    for (size_t p = 0; p < PARAMETERS; p++) {
        move(host, part->parameters.weights[p], 2 * counts[p]);
        for (size_t i = 0; i < counts[p]; i++)
            expect(float_at(host, CONVOY_BF16, i) == weight_of(part->stage, p, i),
                   "a weight was gathered wrongly");
    }
}

static convoy_status forward(void *unused, const convoy_microbatch *part) {
    (void)unused;
    pass(part, part->input, part->output, 1);
    return CONVOY_OK;
}

static convoy_status backward(void *unused, const convoy_microbatch *part) {
    (void)unused;
    pass(part, part->input, NULL, 0);
    pass(part, part->output_gradient, part->input_gradient, -1);
    for (size_t p = 0; p < PARAMETERS; p++) {
        move(host, part->parameters.gradients[p], counts[p] * sizeof *host);
        for (size_t i = 0; i < counts[p]; i++)
            host[i] += weight_of(part->stage, p, i) + (float)shard - 1;
        move(part->parameters.gradients[p], host, counts[p] * sizeof *host);
    }
    return CONVOY_OK;
}

static convoy_shard add_stage(convoy_shards *shards, uint32_t stage) {
    char names[PARAMETERS][16];
    convoy_parameter parameters[PARAMETERS];
    convoy_shard own = {0};
    for (size_t p = 0; p < PARAMETERS; p++) {
        snprintf(names[p], sizeof *names, "%u.%zu", stage, p);
        parameters[p] = (convoy_parameter){
            names[p], memory_view(&place, memory_allocate(&place, sizeof host), counts[p], CONVOY_F32)};
        for (size_t i = 0; i < counts[p]; i++)
            host[i] = weight_of(stage, p, i);
        move(parameters[p].tensor.data, host, sizeof host);
    }
    convoy_shards_add(shards, stage, parameters, PARAMETERS, &own);
    move(NULL, NULL, 0);
    for (size_t p = 0; p < PARAMETERS; p++)
        memory_free(&place, parameters[p].tensor.data, sizeof host);
    return own;
}

/* The mean of those gradients is the weights. */
static void check_mean(const convoy_shard *own) {
    move(host, own->weights.data, tensor_bytes(&own->weights));
    move(host + LONGEST, own->gradient.data, tensor_bytes(&own->gradient));
    for (size_t i = 0; i < own->weights.count; i++)
        expect(host[i] == host[LONGEST + i], "a mean is wrong");
}

int main(int count, char **arguments) {
    (void)arguments;
    if (count > 1 && device_open(NULL, &(struct error){0}))
        return 2;
    place.memory = count > 1;
    convoy_manager *manager = NULL;
    convoy_shards *shards = NULL;
    convoy_pipeline *pipeline = NULL;
    convoy_schedule *compute = NULL, *schedule = NULL;
    convoy_shard own[STAGES] = {0};
    convoy_tensor outputs[STAGES];
    uint32_t rank = 0, ranks = 0, committed = 0;
    convoy_open(&(convoy_options){sizeof(convoy_options), .steps = 2, .batches_per_step = 2}, &manager);
    convoy_get_rank(manager, &rank, &ranks);
    shard = rank % SHARDS;
    convoy_schedule_generate("Interleaved1F1B", 2, STAGES / 2, MICROBATCHES, &compute);
    convoy_schedule_lower(compute, 2, &schedule);
    convoy_shards_create(manager,
                         &(convoy_shard_options){sizeof(convoy_shard_options), SHARDS, CONVOY_BF16, 8000, 2},
                         &shards);
    for (uint32_t stage = 0; stage < STAGES; stage++) {
        outputs[stage] = memory_view(&place, NULL, 1, CONVOY_I32);
        if (convoy_schedule_rank_of(schedule, stage) == rank / SHARDS)
            own[stage] = add_stage(shards, stage);
    }
    convoy_pipeline_create(manager,
                           &(convoy_pipeline_options){sizeof(convoy_pipeline_options), schedule, shards,
                                                      outputs, forward, backward},
                           &pipeline);
    for (convoy_step step; convoy_next_step(manager, &step) == CONVOY_OK;) {
        if (!step.retries)
            convoy_veto(manager, "told to");
        convoy_pipeline_run(pipeline, step.batches, step.batch_count);
        if (convoy_commit(manager) != CONVOY_OK)
            continue;
        committed++;
        for (uint32_t stage = 0; stage < STAGES; stage++)
            check_mean(&own[stage]);
    }
    int status = convoy_close(manager);
    convoy_pipeline_destroy(pipeline);
    convoy_shards_destroy(shards);
    convoy_schedule_destroy(compute);
    convoy_schedule_destroy(schedule);
    return status ? status : committed != 2;
}

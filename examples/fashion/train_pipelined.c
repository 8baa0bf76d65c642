/* Trains a perceptron of eight layers on Fashion-MNIST. Each layer is a pipeline stage, sharded over some
 * ranks.
 *
 *     convoy run --replicas 2 --ranks 4 -- train-pipelined --shards 2 */
#include "mlp.h"
#include "options.h"

#include <cblas.h>
#include <convoy/convoy.h>
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "Usage: train-pipelined [OPTIONS]\n\n"
    "  --steps N              How many steps to train (1000)\n"
    "  --shards N             Ranks that share each layer (1). The rest form the pipeline.\n"
    "  --schedule NAME|FILE   A name (Interleaved1F1B), or a .csv file of eight stages\n"
    "  --max-active-stages N  Layers that a rank keeps whole (3)\n"
    "  --width N              Of the hidden layers (101)\n"
    "  --data FOLDER          The data set (/usr/share/datasets/fashion-mnist)\n";

enum { STAGES = 8, SAMPLES = 120, MICROBATCHES = 4 };

static struct {
    uint32_t steps, shards, max_active, width;
    const char *schedule, *data;
} settings = {1000, 1, 3, 101, "Interleaved1F1B", "/usr/share/datasets/fashion-mnist"};

static struct dataset data;
static uint32_t shard, microbatches;
static int rows; /* Samples of a microbatch on this rank. */
static float pixels[SAMPLES][PIXELS], *change, loss;
static uint8_t labels[SAMPLES];

static struct layer {
    int inputs, outputs;
    convoy_shard own;
    convoy_tensor momentum;
} layers[STAGES];

/* Returns the stage's input. */
static const float *load(const convoy_microbatch *part) {
    uint64_t samples[SAMPLES], *own = samples + (shard * microbatches + part->index) * (size_t)rows;
    convoy_batch_samples(&(convoy_sampler){data.count, SAMPLES, 1}, part->batch, samples);
    for (int row = 0; row < rows; row++) {
        labels[row] = data.labels[own[row]];
        for (size_t i = 0; !part->input && i < PIXELS; i++)
            pixels[row][i] = ((float)data.images[own[row] * PIXELS + i] - 73) / 90;
    }
    return part->input ? part->input : *pixels;
}

static void apply(const convoy_microbatch *part, const float *input, float *output) {
    const struct layer *layer = &layers[part->stage];
    for (int row = 0; row < rows; row++)
        memcpy(output + row * layer->outputs, part->parameters.weights[1], layer->outputs * sizeof *output);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, layer->outputs, layer->inputs, 1, input,
                layer->inputs, part->parameters.weights[0], layer->inputs, 1, output, layer->outputs);
}

/* The last layer is left to the backward pass, which saves keeping its scores. */
static convoy_status forward(void *unused, const convoy_microbatch *part) {
    (void)unused;
    float *output = part->output;
    if (output)
        apply(part, load(part), output);
    for (int i = 0; output && i < rows * layers[part->stage].outputs; i++)
        output[i] = fmaxf(output[i], 0);
    return CONVOY_OK;
}

static convoy_status backward(void *unused, const convoy_microbatch *part) {
    (void)unused;
    const struct layer *layer = &layers[part->stage];
    const float *input = load(part), *output = part->output, *given = part->output_gradient;
    for (int i = 0; output && i < rows * layer->outputs; i++)
        change[i] = output[i] > 0 ? given[i] : 0;
    if (!output) {
        apply(part, input, change);
        for (int row = 0; row < rows; row++)
            loss += cross_entropy(change + row * CLASSES, labels[row]) * (float)part->wants_weight_gradients;
        cblas_sscal(rows * CLASSES, 1 / (float)rows, change, 1);
    }
    if (part->input_gradient)
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, layer->inputs, layer->outputs, 1, change,
                    layer->outputs, part->parameters.weights[0], layer->inputs, 0, part->input_gradient,
                    layer->inputs);
    if (part->wants_weight_gradients)
        add_layer_gradient(rows, input, layer->inputs, change, layer->outputs, part->parameters.gradients[0],
                           part->parameters.gradients[1]);
    return CONVOY_OK;
}

static void add_layer(convoy_shards *shards, uint32_t stage) {
    struct layer *layer = &layers[stage];
    size_t inputs = (size_t)layer->inputs, outputs = (size_t)layer->outputs;
    float *weights = malloc(inputs * outputs * sizeof *weights);
    if (!weights)
        errx(1, "out of memory");
    srand48(stage);
    for (size_t i = 0; i < inputs * outputs; i++)
        weights[i] = (float)((2 * drand48() - 1) * sqrt(6.0 / layer->inputs));
    char names[2][32];
    snprintf(names[0], sizeof *names, "layers.%u.weight", stage);
    snprintf(names[1], sizeof *names, "layers.%u.bias", stage);
    convoy_parameter parameters[] = {
        {names[0], {weights, inputs * outputs, CONVOY_F32, 2, {outputs, inputs}}},
        {names[1], {NULL, outputs}}};
    convoy_shards_add(shards, stage, parameters, 2, &layer->own);
    convoy_shards_add_state(shards, stage, "momentum", &layer->momentum);
    free(weights);
}

static void train(convoy_manager *manager, convoy_pipeline *pipeline) {
    for (convoy_step step; convoy_next_step(manager, &step) == CONVOY_OK;) {
        loss = 0;
        convoy_pipeline_run(pipeline, step.batches, step.batch_count);
        if (convoy_commit(manager) != CONVOY_OK)
            continue;
        float rate = 0.02F * (1 - (float)step.index / (float)settings.steps);
        for (struct layer *layer = layers; layer < layers + STAGES; layer++)
            descend(layer->own.weights.data, layer->momentum.data, layer->own.gradient.data,
                    layer->momentum.count, rate);
        if (loss > 0 && shard == 0 && (step.index + 1) % 100 == 0)
            printf("step %" PRIu64 ": loss %.3f here, with %u replicas\n", step.index + 1,
                   loss * (float)settings.shards / SAMPLES / (float)step.batch_count, step.member_count);
        fflush(stdout);
    }
}

static void parse_settings(int count, char **arguments) {
    static const struct option options[] = {{"steps", 1, NULL, 0},
                                            {"shards", 1, NULL, 0},
                                            {"max-active-stages", 1, NULL, 0},
                                            {"width", 1, NULL, 0},
                                            {"schedule", 1, NULL, 's'},
                                            {"data", 1, NULL, 'f'},
                                            {"help", 0, NULL, 'h'},
                                            {0}};
    uint32_t *numbers[] = {&settings.steps, &settings.shards, &settings.max_active, &settings.width};
    for (int option, index = 0;
         (option = getopt_long(count, arguments, "h", options, &index)) != -1 || optind < count;)
        if (option == 0) {
            *numbers[index] = parse_number(options[index].name, 1);
        } else if (option == 's' || option == 'f') {
            *(option == 's' ? &settings.schedule : &settings.data) = optarg;
        } else {
            fputs(usage, option == 'h' ? stdout : stderr);
            exit(option == 'h' ? 0 : 2);
        }
}

static convoy_schedule *make_schedule(uint32_t ranks) {
    convoy_schedule *given = NULL, *lowered = NULL;
    uint32_t pipeline_ranks = ranks > settings.shards ? ranks / settings.shards : 1;
    if (strchr(settings.schedule, '.'))
        convoy_schedule_read(settings.schedule, &given);
    else
        convoy_schedule_generate(settings.schedule, pipeline_ranks, STAGES / pipeline_ranks, MICROBATCHES,
                                 &given);
    if (convoy_schedule_get_shape(given).is_lowered)
        return given;
    if (convoy_schedule_lower(given, settings.max_active, &lowered))
        errx(2, "%s", convoy_schedule_error(lowered));
    convoy_schedule_destroy(given);
    return lowered;
}

int main(int count, char **arguments) {
    parse_settings(count, arguments);
    if (!dataset_load(&data, settings.data, "train"))
        return 1;
    convoy_manager *manager = NULL;
    uint32_t rank = 0, ranks = 1;
    convoy_open(&(convoy_options){.size = sizeof(convoy_options), .steps = settings.steps}, &manager);
    convoy_get_rank(manager, &rank, &ranks);
    convoy_schedule *schedule = make_schedule(ranks);
    convoy_schedule_shape shape = convoy_schedule_get_shape(schedule);
    microbatches = shape.microbatches;
    shard = rank % settings.shards;
    rows = (int)(SAMPLES / settings.shards / microbatches);
    if (shape.stages != STAGES || (uint64_t)shape.ranks * settings.shards != ranks ||
        (uint32_t)rows * settings.shards * microbatches != SAMPLES || data.count % SAMPLES ||
        settings.width > 1 << 14)
        errx(2, "this needs 8 stages, ranks = pipeline ranks * shards, shards * microbatches that divides "
                "120, and a width up to 16,384");
    change = calloc((size_t)rows * (settings.width + CLASSES), sizeof *change);

    convoy_shards *shards = NULL;
    convoy_pipeline *pipeline = NULL;
    convoy_tensor outputs[STAGES];
    convoy_shards_create(manager, &(convoy_shard_options){sizeof(convoy_shard_options), settings.shards},
                         &shards);
    for (uint32_t stage = 0; stage < STAGES; stage++) {
        layers[stage] = (struct layer){stage ? (int)settings.width : PIXELS,
                                       stage + 1 < STAGES ? (int)settings.width : CLASSES};
        outputs[stage] = (convoy_tensor){.count = (size_t)rows * settings.width, CONVOY_F32};
        if (convoy_schedule_rank_of(schedule, stage) == rank / settings.shards)
            add_layer(shards, stage);
    }
    convoy_pipeline_create(manager,
                           &(convoy_pipeline_options){sizeof(convoy_pipeline_options), schedule, shards,
                                                      outputs, forward, backward},
                           &pipeline);
    train(manager, pipeline);

    int status = convoy_close(manager);
    convoy_pipeline_destroy(pipeline);
    convoy_shards_destroy(shards);
    convoy_schedule_destroy(schedule);
    dataset_free(&data);
    free(change);
    return status;
}

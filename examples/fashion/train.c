/* Trains a classifier on Fashion-MNIST. Run it alone, or under `convoy run`. */
#include "mlp.h"
#include "options.h"

#include <convoy/convoy.h>
#include <getopt.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

static const char usage[] =
    "Usage: train-fashion [OPTIONS]\n\n"
    "  --steps N             How many steps to train (1000)\n"
    "  --batches-per-step B  A fixed global batch, in batches of 128 (one for each replica)\n"
    "  --step-delay-ms MS    Sleep in each step, as a larger model would compute\n"
    "  --seed N              For the first weights and the order of the data (1)\n"
    "  --data FOLDER         The data set (/usr/share/datasets/fashion-mnist)\n"
    "  --weights FILE        Start from the weights in a safetensors file\n"
    "  --sync-every H        Use DiLoCo: sync each of two fragments once in H steps\n"
    "  --compression KIND    bf16, int8 or fp8; with DiLoCo, with error feedback\n"
    "  --json                Print a line of JSON for each committed step\n"
    "  --loss                Put the loss into those lines too\n";

static struct {
    uint32_t steps, batches_per_step, delay_ms, seed, sync_every;
    convoy_compression compression;
    const char *data, *weights;
    bool json, loss;
} settings = {.steps = 1000, .seed = 1, .data = "/usr/share/datasets/fashion-mnist"};

static struct parameters weights, momentum, own_gradient, mean_gradient;
static convoy_manager *manager;
static convoy_diloco *diloco;

enum { FRAGMENTS = 2 };

static convoy_tensor view(struct parameters *parameters) {
    return (convoy_tensor){.data = parameters, .count = PARAMETER_COUNT, .dtype = CONVOY_F32};
}

static void print_step(uint64_t index, float loss) {
    if (!settings.json && (index + 1) % 100)
        return;
    convoy_progress progress = {.size = sizeof progress};
    convoy_get_progress(manager, &progress);
    if (!settings.json) {
        printf("step %" PRIu64 ": loss %.3f, from %u replicas\n", index + 1, loss, progress.contributors);
    } else {
        uint64_t hash = 0;
        convoy_state_hash(manager, &hash);
        printf("{\"step\": %" PRIu64 ", \"tag\": \"%s\", \"contributors\": %u, \"batches\": [", index,
               progress.tag, progress.contributors);
        for (size_t i = 0; i < progress.batch_count; i++)
            printf("%s%" PRIu64, i ? ", " : "", progress.batches[i]);
        printf("], \"state_hash\": \"%016" PRIx64 "\"", hash);
        if (settings.loss)
            printf(", \"loss\": %.7f", loss);
        puts("}");
    }
    fflush(stdout);
}

/* With names and shapes, so that other tools can make sense of a checkpoint. */
static const convoy_parameter parameters[] = {
    {"hidden.weight", {weights.hidden_weights, HIDDEN *PIXELS, CONVOY_F32, 2, {HIDDEN, PIXELS}}},
    {"hidden.bias", {weights.hidden_biases, HIDDEN, CONVOY_F32}},
    {"output.weight", {weights.output_weights, CLASSES *HIDDEN, CONVOY_F32, 2, {CLASSES, HIDDEN}}},
    {"output.bias", {weights.output_biases, CLASSES, CONVOY_F32}}};

enum { PARAMETERS = sizeof parameters / sizeof *parameters };

/* Sums the loss and its gradient over the batches, and returns the number of samples. */
static size_t compute(const struct dataset *data, const uint64_t *batches, size_t batch_count, float *loss) {
    convoy_sampler sampler = {data->count, BATCH_SIZE, settings.seed};
    memset(&own_gradient, 0, sizeof own_gradient);
    *loss = 0;
    size_t seen = 0;
    for (size_t i = 0; i < batch_count; i++) {
        uint64_t samples[BATCH_SIZE];
        size_t count = convoy_batch_samples(&sampler, batches[i], samples);
        *loss += mlp_add_gradient(&weights, data, samples, count, &own_gradient);
        seen += count;
    }
    if (settings.delay_ms && batch_count)
        nanosleep(&(struct timespec){settings.delay_ms / 1000, settings.delay_ms % 1000 * 1000000L}, NULL);
    return seen;
}

static float rate_at(uint64_t index) {
    return 0.05F * (1 - (float)index / (float)settings.steps);
}

static void train_in_step(const struct dataset *data) {
    for (size_t i = 0; i < PARAMETERS; i++)
        convoy_track(manager, parameters[i].name, &parameters[i].tensor);
    convoy_track(manager, "momentum", &(convoy_tensor){&momentum, PARAMETER_COUNT, CONVOY_F32});
    if (settings.weights)
        convoy_load_weights(manager, settings.weights);

    float own_loss = 0, mean_loss = 0;
    convoy_tensor own = view(&own_gradient), mean = view(&mean_gradient);
    for (convoy_step step; convoy_next_step(manager, &step) == CONVOY_OK;) {
        /* The mean is over samples: an epoch's last batch is short. */
        convoy_set_weight(manager, (double)compute(data, step.batches, step.batch_count, &own_loss));
        convoy_issue(
            manager,
            &(convoy_collective){.input = &own, &mean, CONVOY_MEAN, .compression = settings.compression},
            NULL);
        convoy_allreduce(manager, &(convoy_tensor){&own_loss, 1}, &(convoy_tensor){&mean_loss, 1},
                         CONVOY_MEAN, NULL);
        if (convoy_commit(manager) == CONVOY_OK) {
            mlp_update(&weights, &momentum, &mean_gradient, rate_at(step.index));
            print_step(step.index, mean_loss);
        }
    }
}

/* Each replica steps along its own gradient, and a fragment travels while it takes the last fifth of them. */
static void train_apart(const struct dataset *data) {
    convoy_diloco_options options = {sizeof options,
                                     settings.sync_every,
                                     FRAGMENTS,
                                     .sync_delay = settings.sync_every / FRAGMENTS / 5,
                                     .mix = 0.5F,
                                     .compression = settings.compression,
                                     .error_feedback = settings.compression};
    convoy_diloco_create(manager, parameters, PARAMETERS, &options, &diloco);
    convoy_track_local(manager, "momentum", &(convoy_tensor){&momentum, PARAMETER_COUNT, CONVOY_F32});
    if (settings.weights)
        convoy_load_weights(manager, settings.weights);

    for (convoy_inner_step step; convoy_diloco_next(diloco, &step) == CONVOY_OK;) {
        float loss = 0, seen = (float)compute(data, step.batches, step.batch_count, &loss);
        mlp_update(&weights, &momentum, &own_gradient, rate_at(step.index) / seen);
        print_step(step.index, loss / seen);
    }
}

static convoy_compression parse_compression(void) {
    static const char *const names[] = {"none", "bf16", "int8", "fp8"};
    for (convoy_compression kind = 0; kind <= CONVOY_COMPRESS_FP8; kind++)
        if (!strcasecmp(optarg, names[kind]))
            return kind;
    errx(2, "--compression is \"%s\"; it must be bf16, int8 or fp8", optarg);
}

static void parse_settings(int count, char **arguments) {
    static const struct option options[] = {
        {"steps", 1, NULL, 'n'},         {"batches-per-step", 1, NULL, 'b'},
        {"step-delay-ms", 1, NULL, 'd'}, {"seed", 1, NULL, 's'},
        {"data", 1, NULL, 'f'},          {"weights", 1, NULL, 'w'},
        {"loss", 0, NULL, 'l'},          {"json", 0, NULL, 'j'},
        {"sync-every", 1, NULL, 'e'},    {"compression", 1, NULL, 'c'},
        {"help", 0, NULL, 'h'},          {0}};
    for (int option, index = 0;
         (option = getopt_long(count, arguments, "h", options, &index)) != -1 || optind < count;)
        if (option == 'n' || option == 'b') {
            *(option == 'n' ? &settings.steps : &settings.batches_per_step) =
                parse_number(options[index].name, 1);
        } else if (option == 'd' || option == 's') {
            *(option == 'd' ? &settings.delay_ms : &settings.seed) = parse_number(options[index].name, 0);
        } else if (option == 'e') {
            settings.sync_every = parse_number(options[index].name, FRAGMENTS);
        } else if (option == 'c') {
            settings.compression = parse_compression();
        } else if (option == 'f' || option == 'w') {
            *(option == 'f' ? &settings.data : &settings.weights) = optarg;
        } else if (option == 'j' || option == 'l') {
            *(option == 'j' ? &settings.json : &settings.loss) = true;
        } else {
            fputs(usage, option == 'h' ? stdout : stderr);
            exit(option == 'h' ? 0 : 2);
        }
}

static void leave(int signal) {
    (void)signal;
    convoy_leave(manager); /* NOLINT(bugprone-signal-handler,cert-sig30-c): it is documented as safe here */
}

int main(int count, char **arguments) {
    parse_settings(count, arguments);
    struct dataset training = {0}, test = {0};
    bool ok = dataset_load(&training, settings.data, "train") && dataset_load(&test, settings.data, "t10k");
    if (ok) {
        mlp_initialise(&weights, settings.seed);
        uint32_t period = settings.sync_every ? settings.sync_every / FRAGMENTS : 1;
        settings.steps = (settings.steps + period - 1) / period * period; /* A run ends with a sync. */
        convoy_options options = {.size = sizeof options,
                                  .steps = settings.steps / period,
                                  .batches_per_step = settings.batches_per_step};
        convoy_open(&options, &manager);
        signal(SIGTERM, leave); /* When preempted, finish the step and go. */
        (settings.sync_every ? train_apart : train_in_step)(&training);
        signal(SIGTERM, SIG_DFL);
        bool finished = convoy_outcome(manager) == CONVOY_FINISHED;
        ok = convoy_close(manager) == CONVOY_OK;
        convoy_diloco_destroy(diloco);
        if (finished) {
            printf(settings.json ? "{\"test_accuracy\": %.4f}\n" : "test accuracy %.4f\n",
                   mlp_accuracy(&weights, &test));
        }
    }
    dataset_free(&training);
    dataset_free(&test);
    return !ok;
}

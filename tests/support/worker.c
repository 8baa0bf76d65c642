/* A training loop for scenarios. Its gradients follow from the batch numbers, so it can check every result
 * exactly, and exits with 70 if one is wrong. It prints a line of JSON for each event.
 * SIGTERM makes it leave, and SIGINT cancels. */
#include "base/alloc.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/secret.h"
#include "collectives/device/memory.h"
#include "tests/support/faults.h"
#include <convoy/convoy.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEVER UINT64_MAX

/* Each is given as name=number, or as a bare name for 1. */
#define SETTINGS(X)                                                                                          \
    X(steps, 0)       /* 0: until it is told to leave. */                                                    \
    X(delay_ms, 2)    /* In each step in which it has batches. */                                            \
    X(gradient, 1000) /* Elements. */                                                                        \
    X(ballast, 16384) /* Bytes of state. */                                                                  \
    X(in_place, 0)                                                                                           \
    X(read, 0)     /* Wait for the mean before the commit. */                                                \
    X(gather, 0)   /* Also run a collective that depends on who the members are. */                          \
    X(extremes, 0) /* Also check a sum, a minimum and a maximum. */                                          \
    X(tokens, 0)   /* Weigh the mean by a number of tokens. */                                               \
    X(adam, 0)     /* Keep moments, allocated by the first update. */                                        \
    X(untracked, 0)                                                                                          \
    X(veto_from, NEVER)  /* Veto every attempt from this step on. */                                         \
    X(veto_once, 0)      /* Veto the first attempt at each step that is a multiple of this. */               \
    X(bad_batch, NEVER)  /* Its gradient is NaN, which a continuation vetoes. */                             \
    X(skip_after, NEVER) /* Skip the bad batch after this many retries. */                                   \
    X(spin_at, NEVER)    /* Never finish this step. */                                                       \
    X(spin_after, NEVER) /* Never finish this step's update. */                                              \
    X(flip_at, NEVER)    /* Flip a bit of its state after this step. */                                      \
    X(forgetful, 0)      /* Load the moments wrongly. */                                                     \
    X(samples, 0)        /* Draw batches of 7 from this many, and print those of its own. */                 \
    X(cuda, 0)           /* Keep the ballast on the GPU, and take the gradient there. */                     \
    X(odd_type, 0)                                                                                           \
    X(odd_order, 0)                                                                                          \
    X(hold_ms, 0)                                                                                            \
    X(fork, 0) /* Leave a child around for a few seconds, as a data loader would. */

#define DECLARE(name, usual) uint64_t name;
#define USUAL(name, usual) usual,
#define DESCRIBE(name, usual) {#name, &settings.name},

static struct { SETTINGS(DECLARE) } settings = {SETTINGS(USUAL)};

static convoy_manager *manager;
static struct { int64_t digest, applied; } model;
static uint8_t *ballast;
static float *moments, *own, *mean;
static struct { double sum, least, most; } own_extremes, extremes;
static convoy_tensor place; /* Of the next three, which on the host are the buffers above. */
static void *placed_ballast, *placed_own, *placed_mean;
static convoy_step current;
static int32_t members[1024];
static uint64_t samples[1024], sample_count, ahead[4], ahead_count;

static void expect(bool holds, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "WRONG RESULT: %s\n", what);
    _Exit(70);
}

static void *place_buffer(void *buffer, size_t size) {
    return settings.cuda ? memory_allocate(&place, size) : buffer;
}

static void await_stream(void) {
    expect(!settings.cuda || !gpu->drain(place.stream, &(struct error){0}), "the GPU has failed");
}

static float gradient_of(uint64_t batch, uint32_t rank, size_t element) {
    return batch == settings.bad_batch ? NAN : (float)(batch % 1009 + rank + element % 7);
}

static double tokens_of(uint64_t batch) {
    return settings.tokens ? (double)(1 + batch % 5) : 1;
}

static void print_list(const char *name, const uint64_t *numbers, size_t count) {
    printf(", \"%s\": [", name);
    for (size_t i = 0; i < count; i++)
        printf("%s%" PRIu64, i ? ", " : "", numbers[i]);
    putchar(']');
}

static void print_event(const char *event, uint64_t step, const char *parent) {
    convoy_progress progress = {.size = sizeof progress};
    convoy_get_progress(manager, &progress);
    uint64_t hash = 0, now = clock_us();
    convoy_state_hash(manager, &hash);
    printf("{\"event\": \"%s\", \"time\": %.6f, \"step\": %" PRIu64 ", \"tag\": \"%s\", \"parent\": \"%s\", "
           "\"hash\": \"%016" PRIx64 "\", \"contributors\": %u, \"discarded\": %" PRIu64
           ", \"replays\": %" PRIu64 ", \"heals\": %" PRIu64 ", \"heal_ms\": %.3f",
           event, (double)now / 1e6, step, progress.tag, parent, hash, progress.contributors,
           progress.discarded, progress.replays, progress.heals, progress.last_heal_ms);
    print_list("batches", progress.batches, progress.batch_count);
    print_list("own", current.batches, current.batch_count);
    print_list("samples", samples, sample_count);
    print_list("ahead", ahead, ahead_count);
    puts("}");
    fflush(stdout);
}

static convoy_status save_moments(void *unused, convoy_state *state) {
    (void)unused;
    return moments ? convoy_state_put(state, "first", &(convoy_tensor){moments, settings.gradient})
                   : CONVOY_OK;
}

static convoy_status load_moments(void *unused, const convoy_state *state) {
    (void)unused;
    const convoy_tensor *saved = settings.forgetful ? NULL : convoy_state_find(state, "first");
    free(moments);
    moments =
        saved ? memcpy(malloc(saved->count * sizeof *moments), saved->data, saved->count * sizeof *moments)
              : NULL;
    return CONVOY_OK;
}

static void track_state(void) {
    struct error error;
    expect(!random_fill(&model.digest, sizeof model.digest, &error), "no randomness");
    if (settings.untracked)
        return;
    convoy_track(manager, "model", &(convoy_tensor){&model, 2, CONVOY_I64});
    convoy_track(
        manager, "ballast",
        &(convoy_tensor){placed_ballast, settings.ballast, CONVOY_U8, .memory = place.memory, place.stream});
    if (settings.adam)
        convoy_track_callbacks(manager, "adam", &(convoy_state_callbacks){save_moments, load_moments});
}

static void compute(const convoy_step *step) {
    memset(own, 0, settings.gradient * sizeof *own);
    /* What a replica without batches holds must not count, however extreme. */
    own_extremes.sum = own_extremes.most = step->batch_count ? 0 : 1e9;
    own_extremes.least = -own_extremes.most;
    double tokens = 0;
    sample_count = 0;
    ahead_count = convoy_look_ahead(manager, ahead, LENGTH(ahead));
    for (size_t b = 0; b < step->batch_count; b++) {
        uint64_t batch = step->batches[b];
        if (batch == settings.bad_batch && step->retries >= settings.skip_after) {
            convoy_skip_batch(manager, batch);
            continue;
        }
        for (size_t i = 0; i < settings.gradient; i++)
            own[i] += gradient_of(batch, step->rank, i);
        tokens += tokens_of(batch);
        sample_count +=
            convoy_batch_samples(&(convoy_sampler){settings.samples, 7, 1}, batch, samples + sample_count);
        own_extremes.sum += (double)batch;
        own_extremes.least = 1 + (double)step->batches[0];
        own_extremes.most = -own_extremes.least;
    }
    if (settings.tokens)
        convoy_set_weight(manager, tokens);
    faults_in_compute(step->index);
    while (step->index == settings.spin_at)
        clock_sleep_ms(10);
    if (settings.delay_ms && step->batch_count)
        clock_sleep_ms(settings.delay_ms);
}

static void veto_if_not_a_number(void *result, convoy_status status) {
    if (status == CONVOY_OK && isnan(*(const float *)result))
        convoy_veto(manager, "the mean is not a number");
}

static void reduce_number(double *from, double *to, convoy_reduction reduction) {
    convoy_allreduce(manager, &(convoy_tensor){from, 1, CONVOY_F64}, &(convoy_tensor){to, 1, CONVOY_F64},
                     reduction, NULL);
}

static void reduce_extremes(void) {
    reduce_number(&own_extremes.sum, &extremes.sum, CONVOY_SUM);
    reduce_number(&own_extremes.least, &extremes.least, CONVOY_MIN);
    reduce_number(&own_extremes.most, &extremes.most, CONVOY_MAX);
}

/* The ranks must be in the same attempt at the same step. */
static void check_ranks(const convoy_step *step) {
    static int64_t attempt, sum;
    attempt = (int64_t)step->index * 1000 + step->retries;
    convoy_collective inside = {.scope = CONVOY_INSIDE_REPLICA,
                                .input = &(convoy_tensor){&attempt, 1, CONVOY_I64},
                                .output = &(convoy_tensor){&sum, 1, CONVOY_I64}};
    convoy_future *future = NULL;
    convoy_issue(manager, &inside, &future);
    if (convoy_future_wait(future, -1) == CONVOY_OK)
        expect(sum == attempt * step->ranks, "the ranks of this replica are out of step");
}

static void communicate(const convoy_step *step) {
    convoy_dtype dtype = settings.odd_type ? CONVOY_I32 : CONVOY_F32;
    convoy_future *future = NULL;
    check_ranks(step);
    if (settings.extremes && settings.odd_order)
        reduce_extremes();
    convoy_tensor input = memory_view(&place, placed_own, settings.gradient, dtype),
                  output = memory_view(&place, placed_mean, settings.gradient, dtype);
    memory_copy(&place, placed_own, own, tensor_bytes(&input));
    convoy_allreduce(manager, &input, &output, CONVOY_MEAN, &future);
    if (settings.extremes && !settings.odd_order)
        reduce_extremes();
    memset(members, 0xff, step->member_count * sizeof *members);
    members[step->member] = (int32_t)step->member;
    if (settings.gather)
        convoy_allgather(manager, &(convoy_tensor){&members[step->member], 1, CONVOY_I32},
                         &(convoy_tensor){members, step->member_count, CONVOY_I32}, NULL);
    if (settings.bad_batch != NEVER)
        convoy_future_then(future, veto_if_not_a_number, mean);
    if (settings.read && convoy_future_wait(future, -1) == CONVOY_OK)
        memory_copy(&place, mean, placed_mean, tensor_bytes(&output));
    if (step->index >= settings.veto_from ||
        (settings.veto_once && step->index % settings.veto_once == 0 && !step->retries))
        convoy_veto(manager, "told to");
}

static void check_results(const convoy_step *step) {
    convoy_progress progress = {.size = sizeof progress};
    convoy_get_progress(manager, &progress);
    float sums[7] = {0};
    double weight = 0, batch_sum = 0;
    for (size_t b = 0; b < progress.batch_count; b++) {
        uint64_t batch = progress.batches[b];
        for (size_t i = 0; i < LENGTH(sums) && batch != settings.bad_batch; i++)
            sums[i] += gradient_of(batch, step->rank, i);
        weight += batch != settings.bad_batch ? tokens_of(batch) : 0;
        batch_sum += (double)batch;
    }
    for (size_t i = 0; i < settings.gradient; i++)
        expect(mean[i] == (weight ? sums[i % 7] / (float)weight : 0),
               "the mean is not that of the step's batches");
    double first = 1 + (double)progress.batches[0];
    expect(!settings.extremes ||
               (extremes.sum == batch_sum && extremes.least == first && extremes.most == -first),
           "a sum, minimum or maximum is wrong");
    for (uint32_t i = 0; settings.gather && i < step->member_count; i++)
        expect(members[i] == (int32_t)i, "the all-gather is wrong");
}

static void update(void) {
    model.digest = (int64_t)hash_bytes(mean, settings.gradient * sizeof *mean, (uint64_t)model.digest);
    model.applied++;
    for (size_t i = 0; i < settings.ballast; i += 4096)
        ballast[i] = (uint8_t)model.digest;
    /* Only a part, so that what a heal brought must last. */
    size_t at = (size_t)model.applied * 4096 % MAX(settings.ballast, 1);
    memory_copy(&place, (uint8_t *)placed_ballast + at, ballast + at, 1);
    if (settings.adam && !moments)
        moments = calloc(settings.gradient, sizeof *moments);
    for (size_t i = 0; moments && i < settings.gradient; i++)
        moments[i] = 0.9F * moments[i] + 0.1F * mean[i];
}

static void train(void) {
    convoy_progress before = {.size = sizeof before};
    for (convoy_step step; convoy_next_step(manager, &step) == CONVOY_OK;) {
        current = step;
        uint64_t heals = before.heals;
        convoy_get_progress(manager, &before);
        expect((uint64_t)model.applied == step.index, "the state is not that of this step");
        if (!before.committed || step.retries || before.heals != heals)
            print_event("begin", step.index, "");
        compute(&step);
        communicate(&step);
        convoy_status outcome = convoy_commit(manager);
        if (!settings.read && outcome == CONVOY_OK)
            memory_copy(&place, mean, placed_mean, settings.gradient * sizeof *mean);
        if (!is_error(outcome))
            await_stream();
        if (outcome != CONVOY_OK)
            continue;
        check_results(&step);
        update();
        print_event("commit", step.index, before.tag);
        ballast[1] ^= step.index == settings.flip_at;
        memory_copy(&place, (uint8_t *)placed_ballast + 1, ballast + 1, step.index == settings.flip_at);
        while (step.index == settings.spin_after)
            clock_sleep_ms(10);
    }
}

static bool take_setting(const char *argument) {
    const struct {
        const char *name;
        uint64_t *value;
    } known[] = {SETTINGS(DESCRIBE)};
    size_t length = strcspn(argument, "=");
    if (!strncmp(argument, "fault=", 6))
        return faults_arm(argument + 6);
    for (size_t i = 0; i < LENGTH(known); i++)
        if (strlen(known[i].name) == length && !strncmp(argument, known[i].name, length))
            return text_to_number(argument[length] ? argument + length + 1 : "1", known[i].value);
    return false;
}

static void on_signal(int signal) {
    (signal == SIGTERM ? convoy_leave : convoy_cancel)(manager);
}

int main(int count, char **arguments) {
    for (int i = 1; i < count; i++)
        if (!take_setting(arguments[i])) {
            fprintf(stderr, "worker: cannot use \"%s\"\n", arguments[i]);
            return 2;
        }
    ballast = calloc(settings.ballast, 1);
    own = calloc(settings.gradient, sizeof *own);
    mean = settings.in_place ? own : calloc(settings.gradient, sizeof *mean);
    struct error error;
    if (settings.cuda && device_open(NULL, &error)) {
        fprintf(stderr, "worker: %s\n", error.text);
        return 2;
    }
    if (settings.cuda)
        place = (convoy_tensor){.memory = CONVOY_CUDA, .stream = gpu->stream_create()};
    placed_ballast = place_buffer(ballast, settings.ballast);
    placed_own = place_buffer(own, settings.gradient * sizeof *own);
    placed_mean = settings.in_place ? placed_own : place_buffer(mean, settings.gradient * sizeof *mean);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
    convoy_open(&(convoy_options){.size = sizeof(convoy_options), .steps = settings.steps}, &manager);
    convoy_hold_joiners(manager, (uint32_t)settings.hold_ms);
    track_state();
    if (settings.fork && fork() == 0) {
        sleep(5);
        _exit(convoy_close(manager));
    }
    train();
    signal(SIGTERM, SIG_IGN);
    if (convoy_outcome(manager) != CONVOY_SYSTEM) /* Its stream may never get any further. */
        print_event(convoy_status_name(convoy_outcome(manager)), (uint64_t)model.applied, "");
    int status = convoy_close(manager);
    if (settings.cuda && status != CONVOY_SYSTEM) {
        await_stream();
        gpu->release(placed_ballast, false);
        gpu->release(placed_own, false);
        gpu->release(settings.in_place ? NULL : placed_mean, false);
    }
    return status;
}

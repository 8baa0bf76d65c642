/* Times the library through its public API, in turns with bare sockets that move the same bytes. It forks the
 * replicas itself, takes the lighthouse from the environment, and prints a line of JSON.
 *
 *     measure allreduce PROCESSES BYTES
 *     measure step PROCESSES 0
 *     measure heal | audit | save TENSORS BYTES_EACH */
#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "bench/raw.h"
#include <convoy/convoy.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { ROUNDS = 11 };

static struct raw raw;
static convoy_manager *manager;
static size_t bytes;
static float *input, *output;
static char *state; /* Tracked, so it outlives the manager. */
static long kib_before_open;

static void require(convoy_status status) {
    if (status)
        errx(1, "%s: %s", convoy_status_name(status), convoy_error(manager));
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static void *allocate_touched(size_t size, int fill) {
    void *buffer = malloc(size + 1);
    if (!buffer)
        errx(1, "out of memory");
    return memset(buffer, fill, size);
}

static void open_manager(void) {
    char name[16];
    text_format(name, sizeof name, "replica-%d", raw.self);
    kib_before_open = peak_kib();
    require(convoy_open(
        &(convoy_options){sizeof(convoy_options), .replica = name, .start_replicas = (uint32_t)raw.size},
        &manager));
}

static void run_step(size_t allreduces) {
    convoy_step step;
    convoy_tensor from = {input, bytes / sizeof(float)}, to = {output, from.count};
    require(convoy_next_step(manager, &step));
    for (size_t i = 0; i < allreduces; i++) {
        convoy_future *future = NULL;
        require(convoy_allreduce(manager, &from, &to, CONVOY_MEAN, &future));
        require(convoy_future_wait(future, -1));
    }
    require(convoy_commit(manager));
}

static void run_ours(size_t repeats) {
    if (bytes)
        run_step(repeats);
    for (size_t i = 0; !bytes && i < repeats; i++)
        run_step(0);
}

/* What an all-reduce sends, without any arithmetic: everything to everyone, or a block to each and back. */
static void run_raw(size_t repeats) {
    size_t block = bytes / (size_t)raw.size;
    for (size_t i = 0; i < repeats; i++)
        if (bytes <= 4 * KIB)
            raw_exchange(&raw, (char *)input, MAX(bytes, 1), (char *)output, MAX(bytes, 1), 0);
        else
            for (int half = 0; half < 2; half++)
                raw_exchange(&raw, (char *)input, block, (char *)output, block, block);
}

static double time_us(void (*run)(size_t), size_t repeats) {
    raw_barrier(&raw);
    uint64_t start = clock_us();
    run(repeats);
    return (double)(clock_us() - start) / (double)repeats;
}

static void print_list(const char *name, const double *values) {
    printf("\"%s\": [", name);
    for (int i = 1; i < ROUNDS; i++) /* The first round warms up. */
        printf("%.2f%s", values[i], i + 1 < ROUNDS ? ", " : "], ");
}

static void measure_collectives(void) {
    input = allocate_touched(bytes, 0);
    output = allocate_touched(bytes, 1);
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        input[i] = (float)(i % 1000 + 2 * (size_t)raw.self);
    open_manager();
    static float nothing;
    require(convoy_track(manager, "nothing", &(convoy_tensor){&nothing, 1}));
    size_t repeats = MAX(1, MIN(1000, 64 * MIB / (bytes + 1)));
    double ours[ROUNDS], bare[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        bare[round] = time_us(run_raw, repeats);
        ours[round] = time_us(run_ours, repeats);
        for (size_t i = 0; i < bytes / sizeof(float); i++)
            if (output[i] != (float)(i % 1000 + (size_t)raw.size - 1))
                errx(1, "element %zu of the mean is wrong", i);
    }
    if (raw.self == 0) {
        putchar('{');
        print_list("ours_us", ours);
        print_list("raw_us", bare);
        printf("\"extra_kib\": %ld}\n", peak_kib() - kib_before_open);
    }
}

static void track_tensors(size_t tensors) {
    for (size_t i = 0; i < tensors; i++) {
        char name[32];
        text_format(name, sizeof name, "layers.%zu.weight", i);
        require(convoy_track(manager, name, &(convoy_tensor){state + i * bytes, bytes, CONVOY_U8}));
    }
}

static convoy_progress get_progress(void) {
    convoy_progress progress = {.size = sizeof progress};
    convoy_get_progress(manager, &progress);
    return progress;
}

static void measure_heal(size_t tensors) {
    size_t total = tensors * bytes;
    state = allocate_touched(total, 1);
    raw_barrier(&raw);
    uint64_t start = clock_us();
    raw_exchange(&raw, state, raw.self ? 0 : total, state, raw.self ? total : 0, 0);
    double bare_ms = clock_ms_since(start);
    memset(state, 2 + raw.self, total);
    open_manager();
    track_tensors(tensors);
    run_step(0);
    if (state[0] != 2 || memcmp(state, state + 1, total - 1) != 0)
        errx(1, "the healed state is wrong");
    if (raw.self == 1)
        printf("{\"ours_ms\": %.2f, \"raw_ms\": %.2f, \"extra_kib\": %ld}\n", get_progress().last_heal_ms,
               bare_ms, peak_kib() - kib_before_open - (long)(total / KIB));
}

static void measure_audit(size_t tensors) {
    state = allocate_touched(tensors * bytes, 1);
    open_manager();
    track_tensors(tensors);
    run_step(0);
    convoy_progress before = get_progress();
    uint64_t start = clock_us();
    while (get_progress().audits < before.audits + 3 || get_progress().steps < 100000)
        run_step(0);
    convoy_progress after = get_progress();
    if (raw.self == 0)
        printf("{\"share\": %f, \"each_ms\": %f}\n",
               (after.audit_ms - before.audit_ms) / clock_ms_since(start),
               (after.audit_ms - before.audit_ms) / (double)(after.audits - before.audits));
}

/* What anyone would write: a deep copy into new memory. */
static double time_copy_ms(size_t total) {
    uint64_t start = clock_us();
    char *copy = malloc(total);
    if (!copy)
        errx(1, "out of memory");
    memcpy(copy, state, total);
    double elapsed = clock_ms_since(start);
    if (copy[(size_t)elapsed % total] != *state)
        errx(1, "the copy is wrong");
    free(copy);
    return elapsed;
}

/* With a checkpoint due at every step, the call that asks for the next one makes the copy. */
static void measure_save(size_t tensors) {
    size_t total = tensors * bytes;
    state = allocate_touched(total, 1);
    open_manager();
    track_tensors(tensors);
    run_step(0);
    uint64_t start = clock_us();
    convoy_step step;
    require(convoy_next_step(manager, &step));
    double held_ms = clock_ms_since(start);
    while (!get_progress().checkpoints)
        clock_sleep_ms(1);
    double saved_ms = clock_ms_since(start);
    long extra_kib = peak_kib() - kib_before_open - (long)(total / KIB);
    printf("{\"held_ms\": %.2f, \"saved_ms\": %.2f, \"copy_ms\": %.2f, \"extra_kib\": %ld}\n", held_ms,
           saved_ms, time_copy_ms(total), extra_kib);
}

int main(int count, char **arguments) {
    uint64_t number = 0, size = 0;
    if (count != 4 || !text_to_number(arguments[2], &number) || !text_to_number(arguments[3], &size) ||
        !number)
        errx(2, "see the top of bench/measure.c for the arguments");
    const char *what = arguments[1];
    void (*with_tensors)(size_t) = !strcmp(what, "heal")    ? measure_heal
                                   : !strcmp(what, "audit") ? measure_audit
                                   : !strcmp(what, "save")  ? measure_save
                                                            : NULL;
    bytes = size;
    raw = raw_fork(with_tensors == measure_save ? 1 : with_tensors ? 2 : (int)MIN(number, RAW_LIMIT));
    if (with_tensors)
        with_tensors(number);
    else
        measure_collectives();
    raw_barrier(&raw);
    int failed = convoy_close(manager);
    for (int status = 0; wait(&status) > 0;)
        failed |= status;
    return failed != 0;
}

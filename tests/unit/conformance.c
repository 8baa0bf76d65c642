/* Holds a back end to the contract of collectives/backend.h. Usage: test-conformance BACKEND [cuda] */
#include "collectives/reduce.h"
#include "collectives/scalar.h"
#include "tests/unit/team.h"
#include <math.h>

/* Any member can make any other's input. Unless `wild`, floats get exponents near 0, so that sums round but
 * stay finite. */
static convoy_tensor make_input(uint64_t seed, uint32_t owner, convoy_dtype dtype, size_t count, bool wild) {
    static const uint8_t tops[DTYPE_COUNT] = {
        [CONVOY_F32] = 0x3f, [CONVOY_F64] = 0x3f, [CONVOY_F16] = 0x3c, [CONVOY_BF16] = 0x3f};
    size_t size = dtype_size(dtype);
    uint8_t *bytes = malloc(count * size + 8);
    uint64_t random = seed * 31 + owner;
    for (size_t i = 0; i < count * size; i += 4)
        memcpy(bytes + i, &(uint32_t){(uint32_t)next_random(&random)}, 4);
    for (size_t i = size - 1; tops[dtype] && !wild && i < count * size; i += size)
        bytes[i] = (bytes[i] & 0x80) | tops[dtype];
    return (convoy_tensor){bytes, count, dtype};
}

struct trial {
    uint64_t seed;
    convoy_collective_kind kind;
    convoy_dtype dtype;
    convoy_reduction reduction;
    size_t block; /* Elements. */
    bool in_place;
    uint32_t root;
    double weights[MOST];
};

static struct trial draw_trial(uint64_t seed, uint32_t size) {
    static const size_t limits[] = {2, 40, 3000, 60000, 300000};
    uint64_t random = seed;
    struct trial trial = {.seed = seed};
    trial.kind = next_random(&random) % 3 ? next_random(&random) % CONVOY_SEND : CONVOY_ALLREDUCE;
    trial.dtype = next_random(&random) % DTYPE_COUNT;
    trial.reduction = next_random(&random) % (CONVOY_MAX + 1);
    size_t limit = limits[next_random(&random) % LENGTH(limits)];
    trial.block = next_random(&random) % limit;
    trial.in_place =
        trial.kind == CONVOY_BROADCAST || (trial.kind != CONVOY_ALLTOALL && next_random(&random) % 2);
    trial.root = next_random(&random) % size;
    for (uint32_t i = 0; i < size; i++)
        trial.weights[i] = (double)(next_random(&random) % 4);
    return trial;
}

static void compute_expected(const struct trial *trial, const convoy_tensor *inputs, uint32_t self,
                             uint32_t size, uint8_t *out) {
    size_t bytes = trial->block * dtype_size(trial->dtype);
    size_t offset = trial->kind == CONVOY_REDUCE_SCATTER || trial->kind == CONVOY_ALLTOALL ? self * bytes : 0;
    const void *sources[MOST];
    struct reduction reduction = {trial->dtype, trial->reduction, 0, sources, 0, out, trial->block};
    for (uint32_t i = 0; i < size; i++) {
        const uint8_t *part = (const uint8_t *)inputs[i].data + offset;
        if (trial->kind == CONVOY_ALLGATHER || trial->kind == CONVOY_ALLTOALL)
            memcpy(out + i * bytes, part, bytes);
        if (trial->kind == CONVOY_BROADCAST && i == trial->root)
            memcpy(out, part, bytes);
        if (trial->weights[i] > 0)
            sources[reduction.source_count++] = part;
        reduction.divisor += trial->weights[i];
    }
    if (trial->kind == CONVOY_ALLREDUCE || trial->kind == CONVOY_REDUCE_SCATTER)
        reduce(&reduction);
}

/* NCCL adds floats in an order of its own, and rounds on the way. */
static double tolerance_of(const struct trial *trial) {
    static const double tolerances[DTYPE_COUNT] = {
        [CONVOY_F32] = 1e-5, [CONVOY_F64] = 1e-14, [CONVOY_BF16] = 0.2};
    bool adds = (trial->kind == CONVOY_ALLREDUCE || trial->kind == CONVOY_REDUCE_SCATTER) &&
                trial->reduction <= CONVOY_MEAN;
    return adds && team_memory && !strcmp(team_backend, "nccl") ? tolerances[trial->dtype] : 0;
}

static void check_output(struct member *member, const struct trial *trial, const void *output,
                         const void *expected, size_t bytes) {
    double tolerance = tolerance_of(trial);
    CHECK(tolerance > 0 || !memcmp(output, expected, bytes));
    for (size_t i = 0; tolerance > 0 && i < trial->block; i++)
        CHECK(fabs(trial->dtype == CONVOY_F64 ? ((const double *)output)[i] - ((const double *)expected)[i]
                                              : float_at(output, trial->dtype, i) -
                                                    float_at(expected, trial->dtype, i)) <= tolerance);
    if (tolerance > 0 && trial->kind == CONVOY_ALLREDUCE)
        check_same_everywhere(member, output, bytes);
}

static void run_trial(struct member *member, const struct trial *trial) {
    uint32_t self = member->self, size = member->team->size;
    convoy_collective_kind kind = trial->kind;
    size_t bytes = trial->block * dtype_size(trial->dtype);
    size_t input_blocks = collective_input_blocks(kind, size),
           output_blocks = collective_output_blocks(kind, size);
    convoy_tensor inputs[MOST] = {0};
    for (uint32_t i = 0; i < size; i++)
        inputs[i] = make_input(trial->seed, i, trial->dtype, trial->block * input_blocks,
                               trial->seed % 3 == 0 && tolerance_of(trial) == 0);
    uint8_t *expected = malloc(size * bytes + 1), *space = calloc(2 * bytes * size + 1, 1);
    compute_expected(trial, inputs, self, size, expected);

    size_t input_at = trial->in_place && input_blocks < output_blocks ? self * bytes : 0;
    size_t output_at = !trial->in_place ? size * bytes : input_blocks > output_blocks ? self * bytes : 0;
    CHECK(inputs[self].data);
    memcpy(space + input_at, inputs[self].data, input_blocks * bytes);
    uint8_t *uploaded = upload(member, space, 2 * bytes * size);
    convoy_tensor input = view(member, uploaded + input_at, trial->block * input_blocks, trial->dtype);
    convoy_tensor output = view(member, uploaded + output_at, trial->block * output_blocks, trial->dtype);
    CHECK(!perform(member, (convoy_collective){kind, .input = &input, &output, trial->reduction, trial->root},
                   trial->weights[self]));
    download(member, uploaded, space, 2 * bytes * size);
    check_output(member, trial, space + output_at, expected, output_blocks * bytes);
    CHECK(trial->in_place || !memcmp(space, inputs[self].data, input_blocks * bytes));
    for (uint32_t i = 0; i < size; i++)
        free(inputs[i].data);
    free(expected);
    free(space);
}

static void run_trials(struct member *member) {
    CHECK(!join(member, 1));
    for (uint64_t seed = 0; seed < 120; seed++) {
        struct trial trial = draw_trial(seed * MOST + member->team->size, member->team->size);
        run_trial(member, &trial);
    }
    /* Enough for several rounds and segments. */
    for (convoy_collective_kind kind = 0; kind < CONVOY_SEND && member->team->size == 2; kind++)
        run_trial(member, &(struct trial){
                              1, kind, CONVOY_I64, CONVOY_MAX, 2300001, kind != CONVOY_ALLTOALL, 1, {1, 1}});
}

static void every_collective_gives_the_expected_bits(void **state) {
    (void)state;
    for (uint32_t size = 1; size <= MOST; size++)
        run_team(size, PATIENCE_MS, run_trials);
}

/* Everyone sends first, and more than any buffer on the way can hold. */
static void pass_around(struct member *member) {
    uint32_t size = member->team->size, next = (member->self + 1) % size,
             previous = (member->self + size - 1) % size;
    size_t counts[] = {16 * MIB, 0, 5};
    convoy_tensor hosted[6], tensors[6];
    struct collective operations[6];
    CHECK(!join(member, 1));
    for (size_t i = 0; i < 6; i++) {
        hosted[i] = make_input(i, member->self, CONVOY_U8, counts[i % 3], true);
        tensors[i] = view(member, upload(member, hosted[i].data, counts[i % 3]), counts[i % 3], CONVOY_U8);
        operations[i] =
            prepare(member, (convoy_collective){i < 3 ? CONVOY_SEND : CONVOY_RECEIVE, .input = &tensors[i],
                                                &tensors[i], .peer = i < 3 ? next : previous});
    }
    for (size_t i = 0; i < 6; i++)
        group_submit(member->group, &operations[i]);
    for (size_t i = 0; i < 6; i++)
        CHECK(!finish(member, &operations[i]));
    for (size_t i = 0; i < 6; i++) {
        convoy_tensor expected =
            make_input(i % 3, i < 3 ? member->self : previous, CONVOY_U8, counts[i % 3], true);
        download(member, tensors[i].data, hosted[i].data, expected.count);
        CHECK(!memcmp(hosted[i].data, expected.data, expected.count));
        free(expected.data);
        free(hosted[i].data);
    }
}

static void sends_and_receives_run_together_and_in_order(void **state) {
    (void)state;
    run_team(2, PATIENCE_MS, pass_around);
    run_team(3, PATIENCE_MS, pass_around);
}

static convoy_status sum_zeros(struct member *member, size_t count) {
    float *zeros = calloc(count, sizeof *zeros);
    convoy_tensor tensor = view(member, upload(member, zeros, count * sizeof *zeros), count, CONVOY_F32);
    convoy_status status = perform(member, (convoy_collective){.input = &tensor, &tensor}, 1);
    download(member, tensor.data, zeros, 0);
    free(zeros);
    return status;
}

static void disagree(struct member *member) {
    for (size_t count = 10; count < 10000000; count *= 1000) {
        CHECK(!join(member, count));
        CHECK(sum_zeros(member, member->self == 1 ? 7 : count) == CONVOY_MISMATCH);
        CHECK(strstr(member->error.text, "beta") && strstr(member->error.text, "f32[7]"));
        for (uint32_t i = 0; i < 3; i++)
            CHECK(member->group->suspects[i] == ((i == 1) != (member->self == 1)));
        pthread_barrier_wait(&member->team->barrier);
    }
}

static void different_collectives_are_found_and_named(void **state) {
    (void)state;
    run_team(3, PATIENCE_MS, disagree);
}

/* The last member never issues anything. It raises the others' alarms, at moments that vary. */
static void abort_and_rejoin(struct member *member) {
    struct team *team = member->team;
    for (uint64_t round = 1; round <= 20; round++) {
        CHECK(!join(member, round));
        pthread_barrier_wait(&team->barrier);
        if (member->self == 2) {
            clock_sleep_ms(round % 4);
            alarm_raise(&team->members[0].alarm);
            alarm_raise(&team->members[1].alarm);
        } else {
            uint64_t start = clock_ms();
            CHECK(sum_zeros(member, round % 2 ? 3 : 2000000) == CONVOY_PENDING);
            CHECK(clock_ms() < start + PATIENCE_MS);
        }
        pthread_barrier_wait(&team->barrier);
        alarm_clear(&member->alarm);
    }
    CHECK(!join(member, 100) && !sum_zeros(member, 100000));
}

static void an_abort_frees_the_buffers_and_the_endpoint_serves_again(void **state) {
    (void)state;
    run_team(3, PATIENCE_MS, abort_and_rejoin);
}

static void lose_a_member(struct member *member) {
    CHECK(!join(member, 1));
    pthread_barrier_wait(&member->team->barrier);
    if (member->self == 1) {
        group_close(member->group);
        member->group = NULL;
        return;
    }
    CHECK(sum_zeros(member, 1000000) == CONVOY_UNREACHABLE);
    CHECK(strstr(member->error.text, "beta"));
    CHECK(member->group->suspects[1] && !member->group->suspects[2 - member->self]);
}

static void a_lost_member_is_the_only_suspect(void **state) {
    (void)state;
    run_team(3, PATIENCE_MS, lose_a_member);
}

static void bring_the_wrong_secret(struct member *member) {
    member->secret = member->self ? "guess" : member->secret;
    CHECK(join(member, 1) == CONVOY_UNREACHABLE);
    CHECK(member->group->suspects[!member->self]);
}

static void a_member_without_the_secret_cannot_connect(void **state) {
    (void)state;
    run_team(2, 300, bring_the_wrong_secret);
}

static void compress_trials(struct member *member) {
    CHECK(!join(member, 1));
    for (uint64_t seed = 0; seed < 36; seed++)
        compression_trial(member, seed);
}

static void compressed_sums_are_close_and_the_same_on_every_member(void **state) {
    (void)state;
    for (uint32_t size = 1; size <= 3; size++)
        run_team(size, PATIENCE_MS, compress_trials);
}

int main(int count, char **arguments) {
    CHECK(count == 2 || (count == 3 && !strcmp(arguments[2], "cuda")));
    team_backend = arguments[1];
    team_memory = count == 3 ? CONVOY_CUDA : CONVOY_HOST;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_collective_gives_the_expected_bits),
        cmocka_unit_test(compressed_sums_are_close_and_the_same_on_every_member),
        cmocka_unit_test(sends_and_receives_run_together_and_in_order),
        cmocka_unit_test(different_collectives_are_found_and_named),
        cmocka_unit_test(an_abort_frees_the_buffers_and_the_endpoint_serves_again),
        cmocka_unit_test(a_lost_member_is_the_only_suspect),
        cmocka_unit_test(a_member_without_the_secret_cannot_connect),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

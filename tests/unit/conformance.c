/* Holds a back end to the contract of collectives/backend.h. Usage: conformance BACKEND. Members are threads.
 */
#include "collectives/backend.h"
#include "collectives/reduce.h"
#include "tests/unit/unit.h"
#include <unistd.h>

enum { MOST = 5, PATIENCE_MS = 30000 };

static const struct backend *backend;

struct member {
    struct team *team;
    uint32_t self;
    const char *secret;
    struct alarm alarm;
    struct endpoint *endpoint;
    struct group *group;
    struct error error;
};

struct team {
    uint32_t size;
    uint64_t link_timeout_ms;
    void (*act)(struct member *member);
    pthread_barrier_t barrier;
    struct peer peers[MOST];
    struct member members[MOST];
};

static convoy_status join(struct member *member, uint64_t id) {
    const struct team *team = member->team;
    if (member->group)
        backend->close(member->group);
    struct membership membership = {id,          member->secret,        member->self,  team->size,
                                    team->peers, team->link_timeout_ms, &member->alarm};
    CHECK(!backend->open(member->endpoint, &membership, &member->group, &member->error));
    return backend->advance(member->group, clock_ms() + PATIENCE_MS, &member->error);
}

static void *run_member(void *argument) {
    struct member *member = argument;
    member->team->act(member);
    pthread_barrier_wait(&member->team->barrier);
    return NULL;
}

static void run_team(uint32_t size, uint64_t link_timeout_ms, void (*act)(struct member *)) {
    static const char *const names[MOST] = {"alpha", "beta", "gamma", "delta", "epsilon"};
    struct team team = {size, link_timeout_ms, act};
    struct address host;
    struct error error;
    CHECK(!address_parse("127.0.0.1:0", &host, &error) && !pthread_barrier_init(&team.barrier, NULL, size));
    for (uint32_t i = 0; i < size; i++) {
        struct member *member = &team.members[i];
        *member = (struct member){&team, i, "secret"};
        CHECK(alarm_init(&member->alarm) && !backend->listen(&host, &member->endpoint, &error));
        team.peers[i] = (struct peer){names[i], member->endpoint->address};
    }
    in_parallel(run_member, team.members, sizeof *team.members, size);
    for (uint32_t i = 0; i < size; i++) {
        if (team.members[i].group)
            backend->close(team.members[i].group);
        backend->unlisten(team.members[i].endpoint);
        close(team.members[i].alarm.descriptor);
    }
}

static struct collective prepare(struct member *member, convoy_collective request) {
    struct collective collective;
    CHECK(!collective_prepare(&collective, &request, member->self, member->team->size, &member->error));
    return collective;
}

static convoy_status finish(struct member *member, const struct collective *collective) {
    convoy_status status = CONVOY_OK;
    while (!status && !collective->done)
        status = backend->advance(member->group, clock_ms() + PATIENCE_MS, &member->error);
    return status;
}

static convoy_status perform(struct member *member, convoy_collective request, double weight) {
    struct collective collective = prepare(member, request);
    collective.weight = weight;
    backend->submit(member->group, &collective);
    convoy_status status = finish(member, &collective);
    if (status)
        backend->abort(member->group);
    return status;
}

/* Any member can make any other's input. Floats get exponents near 0, so that sums round but stay finite. */
static convoy_tensor make_input(uint64_t seed, uint32_t owner, convoy_dtype dtype, size_t count) {
    static const uint8_t tops[DTYPE_COUNT] = {
        [CONVOY_F32] = 0x3f, [CONVOY_F64] = 0x3f, [CONVOY_F16] = 0x3c, [CONVOY_BF16] = 0x3f};
    size_t size = dtype_size(dtype);
    uint8_t *bytes = malloc(count * size + 8);
    uint64_t random = seed * 31 + owner;
    for (size_t i = 0; i < count * size; i += 4)
        memcpy(bytes + i, &(uint32_t){(uint32_t)next_random(&random)}, 4);
    for (size_t i = size - 1; tops[dtype] && i < count * size; i += size)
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

static void run_trial(struct member *member, const struct trial *trial) {
    uint32_t self = member->self, size = member->team->size;
    convoy_collective_kind kind = trial->kind;
    size_t bytes = trial->block * dtype_size(trial->dtype);
    size_t input_blocks = kind == CONVOY_REDUCE_SCATTER || kind == CONVOY_ALLTOALL ? size : 1;
    size_t output_blocks = kind == CONVOY_ALLGATHER || kind == CONVOY_ALLTOALL ? size : 1;
    convoy_tensor inputs[MOST] = {0};
    for (uint32_t i = 0; i < size; i++)
        inputs[i] = make_input(trial->seed, i, trial->dtype, trial->block * input_blocks);
    uint8_t *expected = malloc(size * bytes + 1), *space = malloc(2 * bytes * size + 1);
    compute_expected(trial, inputs, self, size, expected);

    convoy_tensor input = {space, trial->block * input_blocks, trial->dtype};
    convoy_tensor output = {space + (trial->in_place ? 0 : size * bytes), trial->block * output_blocks,
                            trial->dtype};
    if (trial->in_place && input_blocks != output_blocks)
        (kind == CONVOY_ALLGATHER ? &input : &output)->data = space + self * bytes;
    CHECK(inputs[self].data);
    memcpy(input.data, inputs[self].data, input_blocks * bytes);
    CHECK(!perform(member, (convoy_collective){kind, .input = &input, &output, trial->reduction, trial->root},
                   trial->weights[self]));
    CHECK(!memcmp(output.data, expected, output_blocks * bytes));
    CHECK(trial->in_place || !memcmp(input.data, inputs[self].data, input_blocks * bytes));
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
    convoy_tensor sent[3], received[3];
    struct collective operations[6];
    CHECK(!join(member, 1));
    for (size_t i = 0; i < 3; i++) {
        sent[i] = make_input(i, member->self, CONVOY_U8, counts[i]);
        received[i] = make_input(9, 0, CONVOY_U8, counts[i]);
        operations[i] = prepare(member, (convoy_collective){CONVOY_SEND, .input = &sent[i], .peer = next});
        operations[3 + i] =
            prepare(member, (convoy_collective){CONVOY_RECEIVE, .output = &received[i], .peer = previous});
    }
    for (size_t i = 0; i < 6; i++)
        backend->submit(member->group, &operations[i]);
    for (size_t i = 0; i < 6; i++)
        CHECK(!finish(member, &operations[i]));
    for (size_t i = 0; i < 3; i++) {
        convoy_tensor expected = make_input(i, previous, CONVOY_U8, counts[i]);
        CHECK(!memcmp(received[i].data, expected.data, counts[i]));
        free(expected.data);
        free(sent[i].data);
        free(received[i].data);
    }
}

static void sends_and_receives_run_together_and_in_order(void **state) {
    (void)state;
    run_team(2, PATIENCE_MS, pass_around);
    run_team(3, PATIENCE_MS, pass_around);
}

static convoy_status sum_zeros(struct member *member, size_t count) {
    convoy_tensor tensor = {calloc(count, sizeof(float)), count};
    convoy_status status = perform(member, (convoy_collective){.input = &tensor, &tensor}, 1);
    free(tensor.data);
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
        backend->close(member->group);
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

int main(int count, char **arguments) {
    struct error error;
    CHECK(count == 2 && !backend_find(arguments[1], &backend, &error));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_collective_gives_the_expected_bits),
        cmocka_unit_test(sends_and_receives_run_together_and_in_order),
        cmocka_unit_test(different_collectives_are_found_and_named),
        cmocka_unit_test(an_abort_frees_the_buffers_and_the_endpoint_serves_again),
        cmocka_unit_test(a_lost_member_is_the_only_suspect),
        cmocka_unit_test(a_member_without_the_secret_cannot_connect),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

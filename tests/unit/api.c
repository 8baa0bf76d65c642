/* The public API, with replicas as threads and a lighthouse in the same process. */
#include "lighthouse/service.h"
#include "tests/unit/unit.h"
#include "transport/rpc.h"
#include <convoy/convoy.h>
#include <stdatomic.h>

enum { REPLICAS = 3, LARGE = 300000 };

#define F32(pointer, count) (&(convoy_tensor){pointer, count, CONVOY_F32})

static struct address listening;
static char lighthouse_address[ADDRESS_TEXT_SIZE];
static pthread_barrier_t barrier;

struct replica {
    const char *job;
    char name[2];
    void (*act)(convoy_manager *manager, const convoy_step *step);
};

static void stay_quiet(void *context, convoy_log_level level, const char *line) {
    (void)context, (void)level, (void)line;
}

static void *run_replica(void *argument) {
    const struct replica *replica = argument;
    convoy_manager *manager = NULL;
    convoy_step step;
    float weight = 0;
    convoy_options options = {sizeof options,   lighthouse_address, replica->job, replica->name,
                              "token",          .ranks = 1,         .steps = 1,   .start_replicas = REPLICAS,
                              .log = stay_quiet};
    CHECK(!convoy_open(&options, &manager) && !convoy_track(manager, "weight", F32(&weight, 1)));
    CHECK(!convoy_next_step(manager, &step) && step.member_count == REPLICAS);
    replica->act(manager, &step);
    CHECK(convoy_next_step(manager, &step) == CONVOY_FINISHED && !convoy_close(manager));
    return NULL;
}

/* Runs a job of one step, which `act` must commit. */
static void run_job(const char *job, void (*act)(convoy_manager *, const convoy_step *)) {
    struct replica replicas[REPLICAS] = {{job, "a", act}, {job, "b", act}, {job, "c", act}};
    in_parallel(run_replica, replicas, sizeof *replicas, REPLICAS);
}

struct watcher {
    const float *result;
    atomic_int calls;
    convoy_status status;
    float seen;
};

static void take_note(void *context, convoy_status status) {
    struct watcher *watcher = context;
    watcher->status = status;
    watcher->seen = watcher->result[LARGE - 1];
    atomic_fetch_add(&watcher->calls, 1);
}

/* The last member holds back, so the others' futures stay pending. Then each learns the result its own way.
 */
static void use_futures(convoy_manager *manager, const convoy_step *step) {
    float *data = calloc(LARGE, sizeof *data);
    data[LARGE - 1] = (float)(3 * step->member + 3);
    convoy_future *future = NULL;
    struct watcher watcher = {data};
    if (step->member < 2) {
        CHECK(!convoy_allreduce(manager, F32(data, LARGE), F32(data, LARGE), CONVOY_MEAN, &future));
        CHECK(convoy_future_poll(future) == CONVOY_PENDING &&
              convoy_future_wait(future, 20) == CONVOY_PENDING);
    }
    pthread_barrier_wait(&barrier);
    if (step->member == 2)
        CHECK(!convoy_allreduce(manager, F32(data, LARGE), F32(data, LARGE), CONVOY_MEAN, &future));
    CHECK(!convoy_future_then(future, take_note, &watcher));
    while (step->member == 0 && convoy_future_poll(future) == CONVOY_PENDING)
        clock_sleep_ms(1);
    CHECK(step->member != 1 || !convoy_future_wait(future, -1));
    while (step->member == 2 && !atomic_load(&watcher.calls)) /* No call drives this transfer. */
        clock_sleep_ms(1);
    CHECK(data[LARGE - 1] == 6);
    CHECK(!convoy_commit(manager) && watcher.calls == 1 && watcher.status == CONVOY_OK && watcher.seen == 6);
    CHECK(!convoy_future_then(future, take_note, &watcher) && watcher.calls == 2);
    free(data);
}

static void a_mean_is_divided_before_any_wait_poll_or_continuation_sees_it(void **state) {
    (void)state;
    run_job("futures", use_futures);
}

static void use_every_collective(convoy_manager *manager, const convoy_step *step) {
    uint32_t self = step->member, next = (self + 1) % REPLICAS, previous = (self + 2) % REPLICAS;
    float me = (float)self, blocks[REPLICAS] = {10 * me, 10 * me + 1, 10 * me + 2};
    float shared = me, gathered[REPLICAS], scattered = 0, exchanged[REPLICAS], received = -1;
    convoy_broadcast(manager, F32(&shared, 1), 2, NULL);
    convoy_allgather(manager, F32(&me, 1), F32(gathered, REPLICAS), NULL);
    convoy_reduce_scatter(manager, F32(blocks, REPLICAS), F32(&scattered, 1), CONVOY_MEAN, NULL);
    convoy_alltoall(manager, F32(blocks, REPLICAS), F32(exchanged, REPLICAS), NULL);
    convoy_future *future = NULL;
    convoy_receive(manager, F32(&received, 1), previous, &future);
    CHECK(convoy_future_wait(future, 20) ==
          CONVOY_PENDING); /* The sends come while the receives are under way. */
    pthread_barrier_wait(&barrier);
    convoy_send(manager, F32(&me, 1), next, NULL);
    CHECK(!convoy_commit(manager) && shared == 2 && scattered == 10 + me && received == (float)previous);
    for (int i = 0; i < REPLICAS; i++)
        CHECK(gathered[i] == (float)i && exchanged[i] == (float)(10 * i) + me);
}

static void every_collective_works_through_a_manager(void **state) {
    (void)state;
    run_job("collectives", use_every_collective);
}

static void veto_then_commit(convoy_manager *manager, const convoy_step *step) {
    float one = 1, sum = 0;
    convoy_future *future = NULL;
    convoy_allreduce(manager, F32(&one, 1), F32(&sum, 1), CONVOY_SUM, &future);
    if (step->member == 1)
        convoy_veto(manager, "no");
    CHECK(convoy_commit(manager) == CONVOY_DISCARDED && convoy_future_poll(future) == CONVOY_DISCARDED);
    convoy_step again;
    CHECK(!convoy_next_step(manager, &again) && again.index == 0 && again.retries == 1);
    CHECK(again.batch_count == 1 && again.batches[0] == again.member && !convoy_commit(manager));
}

static void a_discarded_step_comes_again_unchanged(void **state) {
    (void)state;
    run_job("veto", veto_then_commit);
}

/* Each member adds its gradients in another order, and leaves out the one whose number it has. */
static void use_buckets(convoy_manager *manager, const convoy_step *step) {
    enum { COUNT = 7, UNUSED = 5 };
    static const convoy_tensor shapes[COUNT] = {{NULL, 3},  {NULL, 1000}, {NULL, 0}, {NULL, 7, CONVOY_I32},
                                                {NULL, 60}, {NULL, 900},  {NULL, 5}};
    float gradient[1000];
    int32_t integers[7] = {[6] = 30};
    for (size_t i = 0; i < LENGTH(gradient); i++)
        gradient[i] = 6;
    convoy_buckets *buckets = NULL;
    convoy_bucket_options options = {sizeof options, 1024, .in_place = step->member == 1};
    CHECK(!convoy_buckets_create(shapes, COUNT, &options, &buckets) && convoy_buckets_count(buckets) == 4);
    convoy_buckets_begin(buckets);
    for (size_t turn = 0; turn < COUNT; turn++) {
        size_t i = (turn * (2 + step->member)) % COUNT;
        if (i != UNUSED && i != step->member)
            CHECK(!convoy_buckets_add(buckets, manager, i, i == 3 ? (void *)integers : gradient));
    }
    CHECK(!convoy_buckets_finish(buckets, manager, NULL) && !convoy_commit(manager));
    for (size_t i = 0; i < COUNT; i++) {
        const float *mean = convoy_buckets_mean(buckets, i);
        CHECK(convoy_buckets_used(buckets)[i] == (i != UNUSED));
        for (size_t j = 0; i != 3 && j < shapes[i].count; j++)
            CHECK(mean[j] == (i == UNUSED ? 0.0F : i < REPLICAS ? 4.0F : 6.0F));
    }
    CHECK(((const int32_t *)convoy_buckets_mean(buckets, 3))[6] == 30);
    convoy_buckets_destroy(buckets);
}

static void buckets_leave_in_one_order_however_they_fill(void **state) {
    (void)state;
    run_job("buckets", use_buckets);
}

static void send_malformed(struct rpc_loop *loop, const char *bytes, size_t size, const char *expected) {
    rpc_send(rpc_connect(loop, &listening, NULL),
             (struct packet){memcpy(malloc(size + 1), bytes, size), size});
    struct rpc_event event = rpc_next(loop, clock_ms() + 30000);
    const char *problem = NULL;
    Wire__Order *order = wire_read_order(event.data, event.size, &(Wire__Quorum *){NULL}, &problem);
    CHECK(order && order->body_case == WIRE__ORDER__BODY_DISMISSAL &&
          strstr(order->dismissal->text, expected));
    CHECK(rpc_next(loop, clock_ms() + 30000).kind == RPC_CLOSED);
    wire_free(order);
}

static void talk_nonsense_meanwhile(convoy_manager *manager, const convoy_step *step) {
    struct rpc_loop *loop = NULL;
    struct error error;
    if (step->member == 0) {
        CHECK(!rpc_loop_create("token", &loop, &error));
        send_malformed(loop, "\xff\xff\xff", 3, "the bytes are not a request");
        send_malformed(loop, "", 0, "of no known kind");
        send_malformed(loop, "\x0a\x02\x08\x63", 4, "different protocol versions");
        send_malformed(loop, "\x0a\x02\x08\x01", 4, "names of a job and a replica");
        send_malformed(loop, "\x12\x00", 2, "out of turn");
        rpc_loop_destroy(loop);
    }
    CHECK(!convoy_commit(manager));
}

static void a_malformed_message_is_answered_with_its_fault(void **state) {
    (void)state;
    run_job("nonsense", talk_nonsense_meanwhile);
}

static convoy_manager *open_alone(bool in_step) {
    convoy_manager *manager = NULL;
    convoy_step step;
    CHECK(!convoy_open(&(convoy_options){sizeof(convoy_options), .ranks = 1, .log = stay_quiet}, &manager));
    CHECK(!in_step || !convoy_next_step(manager, &step));
    return manager;
}

static void expect_invalid(convoy_manager *manager, const char *words) {
    convoy_step step;
    assert_int_equal(convoy_next_step(manager, &step), CONVOY_INVALID);
    if (!strstr(convoy_error(manager), words))
        fail_msg("\"%s\" lacks \"%s\"", convoy_error(manager), words);
    assert_int_equal(convoy_close(manager), CONVOY_INVALID);
}

#define EXPECT_INVALID(in_step, calls, words)                                                                \
    do {                                                                                                     \
        convoy_manager *m = open_alone(in_step);                                                             \
        calls;                                                                                               \
        expect_invalid(m, words);                                                                            \
    } while (0)

static void misuse_ends_the_loop_with_a_message(void **state) {
    (void)state;
    float data[4] = {0};
    EXPECT_INVALID(true, (void)m, "convoy_commit was not called");
    EXPECT_INVALID(false, convoy_commit(m), "call convoy_next_step first");
    EXPECT_INVALID(false, convoy_broadcast(m, F32(data, 1), 0, NULL), "belongs between");
    EXPECT_INVALID(true, convoy_broadcast(m, F32(data, 1), 3, NULL), "cannot name member 3");
    EXPECT_INVALID(true, convoy_allreduce(m, F32(data, 2), F32(data + 1, 2), CONVOY_SUM, NULL), "overlap");
    EXPECT_INVALID(true, convoy_allreduce(m, F32(data, 1), F32(data + 1, 3), CONVOY_SUM, NULL),
                   "f32[1] into f32[3]");
    EXPECT_INVALID(true, convoy_allreduce(m, NULL, F32(data, 1), CONVOY_SUM, NULL), "has no data");
    EXPECT_INVALID(true, convoy_broadcast(m, F32((char *)data + 1, 1), 0, NULL), "not aligned for f32");
    EXPECT_INVALID(true, convoy_set_weight(m, -1), "not negative");
    EXPECT_INVALID(
        true, (convoy_allreduce(m, F32(data, 1), F32(data, 1), CONVOY_MEAN, NULL), convoy_set_weight(m, 1)),
        "before the step's first mean");
    EXPECT_INVALID(true, convoy_skip_batch(m, 5), "batch 5 was not dealt");
    EXPECT_INVALID(true, convoy_track(m, "late", F32(data, 1)), "before the first convoy_next_step");
    EXPECT_INVALID(false, convoy_track(m, "__metadata__", F32(data, 1)), "cannot name state");
    EXPECT_INVALID(false, (convoy_track(m, "w", F32(data, 1)), convoy_track_local(m, "w", F32(data, 1))),
                   "\"w\" is taken");
    convoy_manager *manager = NULL;
    convoy_open(&(convoy_options){0}, &manager);
    expect_invalid(manager, "set it to sizeof(convoy_options)");
}

int main(void) {
    struct lighthouse *lighthouse = NULL;
    struct logger logger = {CONVOY_LOG_ERROR};
    struct error error;
    CHECK(!clearenv() && !pthread_barrier_init(&barrier, NULL, REPLICAS) &&
          !address_parse("127.0.0.1:0", &listening, &error));
    CHECK(!lighthouse_start(&(struct lighthouse_options){"token", &logger, true}, &listening, &lighthouse,
                            &error));
    address_format(&listening, lighthouse_address);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mean_is_divided_before_any_wait_poll_or_continuation_sees_it),
        cmocka_unit_test(every_collective_works_through_a_manager),
        cmocka_unit_test(a_discarded_step_comes_again_unchanged),
        cmocka_unit_test(buckets_leave_in_one_order_however_they_fill),
        cmocka_unit_test(a_malformed_message_is_answered_with_its_fault),
        cmocka_unit_test(misuse_ends_the_loop_with_a_message),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    lighthouse_stop(lighthouse);
    return failures;
}

/* The plan of buckets, and the order that the calls on a stage must keep. One process, without a lighthouse.
 */
#include "tests/unit/unit.h"
#include <convoy/convoy.h>

static void buckets_close_at_the_cap_divided_by_the_tensor_parallel_degree(void **state) {
    (void)state;
    static const size_t mebibytes[] = {200, 200, 200, 600, 100, 100, 300, 1}; /* Of bf16 weights. */
    static const size_t expected[][LENGTH(mebibytes)] = {{0, 0, 1, 2, 3, 3, 3, 4}, {0, 1, 2, 3, 4, 4, 5, 6}};
    convoy_parameter parameters[LENGTH(mebibytes)];
    size_t buckets[LENGTH(mebibytes)];
    for (size_t i = 0; i < LENGTH(mebibytes); i++)
        parameters[i] = (convoy_parameter){.tensor.count = mebibytes[i] * MIB / 2};
    for (uint32_t degree = 1; degree <= 2; degree++) {
        convoy_shard_options options = {sizeof options, .dtype = CONVOY_BF16, .tensor_parallel = degree};
        assert_int_equal(convoy_shards_plan(parameters, LENGTH(parameters), &options, buckets),
                         3 + 2 * degree);
        assert_memory_equal(buckets, expected[degree - 1], sizeof buckets);
    }
}

static void stay_quiet(void *context, convoy_log_level level, const char *line) {
    (void)context, (void)level, (void)line;
}

/* Unshard, use (with a backward pass), reshard, reduce, and a dot to end the step. */
static void expect_of(const char *calls, const char *message) {
    convoy_manager *manager = NULL;
    convoy_shards *shards = NULL;
    convoy_step step;
    convoy_open(&(convoy_options){sizeof(convoy_options), .log = stay_quiet}, &manager);
    convoy_shards_create(manager, NULL, &shards);
    convoy_shards_add(shards, 5, &(convoy_parameter){"weight", {.count = 3}}, 1, &(convoy_shard){0});
    convoy_next_step(manager, &step);
    for (const char *call = calls; *call; call++)
        if (*call == 'U' || *call == 'R')
            (*call == 'U' ? convoy_unshard : convoy_reshard)(shards, 5);
        else if (*call == 'b')
            convoy_shards_use(shards, 5, true, &(convoy_unsharded){0});
        else if (*call == 'G')
            convoy_reduce_grad(shards, 5, 1);
        else if (!convoy_shards_finish(shards) && !convoy_commit(manager))
            convoy_next_step(manager, &step);
    assert_string_equal(convoy_error(manager), message);
    convoy_close(manager);
    convoy_shards_destroy(shards);
}

static void a_stage_goes_round_its_states_and_no_other_way(void **state) {
    (void)state;
    expect_of("UbRUbRG.UbG.UbRG.", "");
    expect_of("UU", "stage 5 is unsharded already");
    expect_of("UR", "stage 5 is still gathering");
    expect_of("UbRR", "stage 5 is sharded already");
    expect_of("UbRb", "stage 5 is sharded; call convoy_unshard first");
    expect_of("UbGb", "the gradients of stage 5 have been reduced in this step already");
    expect_of("GU.", "the step ends, but stage 5 is still gathering");
    expect_of("UbR.", "the step ends, but stage 5 has had no convoy_reduce_grad");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buckets_close_at_the_cap_divided_by_the_tensor_parallel_degree),
        cmocka_unit_test(a_stage_goes_round_its_states_and_no_other_way)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

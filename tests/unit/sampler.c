#include "tests/unit/unit.h"
#include <convoy/data.h>

static void each_epoch_has_every_sample_once_and_in_a_new_order(void **state) {
    (void)state;
    for (uint64_t count = 1; count < 5000; count += 1 + count / 7) {
        convoy_sampler sampler = {count, 1 + count % 13, count};
        uint64_t batches = convoy_batches_per_epoch(&sampler), *orders = calloc(2 * count, sizeof *orders);
        uint8_t *seen = calloc(count, 1);
        size_t drawn = 0;
        for (uint64_t batch = 0; batch < 2 * batches; batch++) {
            size_t size = convoy_batch_samples(&sampler, batch, orders + drawn);
            assert_in_range(size, batch % batches == batches - 1 ? 1 : sampler.batch_size,
                            sampler.batch_size);
            drawn += size;
        }
        assert_int_equal(drawn, 2 * count);
        for (size_t i = 0; i < drawn; i++) {
            assert_in_range(orders[i], 0, count - 1);
            assert_int_equal(seen[orders[i]]++, i / count);
        }
        assert_true(count < 12 || memcmp(orders, orders + count, count * sizeof *orders) != 0);
        free(orders);
        free(seen);
    }
}

/* Over many epochs, the first two places should hold each pair of samples about equally often. */
static void even_a_small_set_is_shuffled_evenly(void **state) {
    (void)state;
    enum { COUNT = 5, EPOCHS = 40000, PAIRS = COUNT * (COUNT - 1) };
    int pairs[COUNT][COUNT] = {0};
    for (uint64_t epoch = 0, samples[COUNT]; epoch < EPOCHS; epoch++) {
        convoy_batch_samples(&(convoy_sampler){COUNT, COUNT}, epoch, samples);
        pairs[samples[0]][samples[1]]++;
    }
    for (int a = 0; a < COUNT; a++)
        for (int b = 0; b < COUNT; b++)
            if (a != b)
                assert_in_range(pairs[a][b], EPOCHS / PAIRS * 9 / 10, EPOCHS / PAIRS * 11 / 10);
}

static void the_order_never_changes_between_releases(void **state) {
    (void)state;
    uint64_t samples[3];
    assert_int_equal(convoy_batch_samples(&(convoy_sampler){1000, 3, 42}, 700, samples), 3);
    assert_memory_equal(samples, ((uint64_t[]){92, 883, 775}), sizeof samples);
    assert_int_equal(convoy_batch_samples(&(convoy_sampler){UINT64_MAX, 3, 42}, 7, samples), 3);
    assert_memory_equal(samples,
                        ((uint64_t[]){9958062191261891574U, 12151904324353488283U, 4797076415945527142U}),
                        sizeof samples);
}

static void without_shuffling_or_samples(void **state) {
    (void)state;
    uint64_t samples[4];
    assert_int_equal(convoy_batch_samples(&(convoy_sampler){10, 4, .in_order = true}, 5, samples), 2);
    assert_true(samples[0] == 8 && samples[1] == 9);
    assert_int_equal(convoy_batch_samples(&(convoy_sampler){0, 4}, 0, samples), 0);
    assert_int_equal(convoy_batch_samples(&(convoy_sampler){4, 0}, 0, samples), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_epoch_has_every_sample_once_and_in_a_new_order),
        cmocka_unit_test(even_a_small_set_is_shuffled_evenly),
        cmocka_unit_test(the_order_never_changes_between_releases),
        cmocka_unit_test(without_shuffling_or_samples),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

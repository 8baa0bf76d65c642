/* Tracked state through the public API, in a process that trains alone. */
#include "tests/unit/unit.h"
#include <convoy/convoy.h>

#define F32(pointer, count) (&(convoy_tensor){pointer, count, CONVOY_F32})

static convoy_manager *open_alone(void) {
    convoy_manager *manager = NULL;
    convoy_options options = {.size = sizeof options, .log_level = CONVOY_LOG_ERROR};
    assert_int_equal(convoy_open(&options, &manager), CONVOY_OK);
    return manager;
}

static void the_hash_leaves_out_local_state(void **state) {
    (void)state;
    float shared = 0, local = 0;
    uint64_t hashes[3];
    convoy_manager *manager = open_alone();
    convoy_track(manager, "shared", F32(&shared, 1));
    convoy_track_local(manager, "local", F32(&local, 1));
    convoy_state_hash(manager, &hashes[0]);
    local = 1;
    convoy_state_hash(manager, &hashes[1]);
    shared = 1;
    convoy_state_hash(manager, &hashes[2]);
    assert_true(hashes[0] == hashes[1] && hashes[1] != hashes[2]);
    assert_int_equal(convoy_close(manager), CONVOY_OK);
}

static void the_hash_sees_any_byte_and_the_order_of_a_large_tensor(void **state) {
    (void)state;
    enum { PIECE = MIB / sizeof(float), COUNT = 40 * PIECE + 1 };
    const size_t places[] = {0, PIECE, 2 * PIECE - 1, COUNT - 1};
    float *values = calloc(COUNT, sizeof *values);
    uint64_t hashes[LENGTH(places) + 1], again = 0;
    convoy_manager *manager = open_alone();
    convoy_track(manager, "empty", F32(NULL, 0));
    convoy_track(manager, "values", F32(values, COUNT));
    convoy_state_hash(manager, &hashes[0]);
    for (size_t i = 0; i < LENGTH(places); i++) {
        values[places[i]] = 1;
        convoy_state_hash(manager, &hashes[i + 1]);
        values[places[i]] = 0;
        for (size_t earlier = 0; earlier <= i; earlier++)
            assert_int_not_equal(hashes[earlier], hashes[i + 1]);
    }
    convoy_state_hash(manager, &again);
    assert_int_equal(again, hashes[0]);
    assert_int_equal(convoy_close(manager), CONVOY_OK);
    free(values);
}

static convoy_status save_nothing(void *context, convoy_state *saved) {
    (void)context;
    return convoy_state_put_all(saved, NULL, 0);
}

static convoy_status load_in_three_tries(void *context, const convoy_state *saved) {
    float *values = context;
    convoy_parameter wanted[] = {{"a", *F32(values, 1)}, {"b", *F32(values + 1, 1)}, {"c", *F32(values, 1)}};
    assert_int_equal(convoy_state_get_all(saved, wanted, 2), CONVOY_MISMATCH);
    wanted[1].tensor.count = 2;
    assert_int_equal(convoy_state_get_all(saved, wanted, 3), CONVOY_MISMATCH);
    assert_true(values[0] == 0 && values[1] == 0);
    const char *name = NULL;
    assert_int_equal(convoy_state_count(saved), 2);
    assert_ptr_equal(convoy_state_at(saved, 1, &name), convoy_state_find(saved, "b"));
    assert_string_equal(name, "b");
    assert_null(convoy_state_at(saved, 2, NULL));
    return convoy_state_get_all(saved, wanted, 2);
}

static void a_load_gets_all_of_its_tensors_or_none(void **state) {
    (void)state;
    static const char header[] = "{\"part/a\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[0,4]},"
                                 "\"part/b\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[4,12]}}";
    float stored[] = {1, 2, 3}, values[3] = {0};
    char path[] = "/tmp/convoy-weights-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    fwrite(&(uint64_t){strlen(header)}, sizeof(uint64_t), 1, file);
    fputs(header, file);
    fwrite(stored, sizeof stored, 1, file);
    assert_int_equal(fclose(file), 0);
    convoy_manager *manager = open_alone();
    convoy_track_callbacks(manager, "part",
                           &(convoy_state_callbacks){save_nothing, load_in_three_tries, values});
    assert_int_equal(convoy_load_weights(manager, path), CONVOY_OK);
    remove(path);
    assert_memory_equal(values, stored, sizeof stored);
    assert_int_equal(convoy_close(manager), CONVOY_OK);
}

int main(void) {
    CHECK(!clearenv());
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hash_leaves_out_local_state),
        cmocka_unit_test(the_hash_sees_any_byte_and_the_order_of_a_large_tensor),
        cmocka_unit_test(a_load_gets_all_of_its_tensors_or_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Snapshots on their way over HTTP, whole and damaged. */
#include "checkpoint/fetch.h"
#include "checkpoint/format.h"
#include "checkpoint/serve.h"
#include "tests/unit/unit.h"

static uint8_t large[20 * MIB + 3];
static double matrix[2][3] = {{1, 2, 3}, {4, 5, 6}};
static const convoy_parameter tensors[] = {
    {"large", {large, sizeof large, CONVOY_U8}},
    {"empty", {NULL, 0, CONVOY_BF16}},
    {"a \"matrix\" \\ ü", {matrix, 6, CONVOY_F64, 2, {2, 3}}},
};
static const struct position position = {{7, 12, 9, 38}, 1, 2, 40, (uint64_t[]){31, 35}, 2};

static struct snapshot_server *server;
static char address[ADDRESS_TEXT_SIZE];
static struct error error;

static convoy_status accept_any(void *context, const struct snapshot *snapshot, struct error *unused) {
    (void)context, (void)snapshot, (void)unused;
    return CONVOY_OK;
}

static bool go_on(void *context, size_t bytes) {
    (void)context, (void)bytes;
    return true;
}

static convoy_status fetch(const char *secret, struct snapshot **snapshot) {
    static const struct logger silent = {CONVOY_LOG_ERROR};
    return snapshot_fetch(&(struct fetch){address, secret, 10000, &silent, accept_any, go_on}, snapshot,
                          &error);
}

static struct snapshot *take(size_t first) {
    struct snapshot *snapshot = NULL;
    CHECK(!snapshot_take(&position, tensors + first, LENGTH(tensors) - first, &snapshot, &error));
    return snapshot;
}

static void a_snapshot_is_a_deep_copy_that_arrives_whole(void **state) {
    (void)state;
    for (size_t i = 0; i < sizeof large; i++)
        large[i] = (uint8_t)(i * 7 + i / 4099);
    snapshot_server_publish(server, take(0), "secret");
    matrix[1][2] = 99;
    struct snapshot *copy = NULL;
    assert_int_equal(fetch("guess", &copy), CONVOY_DENIED);
    CHECK(!fetch("secret", &copy));
    matrix[1][2] = 6;
    assert_int_equal(copy->tensor_count, LENGTH(tensors));
    for (size_t i = 0; i < LENGTH(tensors); i++) {
        const convoy_tensor *found = tensors_find(copy->tensors, copy->tensor_count, tensors[i].name);
        assert_true(tensor_alike(found, &tensors[i].tensor));
        assert_true(!found->count || !memcmp(found->data, tensors[i].tensor.data, tensor_bytes(found)));
    }
    assert_memory_equal(&copy->position, &position, offsetof(struct position, returned));
    assert_int_equal(copy->position.returned_count, 2);
    assert_memory_equal(copy->position.returned, position.returned, 2 * sizeof(uint64_t));
    snapshot_release(copy);
}

static size_t mapped_pages(void) {
    char text[64] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fgets(text, sizeof text, file) && !fclose(file));
    return strtoul(text, NULL, 10);
}

static void a_hundred_damaged_transfers_are_refused_and_leave_nothing_behind(void **state) {
    (void)state;
    uint64_t random = 1;
    size_t pages = 0;
    for (int round = 0; round < 110; round++) {
        pages = round == 10 ? mapped_pages() : pages;
        struct snapshot *snapshot = take(0), *copy = NULL;
        size_t size = snapshot->size, at = next_random(&random) % (round % 3 ? size : snapshot->data_offset);
        if (round % 2)
            snapshot->bytes[at] ^= (uint8_t)(1 << round % 8);
        else
            snapshot->size = at;
        snapshot_server_publish(server, snapshot_retain(snapshot), "secret");
        assert_true(is_error(fetch("secret", &copy)));
        assert_null(copy);
        /* Only once the server has let go may the size be put right. */
        snapshot_server_publish(server, NULL, "");
        while (atomic_load(&snapshot->references) > 1)
            clock_sleep_ms(1);
        snapshot->size = size;
        snapshot_release(snapshot);
    }
    assert_true(mapped_pages() < pages + 10 * sizeof large / 4096); /* One leak in ten rounds would show. */
}

/* With the checksum put right, so that the parser itself has to cope. */
static void a_forged_header_is_refused_or_stays_in_bounds(void **state) {
    (void)state;
    static const char alphabet[] = "0123456789-,[]{}\":eFU ";
    struct snapshot *original = take(1);
    size_t size = original->data_offset, refused = 0, rounds = 20000;
    uint8_t *head = malloc(size);
    uint64_t random = 1;
    for (size_t round = 0; round < rounds; round++) {
        memcpy(head, original->bytes, size);
        for (size_t changes = 1 + round % 3; changes > 0; changes--) {
            size_t at = HEADER_CHECKED_FROM + next_random(&random) % (size - HEADER_CHECKED_FROM);
            head[at] = (uint8_t)alphabet[next_random(&random) % (sizeof alphabet - 1)];
        }
        char digits[CHECKSUM_DIGITS + 1];
        snprintf(digits, sizeof digits, "%016" PRIx64, format_header_checksum(head, size));
        memcpy(head + HEADER_CHECKSUM_AT, digits, CHECKSUM_DIGITS);
        struct snapshot *read = NULL;
        if (snapshot_from_head(&(struct snapshot_head){head, size}, &read, &error)) {
            assert_non_null(strstr(error.text, "snapshot"));
            refused++;
            continue;
        }
        for (size_t i = 0; i < read->tensor_count; i++) {
            const convoy_tensor *tensor = &read->tensors[i].tensor;
            assert_true((uint8_t *)tensor->data + tensor_bytes(tensor) <= read->bytes + read->size);
        }
        snapshot_release(read);
    }
    assert_in_range(refused, rounds / 2, rounds - 1);
    free(head);
    snapshot_release(original);
}

int main(void) {
    struct address listening;
    CHECK(!address_parse("127.0.0.1:0", &listening, &error) &&
          !snapshot_server_start(&listening, &(struct identity){0}, &server, &error));
    address_format(&listening, address);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_snapshot_is_a_deep_copy_that_arrives_whole),
        cmocka_unit_test(a_hundred_damaged_transfers_are_refused_and_leave_nothing_behind),
        cmocka_unit_test(a_forged_header_is_refused_or_stays_in_bounds),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    snapshot_server_stop(server);
    return failures;
}

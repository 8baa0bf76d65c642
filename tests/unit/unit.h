/* What the unit tests share. */
#ifndef TESTS_UNIT_UNIT_H
#define TESTS_UNIT_UNIT_H

#include "base/alloc.h"
#include "base/clock.h"
#include "base/error.h"
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#undef fail /* cmocka has its own. */
#include <cmocka.h>

/* cmocka's assertions work only on the main thread. */
#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))

static inline _Noreturn void check_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

/* Calls `run` on each of `count` items at once. */
static inline void in_parallel(void *(*run)(void *), void *items, size_t item_size, size_t count) {
    pthread_t threads[16];
    CHECK(count <= LENGTH(threads));
    for (size_t i = 0; i < count; i++)
        CHECK(!pthread_create(&threads[i], NULL, run, (char *)items + i * item_size));
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state >> 24;
}

#endif

#ifndef BASE_ALLOC_H
#define BASE_ALLOC_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/param.h> /* MIN, MAX, howmany, roundup */

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* Makes room for `needed` items in the array whose pointer is at `array`. On failure nothing changes. */
bool array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size);

/* Large zeroed buffers, on huge pages where the system has them: first touches are then several times
 * cheaper. They go straight back to the system, and a forked child does not share them. */
void *pages_allocate(size_t size);
void pages_free(void *pages, size_t size);

#endif

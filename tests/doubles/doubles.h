/* Stand-ins for NVIDIA's libraries, found by their names through LD_LIBRARY_PATH. They keep to the documented
 * rules and end the process if their caller does not. They say nothing about speed, or about the real
 * libraries' bugs. */
#ifndef TESTS_DOUBLES_DOUBLES_H
#define TESTS_DOUBLES_DOUBLES_H

#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define RULE(condition, text) ((condition) ? (void)0 : rule_broken(text))

static inline _Noreturn void rule_broken(const char *text) {
    fprintf(stderr, "A RULE WAS BROKEN: %s\n", text);
    abort();
}

/* A device pointer is a host pointer with these bits on top, so that the processor faults if it follows one.
 */
#define DEVICE_MARK (UINT64_C(0xde71) << 48)

static inline int is_marked(uint64_t address) {
    return address >> 48 == DEVICE_MARK >> 48;
}

static inline void *unmarked(uint64_t address) {
    address ^= is_marked(address) ? DEVICE_MARK : 0;
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static inline void *device_memory(const void *pointer) {
    RULE(is_marked((uintptr_t)pointer), "a device pointer is needed");
    return unmarked((uintptr_t)pointer);
}

/* Has the stream's thread call `run` on a copy of `argument`, a little later. */
void double_enqueue(CUstream stream, void (*run)(void *), const void *argument, size_t size);

#endif

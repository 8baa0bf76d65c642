#ifndef BASE_CLOCK_H
#define BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline uint64_t clock_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static inline uint64_t clock_unix_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static inline uint64_t clock_ms(void) {
    return clock_us() / 1000;
}

static inline double clock_ms_since(uint64_t start_us) {
    return (double)(clock_us() - start_us) / 1000;
}

/* Milliseconds from now to a deadline that is near, as poll takes them. */
static inline int clock_ms_until(uint64_t deadline_ms) {
    uint64_t now = clock_ms();
    return deadline_ms > now ? (int)(deadline_ms - now) : 0;
}

static inline struct timespec clock_timespec(uint64_t ms) {
    return (struct timespec){.tv_sec = (time_t)(ms / 1000), .tv_nsec = (long)(ms % 1000) * 1000000};
}

static inline void clock_sleep_us(uint64_t us) {
    nanosleep(&(struct timespec){(time_t)(us / 1000000), (long)(us % 1000000) * 1000}, NULL);
}

static inline void clock_sleep_ms(uint64_t ms) {
    clock_sleep_us(ms * 1000);
}

#endif

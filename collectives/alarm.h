/* Lets any thread interrupt the one that is advancing a group. */
#ifndef COLLECTIVES_ALARM_H
#define COLLECTIVES_ALARM_H

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/eventfd.h>

/* A busy thread checks the flag; a waiting one polls the descriptor. Raising and clearing must not race. */
struct alarm {
    atomic_bool raised;
    int descriptor;
};

static inline bool alarm_init(struct alarm *alarm) {
    atomic_init(&alarm->raised, false);
    alarm->descriptor = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    return alarm->descriptor >= 0;
}

static inline void alarm_raise(struct alarm *alarm) {
    if (!atomic_exchange(&alarm->raised, true))
        eventfd_write(alarm->descriptor, 1);
}

static inline void alarm_clear(struct alarm *alarm) {
    eventfd_t ignored;
    if (atomic_exchange(&alarm->raised, false))
        eventfd_read(alarm->descriptor, &ignored);
}

#endif

#include "base/thread.h"

#include "base/clock.h"
#include <string.h>

sigset_t signals_block(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    return previous;
}

void signals_restore(const sigset_t *previous) {
    pthread_sigmask(SIG_SETMASK, previous, NULL);
}

convoy_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                           struct error *error) {
    sigset_t previous = signals_block();
    int code = pthread_create(thread, NULL, run, argument);
    signals_restore(&previous);
    if (code)
        return fail(error, CONVOY_SYSTEM, "cannot start the thread %s: %s", name, strerror(code));
    pthread_setname_np(*thread, name);
    return CONVOY_OK;
}

void thread_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline_ms) {
    struct timespec deadline = clock_timespec(deadline_ms);
    pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &deadline);
}

#ifndef BASE_THREAD_H
#define BASE_THREAD_H

#include "base/error.h"
#include <pthread.h>
#include <signal.h>

/* Threads inherit the mask of their creator. Ours, and our libraries', must not take the host's signals. */
sigset_t signals_block(void);
void signals_restore(const sigset_t *previous);

convoy_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                           struct error *error);

/* Returns once the condition is signalled or clock_ms reaches the deadline. */
void thread_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline_ms);

#endif

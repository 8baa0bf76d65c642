/* The thread that makes all calls to a carrier. Those block, and may never return: the engine must not. */
#ifndef COLLECTIVES_CARRIED_WORKER_H
#define COLLECTIVES_CARRIED_WORKER_H

#include "collectives/carried/carrier.h"
#include <pthread.h>

/* A collective in the worker's care. It holds copies, since a worker that hangs outlives the originals. */
struct job {
    struct collective *original;
    struct collective header; /* Its signature and weight, on their way over the sockets. */
    struct collective work;
    enum { JOB_HELD, JOB_READY, JOB_STARTED, JOB_FINISHED } stage;
    struct job *prev, *next;
    double weights[];
};

struct worker {
    const struct carrier *carrier;
    struct carriage *carriage;
    pthread_t thread;
    atomic_bool stop;
    int bell; /* An event descriptor, written whenever anything below has changed. */

    pthread_mutex_t lock; /* Guards all that follows. A leaf lock. */
    pthread_cond_t wake, obeyed;
    enum { ORDER_NONE, ORDER_MEET, ORDER_HALT, ORDER_QUIT } order;
    struct meeting meeting; /* The worker's during ORDER_MEET. */
    struct job *jobs;
    struct error error;
    bool lost; /* It did not obey in time, so nothing that it may touch is ever freed. */
};

convoy_status worker_start(const struct carrier *carrier, const struct device *device, struct worker **worker,
                           struct error *error);
/* Has the carrier leave its group, and frees the jobs and the meeting. False if the worker is lost. */
bool worker_halt(struct worker *worker, uint64_t timeout_ms);
/* Accepts NULL. */
void worker_stop(struct worker *worker, uint64_t timeout_ms);

#endif

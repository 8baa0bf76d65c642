#include "collectives/carried/worker.h"

#include "base/clock.h"
#include "base/thread.h"
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

/* The vote follows the last collective, so its end is noticed at once unless it takes long anyway. */
enum { SPIN_US = 2000, NAP_US = 30 };

static struct job *first_at(const struct worker *worker, unsigned stage) {
    struct job *job = worker->jobs;
    while (job && job->stage != stage)
        job = job->next;
    return job;
}

static void conclude(struct worker *worker, convoy_status status, const struct error *error) {
    pthread_mutex_lock(&worker->lock);
    if (is_error(status))
        worker->error = *error;
    if (status != CONVOY_PENDING)
        eventfd_write(worker->bell, 1);
}

/* Sends and receives that became ready together start together. */
static void start(struct worker *worker, struct job *first) {
    struct job *last = first;
    while (collective_is_pairwise(&last->work) && last->next && last->next->stage == JOB_READY &&
           collective_is_pairwise(&last->next->work)) {
        last->work.next = &last->next->work;
        last = last->next;
    }
    struct error error;
    pthread_mutex_unlock(&worker->lock);
    convoy_status status = worker->carrier->start(worker->carriage, &first->work, first->weights, &error);
    conclude(worker, status, &error);
    for (struct job *job = first; !status && job != last->next; job = job->next)
        job->stage = worker->carrier->check ? JOB_STARTED : JOB_FINISHED;
}

static void check(struct worker *worker, struct job *job, uint64_t since_us) {
    struct error error;
    pthread_mutex_unlock(&worker->lock);
    convoy_status status = worker->carrier->check(worker->carriage, &job->work, &error);
    if (status == CONVOY_PENDING && clock_us() < since_us + SPIN_US)
        sched_yield();
    else if (status == CONVOY_PENDING)
        clock_sleep_us(NAP_US);
    conclude(worker, status, &error);
    if (!status)
        job->stage = JOB_FINISHED;
}

static void obey(struct worker *worker) {
    unsigned order = worker->order;
    struct error error;
    convoy_status status = CONVOY_OK;
    pthread_mutex_unlock(&worker->lock);
    if (order == ORDER_MEET)
        status = worker->carrier->meet(worker->carriage, &worker->meeting, &error);
    else
        (order == ORDER_HALT ? worker->carrier->halt : worker->carrier->destroy)(worker->carriage);
    conclude(worker, status, &error);
    if (worker->order == order)
        worker->order = ORDER_NONE;
    pthread_cond_signal(&worker->obeyed);
}

static void *run(void *argument) {
    struct worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    uint64_t started_us = 0;
    for (bool quit = false; !quit;) {
        struct job *job = NULL;
        bool may_work = !worker->error.status && !atomic_load(&worker->stop);
        quit = worker->order == ORDER_QUIT;
        if (worker->order) {
            obey(worker);
        } else if (may_work && (job = first_at(worker, JOB_READY))) {
            start(worker, job);
            started_us = clock_us();
        } else if (may_work && (job = first_at(worker, JOB_STARTED))) {
            check(worker, job, started_us);
        } else {
            pthread_cond_wait(&worker->wake, &worker->lock);
        }
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

convoy_status worker_start(const struct carrier *carrier, const struct device *device,
                           struct worker **started, struct error *error) {
    struct worker *worker = malloc(sizeof *worker);
    if (!worker)
        return fail_memory(error);
    *worker = (struct worker){carrier, .bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                              PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};
    if (worker->bell < 0) {
        free(worker);
        return fail(error, CONVOY_SYSTEM, "cannot make an event descriptor: %s", strerror(errno));
    }
    if (!carrier->create(device, &worker->stop, &worker->carriage, error)) {
        if (!thread_start(&worker->thread, "convoy-carrier", run, worker, error)) {
            *started = worker;
            return CONVOY_OK;
        }
        carrier->destroy(worker->carriage);
    }
    close(worker->bell);
    free(worker);
    return error->status;
}

/* Time counts only while this process runs: one that was paused has no reason to give up its worker. */
static bool command(struct worker *worker, unsigned order, uint64_t timeout_ms) {
    enum { SLICE_MS = 50 };
    pthread_mutex_lock(&worker->lock);
    if (!worker->lost) {
        worker->order = order;
        pthread_cond_signal(&worker->wake);
    }
    for (uint64_t waited = 0; !worker->lost && worker->order; waited += SLICE_MS) {
        worker->lost = waited >= timeout_ms;
        thread_wait(&worker->obeyed, &worker->lock, clock_ms() + SLICE_MS);
    }
    pthread_mutex_unlock(&worker->lock);
    return !worker->lost;
}

bool worker_halt(struct worker *worker, uint64_t timeout_ms) {
    atomic_store(&worker->stop, true);
    if (worker->carrier->interrupt)
        worker->carrier->interrupt(worker->carriage);
    if (!command(worker, ORDER_HALT, timeout_ms))
        return false;
    pthread_mutex_lock(&worker->lock);
    for (struct job *next = NULL; worker->jobs; worker->jobs = next) {
        next = worker->jobs->next;
        free(worker->jobs);
    }
    free(worker->meeting.sockets);
    free(worker->meeting.cards);
    worker->meeting = (struct meeting){0};
    worker->error.status = CONVOY_OK;
    atomic_store(&worker->stop, false);
    pthread_mutex_unlock(&worker->lock);
    return true;
}

void worker_stop(struct worker *worker, uint64_t timeout_ms) {
    if (!worker)
        return;
    if (!command(worker, ORDER_QUIT, timeout_ms)) {
        pthread_detach(worker->thread);
        return;
    }
    pthread_join(worker->thread, NULL);
    close(worker->bell);
    free(worker);
}

/* The driver's streams and events. Each stream is a thread that dawdles, so that work which is not ordered
 * shows. */
#include "base/clock.h"
#include "base/thread.h"
#include "tests/doubles/doubles.h"
#include <stdatomic.h>
#include <string.h>
#include <utlist.h>

enum { DAWDLE_US = 100 };

struct task {
    void (*run)(void *);
    struct task *prev, *next;
    _Alignas(16) char argument[];
};

struct CUstream_st {
    pthread_t thread;
    struct task *tasks;
    bool started, destroyed;
};

/* One recording of an event. Recording again does not change what an earlier wait waits for. */
struct mark {
    bool reached;
    atomic_int references;
};

struct CUevent_st {
    struct mark *latest;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUstream_st default_stream;

static void *run_stream(void *argument) {
    CUstream stream = argument;
    pthread_mutex_lock(&lock);
    for (bool was_idle = true; stream->tasks || !stream->destroyed;) {
        struct task *task = stream->tasks;
        if (task) {
            pthread_mutex_unlock(&lock);
            if (was_idle)
                clock_sleep_us(DAWDLE_US);
            task->run(task->argument);
            pthread_mutex_lock(&lock);
            DL_DELETE(stream->tasks, task);
            free(task);
            pthread_cond_broadcast(&changed);
        } else {
            pthread_cond_wait(&changed, &lock);
        }
        was_idle = !task;
    }
    pthread_mutex_unlock(&lock);
    free(stream);
    return NULL;
}

void double_enqueue(CUstream stream, void (*run)(void *), const void *argument, size_t size) {
    struct task *task = malloc(sizeof *task + size);
    struct error error;
    task->run = run;
    memcpy(task->argument, argument, size);
    stream = stream ? stream : &default_stream;
    pthread_mutex_lock(&lock);
    if (!stream->started) {
        RULE(!thread_start(&stream->thread, "stream", run_stream, stream, &error), error.text);
        pthread_detach(stream->thread);
    }
    stream->started = true;
    DL_APPEND(stream->tasks, task);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    (void)priority;
    RULE(flags == CU_STREAM_NON_BLOCKING, "a blocking stream would wait for the default one");
    *stream = calloc(1, sizeof **stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    pthread_mutex_lock(&lock);
    stream->destroyed = true;
    if (!stream->started)
        free(stream);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    pthread_mutex_lock(&lock);
    while ((stream ? stream : &default_stream)->tasks)
        pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

static void let_go(struct mark *mark) {
    if (mark && atomic_fetch_sub(&mark->references, 1) == 1)
        free(mark);
}

static void reach(void *argument) {
    struct mark *mark = *(struct mark **)argument;
    pthread_mutex_lock(&lock);
    mark->reached = true;
    pthread_mutex_unlock(&lock);
    let_go(mark);
}

static void await(void *argument) {
    struct mark *mark = *(struct mark **)argument;
    pthread_mutex_lock(&lock);
    while (!mark->reached)
        pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    let_go(mark);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    (void)flags;
    *event = calloc(1, sizeof **event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    let_go(event->latest);
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    struct mark *mark = calloc(1, sizeof *mark);
    atomic_init(&mark->references, 2);
    pthread_mutex_lock(&lock);
    let_go(event->latest);
    event->latest = mark;
    pthread_mutex_unlock(&lock);
    double_enqueue(stream, reach, &mark, sizeof(struct mark *));
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    pthread_mutex_lock(&lock);
    RULE(event->latest, "an event that was never recorded tells nothing");
    bool reached = event->latest->reached;
    pthread_mutex_unlock(&lock);
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    (void)flags;
    pthread_mutex_lock(&lock);
    struct mark *mark = event->latest;
    RULE(mark, "a wait for an event that was never recorded waits for nothing");
    atomic_fetch_add(&mark->references, 1);
    pthread_mutex_unlock(&lock);
    double_enqueue(stream, await, &mark, sizeof(struct mark *));
    return CUDA_SUCCESS;
}

#include "base/log_relay.h"

#include "base/thread.h"
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

enum { BACKLOG_LIMIT = 10000 }; /* Beyond it, only errors are kept. */

struct line {
    convoy_log_level level;
    struct line *prev, *next;
    char text[];
};

struct log_relay {
    convoy_log_function *function;
    void *context;
    pthread_t thread;
    pthread_mutex_t lock; /* A leaf lock, for what follows. */
    pthread_cond_t changed;
    struct line *lines;
    size_t count;
    bool stopping;
};

static void enqueue(void *context, convoy_log_level level, const char *text) {
    struct log_relay *relay = context;
    pthread_mutex_lock(&relay->lock);
    size_t size = strlen(text) + 1;
    struct line *line =
        relay->count < BACKLOG_LIMIT || level == CONVOY_LOG_ERROR ? malloc(sizeof *line + size) : NULL;
    if (line) {
        line->level = level;
        memcpy(line->text, text, size);
        DL_APPEND(relay->lines, line);
        relay->count++;
        pthread_cond_signal(&relay->changed);
    }
    pthread_mutex_unlock(&relay->lock);
}

static void *deliver(void *argument) {
    struct log_relay *relay = argument;
    for (bool stopping = false; !stopping;) {
        pthread_mutex_lock(&relay->lock);
        while (!relay->lines && !relay->stopping)
            pthread_cond_wait(&relay->changed, &relay->lock);
        struct line *line = relay->lines;
        relay->lines = NULL;
        relay->count = 0;
        stopping = relay->stopping;
        pthread_mutex_unlock(&relay->lock);
        for (struct line *next = NULL; line; line = next) {
            next = line->next;
            relay->function(relay->context, line->level, line->text);
            free(line);
        }
    }
    return NULL;
}

convoy_status log_relay_start(struct logger *logger, struct log_relay **started, struct error *error) {
    struct log_relay *relay = calloc(1, sizeof *relay);
    if (!relay)
        return fail_memory(error);
    *relay = (struct log_relay){logger->function, logger->context, .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER};
    if (thread_start(&relay->thread, "convoy-log", deliver, relay, error)) {
        free(relay);
        return error->status;
    }
    logger->function = enqueue;
    logger->context = *started = relay;
    return CONVOY_OK;
}

void log_relay_stop(struct log_relay *relay) {
    if (!relay)
        return;
    pthread_mutex_lock(&relay->lock);
    relay->stopping = true;
    pthread_cond_signal(&relay->changed);
    pthread_mutex_unlock(&relay->lock);
    pthread_join(relay->thread, NULL);
    free(relay);
}

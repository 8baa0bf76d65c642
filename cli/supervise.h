/* Keeps the replicas of `convoy run` going until they have finished. */
#ifndef CLI_SUPERVISE_H
#define CLI_SUPERVISE_H

#include "base/log.h"
#include <signal.h>

struct launch {
    char **command;
    char **variables; /* NAME=value, for every child; ends with NULL. */
    const char *lighthouse, *job;
    const char *prefix; /* Of the replicas' names. */
    bool owns_lighthouse;
    uint64_t replicas, ranks, max_restarts, kill_every_ms;
    const struct logger *logger;
};

/* The signals that `supervise` takes. Block them before any thread starts. */
sigset_t supervised_signals(void);

/* Returns the exit status. */
int supervise(const struct launch *launch);

#endif

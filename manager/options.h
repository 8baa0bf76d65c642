/* Turns options and the environment into checked settings. */
#ifndef MANAGER_OPTIONS_H
#define MANAGER_OPTIONS_H

#include "base/log.h"
#include "checkpoint/store.h"
#include "collectives/backend.h"
#include "transport/rpc.h"
#include <convoy/convoy.h>

struct config {
    void (*while_waiting)(void *context);
    void *waiting_context;
    char lighthouse[320], host[320]; /* Empty if not given. */
    char job[NAME_SIZE], replica[NAME_SIZE];
    char store[STORE_PATH_SIZE]; /* Absolute, or empty. */
    char *token;                 /* From malloc. NULL without a lighthouse. */
    char *trace_dir;             /* From malloc, or NULL. */
    struct trust trust;
    struct identity identity; /* For serving snapshots. */
    const struct backend *backend;
    Wire__Settings settings;
    uint32_t rank, start_replicas, max_discards, connect_timeout_ms, timeout_ms;
    uint32_t checkpoint_every, checkpoint_seconds, checkpoint_keep, skip_audit;
};

/* Sets up the logger first, so that it works whatever else is wrong. */
convoy_status config_load(const convoy_options *options, struct config *config, struct logger *logger,
                          struct error *error);
void config_free(struct config *config);

#endif

/* Fetches a snapshot from a peer in parallel ranges, and verifies it. */
#ifndef CHECKPOINT_FETCH_H
#define CHECKPOINT_FETCH_H

#include "base/log.h"
#include "checkpoint/snapshot.h"

struct fetch {
    const char *address, *secret;
    uint64_t silence_ms; /* Gives up on a source that sends nothing for this long. */
    const struct logger *logger;

    /* Sees the snapshot before its data is fetched, and may refuse it. */
    convoy_status (*inspect)(void *context, const struct snapshot *snapshot, struct error *error);
    /* Called on several threads, with the bytes that have arrived, and with 0 while none do. False cancels.
     * Only this ends the wait for a source that answers but has no snapshot yet. */
    bool (*watch)(void *context, size_t bytes);
    void *context;
    const char *pin; /* Of the source's key, for TLS; or NULL. */
};

convoy_status snapshot_fetch(const struct fetch *fetch, struct snapshot **snapshot, struct error *error);

#endif

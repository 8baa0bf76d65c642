/* Reads a snapshot, or any safetensors file, from disk. */
#ifndef CHECKPOINT_LOAD_H
#define CHECKPOINT_LOAD_H

#include "checkpoint/snapshot.h"

struct load {
    const char *path;
    bool may_be_foreign;
    enum { LOAD_ALL, LOAD_TO_VERIFY, LOAD_HEAD } extent; /* Only the first keeps the data. */

    /* As for a fetch, but both may be NULL. */
    convoy_status (*inspect)(void *context, const struct snapshot *snapshot, struct error *error);
    bool (*watch)(void *context, size_t bytes);
    void *context;
};

/* Turns errno into an error. Unless this process is short of something, the file counts as CONVOY_CORRUPT. */
convoy_status snapshot_unreadable(struct error *error);

/* Messages do not name the file. */
convoy_status snapshot_load(const struct load *load, struct snapshot **snapshot, struct error *error);

#endif

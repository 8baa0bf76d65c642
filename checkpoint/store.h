/* The durable store: a folder with a folder for each checkpoint. See docs/checkpoints.md.
 *
 * A checkpoint is written under a partial name and renamed once it is whole, so a crash never leaves one that
 * only looks whole. */
#ifndef CHECKPOINT_STORE_H
#define CHECKPOINT_STORE_H

#include "checkpoint/load.h"
#include "checkpoint/manifest.h"

enum { CHECKPOINT_NAME_SIZE = 128, STORE_PATH_SIZE = 3072 };

/* What a folder's name says. */
struct checkpoint {
    char name[CHECKPOINT_NAME_SIZE];
    struct tag tag; /* Without `batches`. */
    bool partial;   /* Being written or removed, or left so by a crash. */
};

struct checkpoints {
    struct checkpoint *items; /* From malloc. The newest first. */
    size_t count;
};

/* store.c: reading. Messages name the file at fault. */

/* With a `writer`, the name is a partial one. */
struct checkpoint checkpoint_named(struct tag tag, const uint64_t *writer);
bool checkpoint_parse(const char *name, struct checkpoint *checkpoint);
/* Negative if the first is newer. */
int checkpoint_compare(const void *first, const void *second);

convoy_status store_list(const char *store, struct checkpoints *list, struct error *error);
convoy_status store_read_manifest(const char *store, const struct checkpoint *checkpoint,
                                  struct manifest *manifest, struct error *error);
/* Loads as `how` says, apart from where, and checks the shard against the manifest. */
convoy_status store_read_shard(const char *store, const struct checkpoint *checkpoint,
                               const struct manifest *manifest, uint32_t rank, struct load how,
                               struct snapshot **snapshot, struct error *error);

/* save.c: writing. */

struct save {
    const char *store;
    uint64_t writer; /* The same for the ranks of a replica, and for nobody else. */
    uint32_t keep;
    /* Hears of the bytes written. False cancels. */
    bool (*watch)(void *context, size_t bytes);
    void *context;
};

/* Makes the folder if need be, and checks that it can be written. */
convoy_status store_prepare(const char *store, struct error *error);
bool store_has(const char *store, struct tag tag);
/* Writes one rank's shard. The last rank to finish completes the checkpoint, sets `*completed`, and removes
 * old ones. After a failure, the store is as it was. */
convoy_status store_save(const struct save *save, const struct snapshot *snapshot, bool *completed,
                         struct error *error);

#endif

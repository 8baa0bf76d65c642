/* The file that makes a checkpoint whole. See docs/checkpoints.md. */
#ifndef CHECKPOINT_MANIFEST_H
#define CHECKPOINT_MANIFEST_H

#include "base/bounds.h"
#include "base/error.h"
#include "base/tag.h"

#define MANIFEST_NAME "manifest.json"

enum { MANIFEST_LIMIT = 1 << 20, SHARD_NAME_SIZE = 32 };

struct manifest {
    struct tag tag;
    uint32_t ranks;
    struct shard {
        uint64_t bytes, header_checksum;
    } shards[MAX_RANKS];
};

/* Returns `out`. */
const char *shard_name(uint32_t rank, char out[SHARD_NAME_SIZE]);

/* From malloc, or NULL. */
char *manifest_format(const struct manifest *manifest);
/* CONVOY_MISMATCH for a version that is not known, and otherwise CONVOY_CORRUPT. */
convoy_status manifest_parse(const char *text, size_t size, struct manifest *manifest, struct error *error);

#endif

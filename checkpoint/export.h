/* Joins the ranks' shards of a checkpoint into one safetensors file. */
#ifndef CHECKPOINT_EXPORT_H
#define CHECKPOINT_EXPORT_H

#include "checkpoint/store.h"

/* Beside a piece of a larger tensor: i64 that give its first element's place in the whole, and then the
 * whole's shape. */
#define SHARD_SUFFIX "@shard"

/* Writes a new file, which is whole once it has its name. It holds one shard in memory at a time. */
convoy_status checkpoint_export(const char *store, const struct checkpoint *checkpoint, const char *path,
                                size_t *tensors, struct error *error);

#endif

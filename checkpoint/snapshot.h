/* A snapshot: a deep copy of one rank's state, as a safetensors file in memory. See docs/checkpoints.md. */
#ifndef CHECKPOINT_SNAPSHOT_H
#define CHECKPOINT_SNAPSHOT_H

#include "base/alloc.h"
#include "base/tag.h"
#include "base/tensor.h"
#include <stdatomic.h>

enum {
    SNAPSHOT_PREFIX_BYTES = 8,
    SNAPSHOT_CHUNK_BYTES = 1 * MIB,
    SNAPSHOT_HEADER_LIMIT = 100000000, /* As in safetensors. */
    TENSOR_NAME_SIZE = 1025,
};

/* Where in training a snapshot was taken. */
struct position {
    struct tag tag;
    uint32_t rank, ranks;
    uint64_t cursor;    /* The first batch never dealt in a committed step. */
    uint64_t *returned; /* Batches below it that are still to do, in rising order. */
    size_t returned_count;
};

static inline bool position_is(const struct position *position, struct tag tag, uint32_t rank,
                               uint32_t ranks) {
    return tag_equal(position->tag, tag) && position->tag.batches == tag.batches && position->rank == rank &&
           position->ranks == ranks;
}

/* Immutable once whole, and shared by counting references. */
struct snapshot {
    atomic_size_t references;
    uint8_t *bytes; /* The whole file. */
    size_t size, data_offset;
    bool pinned;
    struct position position;
    convoy_parameter *tensors; /* Sorted by name; they point into `bytes`. Only in one that was read. */
    size_t tensor_count;
    char *names;
    uint64_t *checksums; /* Of the data's chunks. Only in one that was read. */
};

/* Copies the tensors, whose names must differ and whose streams must have been drained. */
convoy_status snapshot_take(const struct position *position, const convoy_parameter *tensors, size_t count,
                            struct snapshot **snapshot, struct error *error);

struct snapshot_head {
    const uint8_t *bytes;
    size_t size;
    size_t file_size; /* 0 if it is not known. */
    bool
        may_be_foreign; /* Any safetensors file will do. One that is not ours has no position or checksums. */
};

/* The one that the head claims, or 0. */
uint64_t snapshot_header_checksum(const uint8_t *head, size_t size);

/* Reading goes in steps, so that nothing large is allocated or fetched for a snapshot that is refused:
 * the prefix gives the size of the head (prefix and header); the head gives an empty snapshot; the caller
 * fills its data and verifies each chunk. */
convoy_status snapshot_head_size(const uint8_t prefix[SNAPSHOT_PREFIX_BYTES], size_t *size,
                                 struct error *error);
convoy_status snapshot_from_head(const struct snapshot_head *head, struct snapshot **snapshot,
                                 struct error *error);
convoy_status snapshot_verify_chunk(const struct snapshot *snapshot, size_t chunk, struct error *error);

static inline size_t snapshot_chunk_count(const struct snapshot *snapshot) {
    return howmany(snapshot->size - snapshot->data_offset, SNAPSHOT_CHUNK_BYTES);
}

static inline size_t snapshot_chunk_start(const struct snapshot *snapshot, size_t chunk) {
    return MIN(snapshot->size, snapshot->data_offset + chunk * SNAPSHOT_CHUNK_BYTES);
}

uint64_t snapshot_chunk_checksum(const struct snapshot *snapshot, size_t chunk);

struct snapshot *snapshot_create(void);
struct snapshot *snapshot_retain(struct snapshot *snapshot);
void snapshot_release(struct snapshot *snapshot);

/* Lists of named tensors. */
void tensors_sort(convoy_parameter *tensors, size_t count);
/* In a sorted list: the index of the first name that is not before `name`. */
size_t tensors_lower_bound(const convoy_parameter *tensors, size_t count, const char *name);
const convoy_tensor *tensors_find(const convoy_parameter *tensors, size_t count, const char *name);

#endif

#include "checkpoint/snapshot.h"

#include "base/hash.h"
#include "collectives/device/device.h"
#include <stdlib.h>
#include <string.h>

struct snapshot *snapshot_create(void) {
    struct snapshot *snapshot = calloc(1, sizeof *snapshot);
    if (snapshot)
        atomic_init(&snapshot->references, 1);
    return snapshot;
}

struct snapshot *snapshot_retain(struct snapshot *snapshot) {
    atomic_fetch_add(&snapshot->references, 1);
    return snapshot;
}

void snapshot_release(struct snapshot *snapshot) {
    if (!snapshot || atomic_fetch_sub(&snapshot->references, 1) > 1)
        return;
    (snapshot->pinned ? device_give_pinned : pages_free)(snapshot->bytes, snapshot->size);
    free(snapshot->position.returned);
    free(snapshot->tensors);
    free(snapshot->names);
    free(snapshot->checksums);
    free(snapshot);
}

uint64_t snapshot_chunk_checksum(const struct snapshot *snapshot, size_t chunk) {
    size_t start = snapshot_chunk_start(snapshot, chunk);
    return hash_bytes(snapshot->bytes + start, snapshot_chunk_start(snapshot, chunk + 1) - start, 0);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const convoy_parameter *)a)->name, ((const convoy_parameter *)b)->name);
}

void tensors_sort(convoy_parameter *tensors, size_t count) {
    if (count)
        qsort(tensors, count, sizeof *tensors, compare_names);
}

size_t tensors_lower_bound(const convoy_parameter *tensors, size_t count, const char *name) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(tensors[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const convoy_tensor *tensors_find(const convoy_parameter *tensors, size_t count, const char *name) {
    size_t index = tensors_lower_bound(tensors, count, name);
    return index < count && !strcmp(tensors[index].name, name) ? &tensors[index].tensor : NULL;
}

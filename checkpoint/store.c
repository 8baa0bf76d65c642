/* Finds and reads checkpoints. */
#include "checkpoint/store.h"

#include "base/file.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct checkpoint checkpoint_named(struct tag tag, const uint64_t *writer) {
    struct checkpoint checkpoint = {.tag = tag, .partial = writer != NULL};
    int length = sprintf(checkpoint.name, "step-%09" PRIu64 "-%016" PRIx64 "-%016" PRIx64, tag.steps, tag.run,
                         tag.quorum);
    if (writer)
        sprintf(checkpoint.name + length, ".partial-%016" PRIx64, *writer);
    return checkpoint;
}

bool checkpoint_parse(const char *name, struct checkpoint *checkpoint) {
    static const char partial[] = ".partial-";
    if (strncmp(name, "step-", 5) != 0)
        return false;
    char *end = NULL;
    struct tag tag = {.steps = strtoull(name + 5, &end, 10)};
    tag.run = *end ? strtoull(end + 1, &end, 16) : 0;
    tag.quorum = *end ? strtoull(end + 1, &end, 16) : 0;
    uint64_t writer = strncmp(end, partial, strlen(partial)) ? 0 : strtoull(end + strlen(partial), NULL, 16);
    *checkpoint = checkpoint_named(tag, *end ? &writer : NULL);
    return !strcmp(checkpoint->name, name);
}

int checkpoint_compare(const void *first, const void *second) {
    const struct checkpoint *a = first, *b = second;
    if (a->tag.steps != b->tag.steps)
        return a->tag.steps > b->tag.steps ? -1 : 1;
    return strcmp(a->name, b->name);
}

convoy_status store_list(const char *store, struct checkpoints *list, struct error *error) {
    *list = (struct checkpoints){0};
    DIR *folder = opendir(store);
    size_t capacity = 0;
    struct checkpoint checkpoint;
    for (const struct dirent *entry; folder && (errno = 0, entry = readdir(folder));) {
        if (!checkpoint_parse(entry->d_name, &checkpoint))
            continue;
        if (!array_reserve(&list->items, &capacity, list->count + 1, sizeof checkpoint))
            break;
        list->items[list->count++] = checkpoint;
    }
    int cause = errno;
    if (folder)
        closedir(folder);
    if (list->count)
        qsort(list->items, list->count, sizeof checkpoint, checkpoint_compare);
    if (!cause)
        return CONVOY_OK;
    free(list->items);
    *list = (struct checkpoints){0};
    return fail(error, CONVOY_SYSTEM, "cannot list the checkpoint folder %s: %s", store, strerror(cause));
}

static convoy_status read_manifest(const char *path, struct manifest *manifest, struct error *error) {
    size_t size = 0;
    int file = file_open(AT_FDCWD, path, &size);
    char *text = file >= 0 && size <= MANIFEST_LIMIT ? malloc(size + 1) : NULL;
    convoy_status status = size > MANIFEST_LIMIT ? fail(error, CONVOY_CORRUPT, "it is larger than 1 MiB")
                           : !text || !file_read_at(file, text, size, 0)
                               ? snapshot_unreadable(error)
                               : manifest_parse(text, size, manifest, error);
    if (file >= 0)
        close(file);
    free(text);
    return status;
}

convoy_status store_read_manifest(const char *store, const struct checkpoint *checkpoint,
                                  struct manifest *manifest, struct error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/" MANIFEST_NAME, store, checkpoint->name);
    convoy_status status = read_manifest(path, manifest, error);
    if (!status && !tag_equal(manifest->tag, checkpoint->tag))
        status = fail(error, CONVOY_CORRUPT, "it belongs to another checkpoint");
    return status ? fail(error, status, "%s: %s", path, error->text) : CONVOY_OK;
}

struct check {
    const struct manifest *manifest;
    uint32_t rank;
    const struct load *how;
};

static convoy_status check_shard(void *context, const struct snapshot *snapshot, struct error *error) {
    const struct check *check = context;
    const struct shard *shard = &check->manifest->shards[check->rank];
    if (snapshot->size != shard->bytes ||
        snapshot_header_checksum(snapshot->bytes, snapshot->data_offset) != shard->header_checksum ||
        !position_is(&snapshot->position, check->manifest->tag, check->rank, check->manifest->ranks))
        return fail(error, CONVOY_CORRUPT, "it is not the shard that the manifest lists");
    return check->how->inspect ? check->how->inspect(check->how->context, snapshot, error) : CONVOY_OK;
}

static bool watch_shard(void *context, size_t bytes) {
    const struct load *how = ((const struct check *)context)->how;
    return !how->watch || how->watch(how->context, bytes);
}

convoy_status store_read_shard(const char *store, const struct checkpoint *checkpoint,
                               const struct manifest *manifest, uint32_t rank, struct load how,
                               struct snapshot **snapshot, struct error *error) {
    char path[PATH_MAX], name[SHARD_NAME_SIZE];
    snprintf(path, sizeof path, "%s/%s/%s", store, checkpoint->name, shard_name(rank, name));
    struct check check = {manifest, rank, &how};
    convoy_status status = snapshot_load(
        &(struct load){path, false, how.extent, check_shard, watch_shard, &check}, snapshot, error);
    return status ? fail(error, status, "%s: %s", path, error->text) : CONVOY_OK;
}

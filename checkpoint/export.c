#include "checkpoint/export.h"

#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/format.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

/* One rank's part of a tensor in the file. */
struct part {
    char *name, *written_as; /* The second is NULL for a copy that adds nothing. */
    uint32_t rank;
    bool is_piece;
    convoy_tensor whole;
    size_t first, count; /* Elements. */
    uint64_t hash;
    size_t offset; /* Of the whole, in the data. */
};

struct joiner {
    const char *store;
    const struct checkpoint *checkpoint;
    struct manifest manifest;
    struct part *parts;
    size_t count, capacity;
    struct error *error;
};

static bool read_layout(const convoy_tensor *layout, struct part *part) {
    if (layout->dtype != CONVOY_I64 || !layout->count || layout->count > 1 + CONVOY_MAX_DIMENSIONS)
        return false;
    const uint64_t *numbers = layout->data;
    part->whole.dimensions = (uint32_t)layout->count - 1;
    part->whole.count = 1;
    for (uint32_t d = 0; d < part->whole.dimensions; d++)
        if (__builtin_mul_overflow(part->whole.count, part->whole.shape[d] = numbers[1 + d],
                                   &part->whole.count))
            return false;
    part->first = numbers[0];
    return part->whole.count <= MAX_ELEMENTS && part->first <= part->whole.count &&
           part->count <= part->whole.count - part->first;
}

static convoy_status list_parts(struct joiner *joiner, const struct snapshot *shard) {
    for (const convoy_parameter *entry = shard->tensors; entry < shard->tensors + shard->tensor_count;
         entry++) {
        char name[TENSOR_NAME_SIZE + sizeof SHARD_SUFFIX];
        size_t length = strlen(entry->name), stem = length - MIN(length, strlen(SHARD_SUFFIX));
        snprintf(name, sizeof name, "%.*s", (int)stem, entry->name);
        if (!strcmp(entry->name + stem, SHARD_SUFFIX) &&
            tensors_find(shard->tensors, shard->tensor_count, name))
            continue;
        snprintf(name, sizeof name, "%s" SHARD_SUFFIX, entry->name);
        const convoy_tensor *layout = tensors_find(shard->tensors, shard->tensor_count, name);
        if (!array_reserve(&joiner->parts, &joiner->capacity, joiner->count + 1, sizeof *joiner->parts))
            return fail_memory(joiner->error);
        struct part *part = &joiner->parts[joiner->count++];
        *part = (struct part){strdup(entry->name),
                              NULL,
                              shard->position.rank,
                              layout != NULL,
                              entry->tensor,
                              0,
                              entry->tensor.count,
                              layout ? 0 : hash_bytes(entry->tensor.data, tensor_bytes(&entry->tensor), 0)};
        if (!part->name)
            return fail_memory(joiner->error);
        if (layout && !read_layout(layout, part))
            return fail(joiner->error, CONVOY_CORRUPT,
                        "\"%s\" of rank %u does not say where its piece belongs", name, part->rank);
    }
    return CONVOY_OK;
}

static int compare_parts(const void *left, const void *right) {
    const struct part *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order                  ? order
           : a->first != b->first ? (a->first > b->first) - (a->first < b->first)
                                  : (int)a->rank - (int)b->rank;
}

/* Pieces are joined. Other tensors are written once if the ranks agree on them, and else once for each. */
static convoy_status name_group(struct part *first, const struct part *end, struct error *error) {
    bool alike = true;
    size_t covered = 0;
    for (const struct part *part = first; part < end; part++) {
        alike &= part->is_piece == first->is_piece && part->hash == first->hash &&
                 tensor_alike(&part->whole, &first->whole);
        covered = part->first <= covered ? MAX(covered, part->first + part->count) : covered;
    }
    for (struct part *part = first; part < end; part++) {
        if (part->is_piece && (!alike || covered != part->whole.count))
            return fail(error, CONVOY_CORRUPT, "the pieces of \"%s\" do not make one whole", part->name);
        if (alike && !part->is_piece && part > first)
            continue;
        if (alike ? !(part->written_as = strdup(part->name))
                  : asprintf(&part->written_as, "rank-%u/%s", part->rank, part->name) < 0)
            return part->written_as = NULL, fail_memory(error);
    }
    return CONVOY_OK;
}

/* Wider types come first, so that all are aligned. */
static json_t *lay_out(struct joiner *joiner) {
    static const char *const dtypes[] = FORMAT_DTYPES;
    json_t *header = json_object();
    for (size_t width = 8, end = 0; width; width /= 2)
        for (struct part *part = joiner->parts; part < joiner->parts + joiner->count; part++) {
            if (!part->written_as || dtype_size(part->whole.dtype) != width)
                continue;
            if (part->is_piece && part > joiner->parts && !strcmp(part[-1].name, part->name)) {
                part->offset = part[-1].offset;
                continue;
            }
            part->offset = end;
            end += tensor_bytes(&part->whole);
            if (json_object_get(header, part->written_as) ||
                json_object_set_new(header, part->written_as,
                                    json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtypes[part->whole.dtype],
                                              "shape", shape_as_json(&part->whole), "data_offsets",
                                              (json_int_t)part->offset, (json_int_t)end))) {
                error_set(joiner->error, CONVOY_INVALID, "two tensors would be written as \"%s\"",
                          part->written_as);
                json_decref(header);
                return NULL;
            }
        }
    return header;
}

static convoy_status read_shard(const struct joiner *joiner, uint32_t rank, struct snapshot **shard) {
    return store_read_shard(joiner->store, joiner->checkpoint, &joiner->manifest, rank, (struct load){0},
                            shard, joiner->error);
}

static convoy_status plan(struct joiner *joiner) {
    convoy_status status =
        store_read_manifest(joiner->store, joiner->checkpoint, &joiner->manifest, joiner->error);
    for (uint32_t rank = 0; !status && rank < joiner->manifest.ranks; rank++) {
        struct snapshot *shard = NULL;
        status = read_shard(joiner, rank, &shard) ? joiner->error->status : list_parts(joiner, shard);
        snapshot_release(shard);
    }
    if (!status && joiner->count)
        qsort(joiner->parts, joiner->count, sizeof *joiner->parts, compare_parts);
    for (size_t first = 0, end = 0; !status && first < joiner->count; first = end) {
        while (end < joiner->count && !strcmp(joiner->parts[end].name, joiner->parts[first].name))
            end++;
        status = name_group(joiner->parts + first, joiner->parts + end, joiner->error);
    }
    return status;
}

/* Leaves a failure to write in the file's error flag. */
static convoy_status write_parts(const struct joiner *joiner, const json_t *header, FILE *out) {
    uint64_t size = json_dumpb(header, NULL, 0, JSON_COMPACT), padded = roundup(size, 8);
    fwrite(&padded, sizeof padded, 1, out);
    json_dumpf(header, out, JSON_COMPACT);
    fprintf(out, "%*s", (int)(padded - size), "");
    for (uint32_t rank = 0; rank < joiner->manifest.ranks && !ferror(out); rank++) {
        struct snapshot *shard = NULL;
        if (read_shard(joiner, rank, &shard))
            return joiner->error->status;
        for (const struct part *part = joiner->parts; part < joiner->parts + joiner->count; part++) {
            const convoy_tensor *tensor = part->rank == rank && part->written_as
                                              ? tensors_find(shard->tensors, shard->tensor_count, part->name)
                                              : NULL;
            if (tensor && !fseeko(out,
                                  (off_t)(sizeof padded + padded + part->offset +
                                          part->first * dtype_size(tensor->dtype)),
                                  SEEK_SET))
                fwrite(tensor->data, 1, tensor_bytes(tensor), out);
        }
        snapshot_release(shard);
    }
    return CONVOY_OK;
}

static convoy_status write_file(const struct joiner *joiner, const json_t *header, const char *path) {
    char draft[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s.partial-%d", path, (int)getpid());
    FILE *out = fopen(draft, "wxe");
    if (!out)
        return fail(joiner->error, CONVOY_SYSTEM, "cannot write %s: %s", path, strerror(errno));
    convoy_status status = write_parts(joiner, header, out);
    if (!status && (fflush(out) || ferror(out) || fsync(fileno(out)) || rename(draft, path)))
        status = fail(joiner->error, CONVOY_SYSTEM, "cannot write %s: %s", path, strerror(errno));
    fclose(out);
    if (status)
        unlink(draft);
    return status;
}

convoy_status checkpoint_export(const char *store, const struct checkpoint *checkpoint, const char *path,
                                size_t *tensors, struct error *error) {
    if (!lstat(path, &(struct stat){0}))
        return fail(error, CONVOY_INVALID, "%s exists; remove it, or choose another name", path);
    struct joiner joiner = {store, checkpoint, .error = error};
    json_t *header = plan(&joiner) ? NULL : lay_out(&joiner);
    convoy_status status = header ? write_file(&joiner, header, path) : error->status;
    *tensors = json_object_size(header);
    json_decref(header);
    for (size_t i = 0; i < joiner.count; i++) {
        free(joiner.parts[i].name);
        free(joiner.parts[i].written_as);
    }
    free(joiner.parts);
    return status;
}

#include "checkpoint/manifest.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define FORMAT "convoy-checkpoint"

enum { VERSION = 1 };

const char *shard_name(uint32_t rank, char out[SHARD_NAME_SIZE]) {
    snprintf(out, SHARD_NAME_SIZE, "rank-%u.safetensors", rank);
    return out;
}

char *manifest_format(const struct manifest *manifest) {
    json_t *shards = json_array();
    bool whole = true;
    for (uint32_t rank = 0; rank < manifest->ranks; rank++) {
        char name[SHARD_NAME_SIZE];
        const struct shard *shard = &manifest->shards[rank];
        whole &=
            !json_array_append_new(shards, json_pack("{s:s, s:I, s:o}", "file", shard_name(rank, name),
                                                     "bytes", (json_int_t)shard->bytes, "header_checksum",
                                                     json_sprintf("%016" PRIx64, shard->header_checksum)));
    }
    char tag[TAG_TEXT_SIZE];
    tag_format(manifest->tag, tag);
    json_t *root = json_pack("{s:s, s:i, s:s, s:I, s:I, s:o}", "format", FORMAT, "version", VERSION, "tag",
                             tag, "step", (json_int_t)manifest->tag.steps, "batches",
                             (json_int_t)manifest->tag.batches, "shards", shards);
    char *text = whole ? json_dumps(root, JSON_INDENT(2)) : NULL;
    json_decref(root);
    return text;
}

/* File names are checked, but never followed. */
static bool read_shard(json_t *entry, uint32_t rank, struct shard *shard) {
    const char *file = NULL, *checksum = NULL;
    char name[SHARD_NAME_SIZE], *end = NULL;
    json_int_t bytes = 0;
    if (json_unpack(entry, "{s:s, s:I, s:s}", "file", &file, "bytes", &bytes, "header_checksum", &checksum))
        return false;
    *shard = (struct shard){(uint64_t)bytes, strtoull(checksum, &end, 16)};
    return !strcmp(file, shard_name(rank, name)) && bytes > 0 && !*end;
}

static convoy_status read_root(json_t *root, struct manifest *manifest, struct error *error) {
    const char *format = NULL, *tag = NULL;
    json_int_t version = 0, step = 0, batches = 0;
    json_t *shards = NULL;
    if (json_unpack(root, "{s:s, s:I}", "format", &format, "version", &version) ||
        strcmp(format, FORMAT) != 0)
        return fail(error, CONVOY_CORRUPT, "it is not the manifest of a Convoy checkpoint");
    if (version != VERSION)
        return fail(error, CONVOY_MISMATCH, "it has format version %lld, and this Convoy reads only %d",
                    version, VERSION);
    if (json_unpack(root, "{s:s, s:I, s:I, s:o}", "tag", &tag, "step", &step, "batches", &batches, "shards",
                    &shards) ||
        !tag_parse(tag, &manifest->tag) || step < 0 || (uint64_t)step != manifest->tag.steps ||
        batches < step)
        return fail(error, CONVOY_CORRUPT, "its tag, step or batches are missing or do not agree");
    manifest->tag.batches = (uint64_t)batches;
    if (!json_array_size(shards) || json_array_size(shards) > MAX_RANKS)
        return fail(error, CONVOY_CORRUPT, "it must list from 1 to %d shards", MAX_RANKS);
    manifest->ranks = (uint32_t)json_array_size(shards);
    for (uint32_t rank = 0; rank < manifest->ranks; rank++)
        if (!read_shard(json_array_get(shards, rank), rank, &manifest->shards[rank]))
            return fail(error, CONVOY_CORRUPT, "its entry for rank %u is unreadable", rank);
    return CONVOY_OK;
}

convoy_status manifest_parse(const char *text, size_t size, struct manifest *manifest, struct error *error) {
    json_error_t problem;
    json_t *root = json_loadb(text, size, JSON_REJECT_DUPLICATES, &problem);
    if (!root)
        return fail(error, CONVOY_CORRUPT, "it is not JSON: %s, in line %d", problem.text, problem.line);
    convoy_status status = read_root(root, manifest, error);
    json_decref(root);
    return status;
}

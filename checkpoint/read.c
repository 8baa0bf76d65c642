/* Reads snapshots, trusting none of their bytes. */
#include "base/bounds.h"
#include "checkpoint/format.h"
#include "checkpoint/snapshot.h"
#include <jansson.h>

#define malformed(error, ...) fail(error, CONVOY_CORRUPT, "the snapshot is malformed: " __VA_ARGS__)

static bool read_hex(const char *text, uint64_t *value) {
    char digits[CHECKSUM_DIGITS + 1] = "";
    memcpy(digits, text, strnlen(text, CHECKSUM_DIGITS));
    *value = strtoull(digits, NULL, 16);
    return strspn(digits, "0123456789abcdef") == CHECKSUM_DIGITS;
}

static bool read_tag(const char *text, struct tag *tag) {
    char *end = NULL;
    if (!read_hex(text, &tag->run) || text[CHECKSUM_DIGITS] != '-')
        return false;
    tag->steps = strtoull(text + CHECKSUM_DIGITS + 1, &end, 10);
    return *end == '-' && read_hex(end + 1, &tag->quorum);
}

static convoy_status read_returned(const char *text, struct position *position, struct error *error) {
    size_t limit = MIN(strlen(text) / 2 + 1, MAX_BATCHES_PER_STEP);
    position->returned = calloc(limit, sizeof *position->returned);
    if (!position->returned)
        return fail_memory(error);
    for (size_t count = 0; *text; position->returned_count = ++count) {
        char *end = NULL;
        uint64_t batch = strtoull(text, &end, 10);
        if (end == text || count == limit || batch >= position->cursor ||
            (count && batch <= position->returned[count - 1]))
            return malformed(error, "its returned batches do not rise toward the cursor");
        position->returned[count] = batch;
        text = end + (*end == ',');
    }
    return CONVOY_OK;
}

static convoy_status read_position(json_t *metadata, struct position *position, struct error *error) {
    const char *version = json_string_value(json_object_get(metadata, "convoy.version"));
    if (version && strcmp(version, FORMAT_VERSION) != 0)
        return fail(error, CONVOY_MISMATCH,
                    "the snapshot has format version %s, and this Convoy reads only %s", version,
                    FORMAT_VERSION);
    const char *tag = NULL, *rank_text = NULL, *ranks_text = NULL, *cursor = NULL, *returned = NULL;
    uint64_t rank = 0, ranks = 0;
    if (!version ||
        json_unpack(metadata, "{s:s, s:s, s:s, s:s, s:s}", "convoy.tag", &tag, "convoy.rank", &rank_text,
                    "convoy.ranks", &ranks_text, "convoy.cursor", &cursor, "convoy.returned", &returned) ||
        !read_tag(tag, &position->tag) || !text_to_number(rank_text, &rank) ||
        !text_to_number(ranks_text, &ranks) || !text_to_number(cursor, &position->cursor) || rank >= ranks ||
        ranks > MAX_RANKS)
        return malformed(error, "its version, tag, rank or cursor is missing or unreadable");
    position->rank = (uint32_t)rank;
    position->ranks = (uint32_t)ranks;
    convoy_status status = read_returned(returned, position, error);
    position->tag.batches = position->cursor - position->returned_count;
    return status;
}

static bool read_shape(const json_t *shape, convoy_tensor *tensor) {
    if (!json_is_array(shape) || json_array_size(shape) > CONVOY_MAX_DIMENSIONS)
        return false;
    tensor->dimensions = (uint32_t)json_array_size(shape);
    tensor->count = 1;
    for (uint32_t i = 0; i < tensor->dimensions; i++) {
        const json_t *extent = json_array_get(shape, i);
        tensor->shape[i] = (uint64_t)json_integer_value(extent);
        if (!json_is_integer(extent) || json_integer_value(extent) < 0 ||
            __builtin_mul_overflow(tensor->count, tensor->shape[i], &tensor->count))
            return false;
    }
    return tensor->count <= UINT64_C(1) << 48;
}

/* Tensors follow one another in the header as they do in the data. */
static convoy_status read_tensor(const char *name, json_t *entry, size_t *offset, convoy_tensor *tensor,
                                 struct error *error) {
    static const char *const dtypes[] = FORMAT_DTYPES;
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_int_t start = 0, end = 0;
    if (json_unpack(entry, "{s:s, s:o, s:[I, I!]}", "dtype", &dtype, "shape", &shape, "data_offsets", &start,
                    &end) ||
        !read_shape(shape, tensor))
        return malformed(error, "\"%s\" has no readable type, shape and offsets", name);
    for (tensor->dtype = 0; strcmp(dtype, dtypes[tensor->dtype]) != 0;)
        if (++tensor->dtype == (convoy_dtype)DTYPE_COUNT)
            return malformed(error, "\"%s\" has the unknown type %s", name, dtype);
    if ((size_t)start != *offset || (size_t)end != *offset + tensor_bytes(tensor) || end < start ||
        *offset % dtype_size(tensor->dtype))
        return malformed(error, "the offsets of \"%s\" do not fit its shape and place", name);
    *offset = (size_t)end;
    return CONVOY_OK;
}

static convoy_status read_tensors(json_t *header, struct snapshot *snapshot, size_t *data_size,
                                  struct error *error) {
    snapshot->tensors = calloc(json_object_size(header), sizeof *snapshot->tensors);
    char *names = snapshot->names = malloc(snapshot->data_offset);
    if (!snapshot->tensors || !names)
        return fail_memory(error);
    for (void *item = json_object_iter(header); item; item = json_object_iter_next(header, item)) {
        const char *name = json_object_iter_key(item);
        if (!strcmp(name, "__metadata__"))
            continue;
        struct named_tensor *entry = &snapshot->tensors[snapshot->tensor_count++];
        entry->name = names;
        names = stpcpy(names, name) + 1;
        if (read_tensor(name, json_object_iter_value(item), data_size, &entry->tensor, error))
            return error->status;
    }
    return CONVOY_OK;
}

static convoy_status read_checksums(const json_t *text, struct snapshot *snapshot, struct error *error) {
    size_t chunks = snapshot_chunk_count(snapshot);
    if (!json_is_string(text) || json_string_length(text) != chunks * CHECKSUM_DIGITS)
        return malformed(error, "it lacks the %zu checksums that its tensors need", chunks);
    snapshot->checksums = calloc(chunks + 1, sizeof *snapshot->checksums);
    if (!snapshot->checksums)
        return fail_memory(error);
    for (size_t i = 0; i < chunks; i++)
        if (!read_hex(json_string_value(text) + i * CHECKSUM_DIGITS, &snapshot->checksums[i]))
            return malformed(error, "checksum %zu is not a number", i);
    return CONVOY_OK;
}

static convoy_status read_header(json_t *header, const uint8_t *head, struct snapshot *snapshot,
                                 struct error *error) {
    json_t *metadata = json_object_get(header, "__metadata__");
    size_t data_size = 0;
    if (read_position(metadata, &snapshot->position, error) ||
        read_tensors(header, snapshot, &data_size, error))
        return error->status;
    snapshot->size = snapshot->data_offset + data_size;
    if (read_checksums(json_object_get(metadata, "convoy.checksums"), snapshot, error))
        return error->status;
    snapshot->bytes = pages_allocate(snapshot->size);
    if (!snapshot->bytes)
        return fail(error, CONVOY_SYSTEM, "there is no memory for a snapshot of %zu bytes", snapshot->size);
    uint8_t *data = mempcpy(snapshot->bytes, head, snapshot->data_offset);
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        snapshot->tensors[i].tensor.data = data;
        data += tensor_bytes(&snapshot->tensors[i].tensor);
    }
    tensors_sort(snapshot->tensors, snapshot->tensor_count);
    return CONVOY_OK;
}

convoy_status snapshot_head_size(const uint8_t prefix[SNAPSHOT_PREFIX_BYTES], size_t *size,
                                 struct error *error) {
    uint64_t length = 0;
    memcpy(&length, prefix, sizeof length);
    if (length < HEADER_CHECKED_FROM || length > SNAPSHOT_HEADER_LIMIT || length % 8)
        return malformed(error, "its header claims %" PRIu64 " bytes; it must be a multiple of 8 up to %d",
                         length, SNAPSHOT_HEADER_LIMIT);
    *size = SNAPSHOT_PREFIX_BYTES + length;
    return CONVOY_OK;
}

convoy_status snapshot_from_head(const uint8_t *head, size_t size, struct snapshot **read,
                                 struct error *error) {
    const char *text = (const char *)head + SNAPSHOT_PREFIX_BYTES;
    uint64_t checksum = 0;
    if (memcmp(text, FORMAT_OPENING, strlen(FORMAT_OPENING)) != 0 ||
        !read_hex((const char *)head + HEADER_CHECKSUM_AT, &checksum) ||
        checksum != format_header_checksum(head, size))
        return fail(error, CONVOY_CORRUPT, "the snapshot's header fails its checksum");
    json_error_t problem;
    json_t *header = json_loadb(text, size - SNAPSHOT_PREFIX_BYTES, JSON_REJECT_DUPLICATES, &problem);
    if (!header)
        return malformed(error, "its header is not JSON: %s", problem.text);
    struct snapshot *snapshot = snapshot_create();
    if (snapshot)
        snapshot->data_offset = size;
    convoy_status status = snapshot ? read_header(header, head, snapshot, error) : fail_memory(error);
    json_decref(header);
    if (status)
        snapshot_release(snapshot);
    else
        *read = snapshot;
    return status;
}

convoy_status snapshot_verify_chunk(const struct snapshot *snapshot, size_t chunk, struct error *error) {
    if (snapshot_chunk_checksum(snapshot, chunk) == snapshot->checksums[chunk])
        return CONVOY_OK;
    return fail(error, CONVOY_CORRUPT, "the snapshot's bytes from %zu to %zu fail their checksum",
                snapshot_chunk_start(snapshot, chunk), snapshot_chunk_start(snapshot, chunk + 1));
}

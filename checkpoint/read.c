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

static convoy_status read_returned(const char *text, struct position *position, struct error *error) {
    size_t limit = MIN(strlen(text) / 2 + 1, MAX_REPLICAS);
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
        !tag_parse(tag, &position->tag) || !text_to_number(rank_text, &rank) ||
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
    return tensor->count <= MAX_ELEMENTS;
}

/* Until the data has memory, `data` holds the tensor's offset in it. */
static size_t offset_of(const convoy_parameter *entry) {
    return (size_t)entry->tensor.data;
}

static convoy_status read_tensor(const char *name, json_t *entry, convoy_tensor *tensor,
                                 struct error *error) {
    static const char *const dtypes[] = FORMAT_DTYPES;
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_int_t start = 0, end = 0;
    if (json_unpack(entry, "{s:s, s:o, s:[I, I!]}", "dtype", &dtype, "shape", &shape, "data_offsets", &start,
                    &end) ||
        !read_shape(shape, tensor))
        return malformed(error, "\"%s\" has no readable type, offsets and shape of up to 8 dimensions", name);
    for (tensor->dtype = 0; strcmp(dtype, dtypes[tensor->dtype]) != 0;)
        if (++tensor->dtype == (convoy_dtype)DTYPE_COUNT)
            return fail(error, CONVOY_CORRUPT,
                        "the snapshot has \"%s\" as %s, a type that Convoy does not know", name, dtype);
    if (start < 0 || end < start || (size_t)(end - start) != tensor_bytes(tensor))
        return malformed(error, "the offsets of \"%s\" do not fit its shape", name);
    tensor->data = (void *)start; /* NOLINT(performance-no-int-to-ptr) */
    return CONVOY_OK;
}

static int compare_places(const void *first, const void *second) {
    const convoy_parameter *a = first, *b = second;
    if (offset_of(a) != offset_of(b))
        return offset_of(a) < offset_of(b) ? -1 : 1;
    return (a->tensor.count > 0) - (b->tensor.count > 0);
}

/* The tensors must cover the data without gap or overlap. That gives the snapshot's size. */
static convoy_status read_tensors(json_t *header, struct snapshot *snapshot, struct error *error) {
    snapshot->tensors = calloc(json_object_size(header) + 1, sizeof *snapshot->tensors);
    char *names = snapshot->names = malloc(snapshot->data_offset);
    if (!snapshot->tensors || !names)
        return fail_memory(error);
    for (void *item = json_object_iter(header); item; item = json_object_iter_next(header, item)) {
        const char *name = json_object_iter_key(item);
        if (!strcmp(name, "__metadata__"))
            continue;
        convoy_parameter *entry = &snapshot->tensors[snapshot->tensor_count++];
        entry->name = names;
        names = stpcpy(names, name) + 1;
        if (read_tensor(name, json_object_iter_value(item), &entry->tensor, error))
            return error->status;
    }
    qsort(snapshot->tensors, snapshot->tensor_count, sizeof *snapshot->tensors, compare_places);
    size_t end = 0;
    for (const convoy_parameter *entry = snapshot->tensors;
         entry < snapshot->tensors + snapshot->tensor_count; entry++) {
        if (offset_of(entry) != end)
            return malformed(error, "\"%s\" does not begin where the tensor before it ends", entry->name);
        end += tensor_bytes(&entry->tensor);
    }
    snapshot->size = snapshot->data_offset + end;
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

static convoy_status allocate_bytes(const uint8_t *head, struct snapshot *snapshot, struct error *error) {
    snapshot->bytes = pages_allocate(snapshot->size);
    if (!snapshot->bytes)
        return fail(error, CONVOY_SYSTEM, "there is no memory for a snapshot of %zu bytes", snapshot->size);
    uint8_t *data = mempcpy(snapshot->bytes, head, snapshot->data_offset);
    for (size_t i = 0; i < snapshot->tensor_count; i++)
        snapshot->tensors[i].tensor.data = data + offset_of(&snapshot->tensors[i]);
    tensors_sort(snapshot->tensors, snapshot->tensor_count);
    return CONVOY_OK;
}

static convoy_status read_header(json_t *header, bool is_ours, size_t file_size, struct snapshot *snapshot,
                                 struct error *error) {
    json_t *metadata = json_object_get(header, "__metadata__");
    if ((is_ours && read_position(metadata, &snapshot->position, error)) ||
        read_tensors(header, snapshot, error))
        return error->status;
    if (file_size && file_size != snapshot->size)
        return fail(error, CONVOY_CORRUPT, "the snapshot has %zu bytes, but its header describes %zu",
                    file_size, snapshot->size);
    return is_ours ? read_checksums(json_object_get(metadata, "convoy.checksums"), snapshot, error)
                   : CONVOY_OK;
}

convoy_status snapshot_head_size(const uint8_t prefix[SNAPSHOT_PREFIX_BYTES], size_t *size,
                                 struct error *error) {
    uint64_t length = 0;
    memcpy(&length, prefix, sizeof length);
    if (length > SNAPSHOT_HEADER_LIMIT)
        return fail(error, CONVOY_CORRUPT,
                    "the snapshot is not a safetensors file: its header claims %" PRIu64
                    " bytes, and the limit is %d",
                    length, SNAPSHOT_HEADER_LIMIT);
    *size = SNAPSHOT_PREFIX_BYTES + length;
    return CONVOY_OK;
}

uint64_t snapshot_header_checksum(const uint8_t *head, size_t size) {
    uint64_t checksum = 0;
    bool has_one = size >= HEADER_CHECKED_FROM &&
                   !memcmp(head + SNAPSHOT_PREFIX_BYTES, FORMAT_OPENING, strlen(FORMAT_OPENING)) &&
                   read_hex((const char *)head + HEADER_CHECKSUM_AT, &checksum);
    return has_one ? checksum : 0;
}

convoy_status snapshot_from_head(const struct snapshot_head *head, struct snapshot **read,
                                 struct error *error) {
    uint64_t checksum = snapshot_header_checksum(head->bytes, head->size);
    bool is_ours = checksum && checksum == format_header_checksum(head->bytes, head->size);
    if (!is_ours && !head->may_be_foreign)
        return fail(error, CONVOY_CORRUPT, "the snapshot's header fails its checksum");
    json_error_t problem;
    json_t *header = json_loadb((const char *)head->bytes + SNAPSHOT_PREFIX_BYTES,
                                head->size - SNAPSHOT_PREFIX_BYTES, JSON_REJECT_DUPLICATES, &problem);
    struct snapshot *snapshot = snapshot_create();
    convoy_status status = snapshot ? CONVOY_OK : fail_memory(error);
    if (!status && !json_is_object(header))
        status = malformed(error, "its header is not a JSON object: %s", problem.text);
    if (!status) {
        snapshot->data_offset = head->size;
        status = read_header(header, is_ours, head->file_size, snapshot, error);
    }
    json_decref(header);
    if (!status)
        status = allocate_bytes(head->bytes, snapshot, error);
    if (status)
        snapshot_release(snapshot);
    else
        *read = snapshot;
    return status;
}

convoy_status snapshot_verify_chunk(const struct snapshot *snapshot, size_t chunk, struct error *error) {
    if (!snapshot->checksums || snapshot_chunk_checksum(snapshot, chunk) == snapshot->checksums[chunk])
        return CONVOY_OK;
    return fail(error, CONVOY_CORRUPT, "the snapshot's bytes from %zu to %zu fail their checksum",
                snapshot_chunk_start(snapshot, chunk), snapshot_chunk_start(snapshot, chunk + 1));
}

/* Takes snapshots. */
#include "checkpoint/copy.h"
#include "checkpoint/format.h"
#include "checkpoint/snapshot.h"
#include <jansson.h>

#define CHECKSUMS_OPENING "\"convoy.checksums\":\""

static json_t *describe_position(const struct position *position, size_t chunks) {
    size_t digits = chunks * CHECKSUM_DIGITS, at = 0;
    char *text = malloc(digits + position->returned_count * 21 + 1);
    if (!text)
        return NULL;
    memset(text, '0', digits); /* The checksums are filled in as the data is copied. */
    for (size_t i = 0; i < position->returned_count; i++)
        at += (size_t)sprintf(text + digits + at, "%s%" PRIu64, i ? "," : "", position->returned[i]);
    char tag[TAG_TEXT_SIZE];
    tag_format(position->tag, tag);
    json_t *metadata = json_pack(
        "{s:s, s:s, s:s%, s:s, s:o, s:o, s:o, s:s%}", "convoy.header_checksum", "0000000000000000",
        "convoy.version", FORMAT_VERSION, "convoy.checksums", text, digits, "convoy.tag", tag, "convoy.rank",
        json_sprintf("%u", position->rank), "convoy.ranks", json_sprintf("%u", position->ranks),
        "convoy.cursor", json_sprintf("%" PRIu64, position->cursor), "convoy.returned", text + digits, at);
    free(text);
    return metadata;
}

static json_t *describe_tensor(const convoy_tensor *tensor, size_t offset) {
    static const char *const dtypes[] = FORMAT_DTYPES;
    json_t *shape = json_array();
    for (uint32_t i = 0; i < MAX(tensor->dimensions, 1); i++)
        if (json_array_append_new(
                shape, json_integer((json_int_t)(tensor->dimensions ? tensor->shape[i] : tensor->count)))) {
            json_decref(shape);
            return NULL;
        }
    return json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtypes[tensor->dtype], "shape", shape, "data_offsets",
                     (json_int_t)offset, (json_int_t)offset + (json_int_t)tensor_bytes(tensor));
}

/* Wider types go first, which aligns every tensor without the gaps that safetensors forbids. Returns the
 * header, or NULL, and lists the copies to make in the order of the file. */
static char *lay_out(const struct position *position, const struct named_tensor *tensors, size_t count,
                     struct copy *copies, size_t *data_size) {
    *data_size = 0;
    for (size_t i = 0; i < count; i++)
        *data_size += tensor_bytes(&tensors[i].tensor);
    json_t *header = json_pack("{s:o}", "__metadata__",
                               describe_position(position, howmany(*data_size, SNAPSHOT_CHUNK_BYTES)));
    bool whole = header != NULL;
    size_t offset = 0;
    for (size_t width = 8; width; width /= 2)
        for (size_t i = 0; i < count && whole; i++) {
            const convoy_tensor *tensor = &tensors[i].tensor;
            if (dtype_size(tensor->dtype) != width)
                continue;
            whole = !json_object_set_new(header, tensors[i].name, describe_tensor(tensor, offset));
            *copies++ = (struct copy){.from = tensor->data, .size = tensor_bytes(tensor)};
            offset += tensor_bytes(tensor);
        }
    char *text = whole ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    return text;
}

static void write_checksum(uint8_t *at, uint64_t checksum) {
    char digits[CHECKSUM_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, checksum);
    memcpy(at, digits, CHECKSUM_DIGITS);
}

struct sealing {
    struct snapshot *snapshot;
    uint8_t *checksums;
};

static void seal_chunk(void *context, size_t chunk) {
    const struct sealing *sealing = context;
    write_checksum(sealing->checksums + chunk * CHECKSUM_DIGITS,
                   snapshot_chunk_checksum(sealing->snapshot, chunk));
}

static convoy_status fill(struct snapshot *snapshot, const char *header, struct copy *copies, size_t count,
                          size_t data_size, struct error *error) {
    size_t length = strlen(header);
    snapshot->data_offset = roundup(SNAPSHOT_PREFIX_BYTES + length, 64);
    uint64_t padded = snapshot->data_offset - SNAPSHOT_PREFIX_BYTES;
    if (padded > SNAPSHOT_HEADER_LIMIT)
        return fail(error, CONVOY_INVALID, "the names and shapes of %zu tensors pass the limit of %d bytes",
                    count, SNAPSHOT_HEADER_LIMIT);
    snapshot->size = snapshot->data_offset + data_size;
    uint8_t *bytes = snapshot->bytes = pages_allocate(snapshot->size);
    if (!bytes)
        return fail(error, CONVOY_SYSTEM, "there is no memory for a snapshot of %zu bytes", snapshot->size);
    memcpy(bytes, &padded, SNAPSHOT_PREFIX_BYTES);
    memset(mempcpy(bytes + SNAPSHOT_PREFIX_BYTES, header, length), ' ', padded - length);

    uint8_t *to = bytes + snapshot->data_offset;
    for (size_t i = 0; i < count; to += copies[i++].size)
        copies[i].to = to;
    size_t checksums = (size_t)(strstr(header, CHECKSUMS_OPENING) - header) + strlen(CHECKSUMS_OPENING);
    struct sealing sealing = {snapshot, bytes + SNAPSHOT_PREFIX_BYTES + checksums};
    copy_all(copies, count, SNAPSHOT_CHUNK_BYTES, seal_chunk, &sealing);
    write_checksum(bytes + HEADER_CHECKSUM_AT, format_header_checksum(bytes, snapshot->data_offset));
    return CONVOY_OK;
}

convoy_status snapshot_take(const struct position *position, const struct named_tensor *tensors, size_t count,
                            struct snapshot **taken, struct error *error) {
    struct snapshot *snapshot = snapshot_create();
    struct copy *copies = calloc(count + 1, sizeof *copies);
    size_t data_size = 0;
    char *header = snapshot && copies ? lay_out(position, tensors, count, copies, &data_size) : NULL;
    convoy_status status =
        header ? fill(snapshot, header, copies, count, data_size, error) : fail_memory(error);
    free(header);
    free(copies);
    if (status) {
        snapshot_release(snapshot);
        return status;
    }
    snapshot->position.tag = position->tag;
    *taken = snapshot;
    return CONVOY_OK;
}

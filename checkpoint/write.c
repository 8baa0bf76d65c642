/* Takes snapshots. */
#include "checkpoint/copy.h"
#include "checkpoint/format.h"
#include "checkpoint/snapshot.h"
#include "collectives/device/device.h"
#include <jansson.h>

#define CHECKSUMS_OPENING "\"convoy.checksums\":\""

/* The header is printed as it goes: a tree of it would take ten times the memory, and the time. */
static void print_position(FILE *out, const struct position *position, size_t chunks) {
    char tag[TAG_TEXT_SIZE];
    tag_format(position->tag, tag);
    /* The checksums are filled in as the data is copied. */
    fprintf(out, FORMAT_OPENING "%016d\",\"convoy.version\":\"" FORMAT_VERSION "\"," CHECKSUMS_OPENING, 0);
    for (size_t i = 0; i < chunks; i++)
        fprintf(out, "%016d", 0);
    fprintf(
        out,
        "\",\"convoy.tag\":\"%s\",\"convoy.rank\":\"%u\",\"convoy.ranks\":\"%u\",\"convoy.cursor\":\"%" PRIu64
        "\",\"convoy.returned\":\"",
        tag, position->rank, position->ranks, position->cursor);
    for (size_t i = 0; i < position->returned_count; i++)
        fprintf(out, "%s%" PRIu64, i ? "," : "", position->returned[i]);
    fputs("\"}", out);
}

static bool print_tensor(FILE *out, const convoy_parameter *entry, size_t offset) {
    static const char *const dtypes[] = FORMAT_DTYPES;
    const convoy_tensor *tensor = &entry->tensor;
    json_t *name = json_string(entry->name);
    bool printed = fputc(',', out) != EOF && name && !json_dumpf(name, out, JSON_ENCODE_ANY);
    json_decref(name);
    fprintf(out, ":{\"dtype\":\"%s\",\"shape\":[%" PRIu64, dtypes[tensor->dtype],
            tensor->dimensions ? tensor->shape[0] : tensor->count);
    for (uint32_t i = 1; i < tensor->dimensions; i++)
        fprintf(out, ",%" PRIu64, tensor->shape[i]);
    fprintf(out, "],\"data_offsets\":[%zu,%zu]}", offset, offset + tensor_bytes(tensor));
    return printed;
}

/* Wider types go first, which aligns every tensor without the gaps that safetensors forbids. Returns the
 * header, or NULL, and lists the copies to make in the order of the file. */
static char *lay_out(const struct position *position, const convoy_parameter *tensors, size_t count,
                     struct copy *copies, size_t *data_size) {
    for (size_t i = 0; i < count; i++)
        *data_size += tensor_bytes(&tensors[i].tensor);
    char *text = NULL;
    size_t length = 0, offset = 0;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;
    print_position(out, position, howmany(*data_size, SNAPSHOT_CHUNK_BYTES));
    bool whole = true;
    for (size_t width = 8; width; width /= 2)
        for (size_t i = 0; i < count; i++) {
            const convoy_tensor *tensor = &tensors[i].tensor;
            if (dtype_size(tensor->dtype) != width)
                continue;
            whole &= print_tensor(out, &tensors[i], offset);
            *copies++ = (struct copy){.from = tensor->data, .size = tensor_bytes(tensor), on_device(tensor)};
            offset += tensor_bytes(tensor);
        }
    whole &= fputc('}', out) != EOF && !ferror(out);
    if (!fclose(out) && whole)
        return text;
    free(text);
    return NULL;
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
    for (size_t i = 0; i < count; i++)
        snapshot->pinned |= copies[i].on_device;
    uint8_t *bytes = snapshot->bytes =
        (snapshot->pinned ? device_take_pinned : pages_allocate)(snapshot->size);
    if (!bytes)
        return fail(error, CONVOY_SYSTEM, "there is no memory for a snapshot of %zu bytes", snapshot->size);
    memcpy(bytes, &padded, SNAPSHOT_PREFIX_BYTES);
    memset(mempcpy(bytes + SNAPSHOT_PREFIX_BYTES, header, length), ' ', padded - length);

    uint8_t *to = bytes + snapshot->data_offset;
    for (size_t i = 0; i < count; to += copies[i++].size)
        copies[i].to = to;
    size_t checksums = (size_t)(strstr(header, CHECKSUMS_OPENING) - header) + strlen(CHECKSUMS_OPENING);
    struct sealing sealing = {snapshot, bytes + SNAPSHOT_PREFIX_BYTES + checksums};
    if (copy_all(copies, count, seal_chunk, &sealing, error))
        return error->status;
    write_checksum(bytes + HEADER_CHECKSUM_AT, format_header_checksum(bytes, snapshot->data_offset));
    return CONVOY_OK;
}

convoy_status snapshot_take(const struct position *position, const convoy_parameter *tensors, size_t count,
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
    snapshot->position = (struct position){position->tag, position->rank, position->ranks};
    *taken = snapshot;
    return CONVOY_OK;
}

/* Any bytes as a safetensors file: as they are, and with the checksum and lengths that would hide the parser
 * put right. */
#include "checkpoint/snapshot.h"
#include "checkpoint/format.h"
#include "tests/fuzz/fuzz.h"

static void read_head(struct snapshot_head head) {
    struct snapshot *snapshot = NULL;
    struct error error;
    if (snapshot_from_head(&head, &snapshot, &error))
        return;
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        const convoy_tensor *tensor = &snapshot->tensors[i].tensor;
        const uint8_t *start = tensor->data;
        if (start < snapshot->bytes + snapshot->data_offset ||
            start + tensor_bytes(tensor) > snapshot->bytes + snapshot->size ||
            tensors_find(snapshot->tensors, snapshot->tensor_count, snapshot->tensors[i].name) != tensor)
            abort();
    }
    if (snapshot_chunk_count(snapshot))
        snapshot_verify_chunk(snapshot, snapshot_chunk_count(snapshot) - 1, &error);
    snapshot_release(snapshot);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t head_size = 0;
    struct error error;
    if (size < SNAPSHOT_PREFIX_BYTES)
        return 0;
    if (!snapshot_head_size(data, &head_size, &error) && head_size <= size)
        read_head((struct snapshot_head){data, head_size, size, true});
    const uint8_t *last = memrchr(data + SNAPSHOT_PREFIX_BYTES, '}', size - SNAPSHOT_PREFIX_BYTES);
    head_size = last ? (size_t)(last + 1 - data) : 0;
    if (head_size < HEADER_CHECKED_FROM)
        return 0;
    uint8_t *head = memcpy(malloc(head_size), data, head_size);
    char digits[CHECKSUM_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, format_header_checksum(head, head_size));
    memcpy(head + HEADER_CHECKSUM_AT, digits, CHECKSUM_DIGITS);
    read_head((struct snapshot_head){head, head_size});
    free(head);
    return 0;
}

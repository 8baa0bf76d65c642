/* What the writer and the reader of snapshots share. */
#ifndef CHECKPOINT_FORMAT_H
#define CHECKPOINT_FORMAT_H

#include "base/hash.h"
#include <stdlib.h>
#include <string.h>

#define FORMAT_VERSION "1"

/* Every header starts with this and 16 hex digits: the checksum of all of the header after them. */
#define FORMAT_OPENING "{\"__metadata__\":{\"convoy.header_checksum\":\""

enum {
    CHECKSUM_DIGITS = 16,
    HEADER_CHECKSUM_AT = 8 + sizeof FORMAT_OPENING - 1,
    HEADER_CHECKED_FROM = HEADER_CHECKSUM_AT + CHECKSUM_DIGITS,
};

static inline uint64_t format_header_checksum(const uint8_t *head, size_t size) {
    return hash_bytes(head + HEADER_CHECKED_FROM, size - HEADER_CHECKED_FROM, 0);
}

/* Indexed by convoy_dtype. */
#define FORMAT_DTYPES                                                                                        \
    { "F32", "F64", "F16", "BF16", "I32", "I64", "U8" }

#endif

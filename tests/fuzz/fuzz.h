/* What the libFuzzer targets share. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "base/alloc.h"
#include "transport/wire.h"
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct input {
    const uint8_t *data;
    size_t left;
};

/* Zeros follow the end. */
static inline uint8_t take_byte(struct input *input) {
    return input->left ? (input->left--, *input->data++) : 0;
}

/* The fuzzer cannot see into protobuf-c, so this makes well-formed messages of any content from its bytes.
 * Now and then it passes the bytes on as they are. */
struct packet take_message(struct input *input, const ProtobufCMessageDescriptor *descriptor);

#endif

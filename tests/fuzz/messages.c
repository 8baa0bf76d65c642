#include "tests/fuzz/fuzz.h"

#include <stdio.h>

enum { VARINT = 0, FIXED64 = 1, LENGTH_PREFIXED = 2 };

static void put_varint(FILE *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        fputc((int)(value & 0x7f) | 0x80, out);
    fputc((int)value, out);
}

/* Mostly small, so that ids and steps often agree. A byte of 0 gives what lets a Hello in. */
static uint64_t take_number(struct input *input, const char *field) {
    static const uint64_t extremes[] = {1000,      1024,       1025,      65536,
                                        INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX};
    uint8_t byte = take_byte(input);
    if (byte == 0 && strstr(field, "timeout_ms"))
        return 100;
    if (byte == 0)
        return strstr(" version process ranks min_replicas id ", field) && strcmp(field, "rank") != 0;
    return byte >= 248 ? extremes[byte - 248] : byte % 5;
}

static struct packet take_fields(struct input *input, const ProtobufCMessageDescriptor *descriptor);

/* NOLINTBEGIN(misc-no-recursion): messages nest, but none contains itself */
static void put_field(FILE *out, struct input *input, const ProtobufCFieldDescriptor *field) {
    static const char *const texts[] = {"a", "b", "c", "d", "", "%s%n", "\xff", "\n"};
    if (field->type == PROTOBUF_C_TYPE_MESSAGE || field->type == PROTOBUF_C_TYPE_STRING) {
        const char *text = field->descriptor ? "" : texts[take_byte(input) % LENGTH(texts)];
        struct packet part = field->descriptor ? take_fields(input, field->descriptor)
                                               : (struct packet){(uint8_t *)strdup(text), strlen(text)};
        put_varint(out, field->id << 3 | LENGTH_PREFIXED);
        put_varint(out, part.size);
        fwrite(part.data, 1, part.size, out);
        free(part.data);
        return;
    }
    uint64_t number = take_number(input, field->name);
    put_varint(out, field->id << 3 | (field->type == PROTOBUF_C_TYPE_FIXED64 ? FIXED64 : VARINT));
    if (field->type == PROTOBUF_C_TYPE_FIXED64)
        fwrite(&number, sizeof number, 1, out);
    else
        put_varint(out, field->type == PROTOBUF_C_TYPE_UINT64 ? number : (uint32_t)number);
}

static struct packet take_fields(struct input *input, const ProtobufCMessageDescriptor *descriptor) {
    char *bytes = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&bytes, &size);
    bool is_choice = descriptor->n_fields && descriptor->fields->flags & PROTOBUF_C_FIELD_FLAG_ONEOF;
    unsigned choice = is_choice ? take_byte(input) % descriptor->n_fields : 0;
    for (unsigned i = 0; i < descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[i];
        unsigned count = is_choice                                   ? i == choice
                         : field->label == PROTOBUF_C_LABEL_REPEATED ? (take_byte(input) + 1U) % 4
                         : field->type == PROTOBUF_C_TYPE_MESSAGE    ? take_byte(input) < 192
                                                                     : 1;
        while (count--)
            put_field(out, input, field);
    }
    fclose(out);
    return (struct packet){(uint8_t *)bytes, size};
}
/* NOLINTEND(misc-no-recursion) */

struct packet take_message(struct input *input, const ProtobufCMessageDescriptor *descriptor) {
    if (take_byte(input) != UINT8_MAX)
        return take_fields(input, descriptor);
    size_t size = take_byte(input);
    struct packet packet = {malloc(size + 1), size};
    for (size_t i = 0; i < size; i++)
        packet.data[i] = take_byte(input);
    return packet;
}

/* Helpers for the messages of convoy.proto. */
#ifndef TRANSPORT_WIRE_H
#define TRANSPORT_WIRE_H

#include "base/tag.h"
#include "convoy.pb-c.h"

enum { WIRE_VERSION = 1 };

/* A message as bytes. `data` is from malloc, and NULL if that failed. */
struct packet {
    uint8_t *data;
    size_t size;
};

struct packet wire_pack(const ProtobufCMessage *message);

/* A deep copy, or NULL if memory ran out. */
void *wire_copy(const ProtobufCMessage *message);
/* Frees a copy, or the result of an unpack. Accepts NULL. */
void wire_free(void *message);

/* These unpack and check everything that later code relies on: required parts, indices, lengths and
 * names. They return NULL and set `*problem` for anything else. */
Wire__Request *wire_read_request(const uint8_t *data, size_t size, const char **problem);
/* `*last` is a copy of the last quorum that came, which it keeps up, and which starts as NULL. */
Wire__Order *wire_read_order(const uint8_t *data, size_t size, Wire__Quorum **last, const char **problem);

struct tag tag_from_wire(const Wire__Tag *tag); /* NULL is no tag. */
Wire__Tag tag_to_wire(struct tag tag);

/* An initialiser for a Request or an Order whose body is `pointer`. */
#define WIRE_REQUEST(CASE, field, pointer)                                                                   \
    {                                                                                                        \
        PROTOBUF_C_MESSAGE_INIT(&wire__request__descriptor), WIRE__REQUEST__BODY_##CASE, {                   \
            .field = (pointer)                                                                               \
        }                                                                                                    \
    }
#define WIRE_ORDER(CASE, field, pointer)                                                                     \
    {                                                                                                        \
        PROTOBUF_C_MESSAGE_INIT(&wire__order__descriptor), WIRE__ORDER__BODY_##CASE, {                       \
            .field = (pointer)                                                                               \
        }                                                                                                    \
    }

#endif

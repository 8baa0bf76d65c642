/* Randomness and secrets. */
#ifndef BASE_SECRET_H
#define BASE_SECRET_H

#include "base/error.h"

enum { SECRET_SIZE = 65 }; /* 64 hex digits and a terminator. */

convoy_status random_fill(void *bytes, size_t size, struct error *error);
convoy_status secret_generate(char secret[SECRET_SIZE], struct error *error);

/* A value that only holders of `secret` can compute for `message`, and that does not give it away. */
void secret_derive(const char *secret, const void *message, size_t size, char out[SECRET_SIZE]);

/* Takes the same time wherever they differ. `offered` need not be terminated. */
bool secret_matches(const char *expected, const char *offered, size_t offered_size);

#endif

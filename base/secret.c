#include "base/secret.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <string.h>
#include <unistd.h>

convoy_status random_fill(void *bytes, size_t size, struct error *error) {
    if (getentropy(bytes, size))
        return fail(error, CONVOY_SYSTEM, "cannot get random bytes: %s", strerror(errno));
    return CONVOY_OK;
}

convoy_status secret_generate(char secret[SECRET_SIZE], struct error *error) {
    uint8_t bytes[SECRET_SIZE / 2];
    if (random_fill(bytes, sizeof bytes, error))
        return error->status;
    text_hex(secret, bytes, sizeof bytes);
    return CONVOY_OK;
}

void secret_derive(const char *secret, const void *message, size_t size, char out[SECRET_SIZE]) {
    uint8_t digest[SECRET_SIZE / 2];
    memset(out, 0, SECRET_SIZE); /* Empty after a failure, and an empty secret matches nothing. */
    if (HMAC(EVP_sha256(), secret, (int)strlen(secret), message, size, digest, NULL))
        text_hex(out, digest, sizeof digest);
}

bool secret_matches(const char *expected, const char *offered, size_t offered_size) {
    return offered_size && offered_size == strlen(expected) &&
           !CRYPTO_memcmp(expected, offered, offered_size);
}

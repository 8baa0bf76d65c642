/* Certificates and keys, as PEM text. */
#ifndef TRANSPORT_TLS_H
#define TRANSPORT_TLS_H

#include "base/error.h"

enum { TLS_PIN_SIZE = 64 };

/* What a server shows. All zeros means no TLS. */
struct identity {
    char *chain, *key;
    char pin[TLS_PIN_SIZE]; /* A hash of its public key, as libcurl takes it. */
};

/* Checks that the two belong together. With two NULL paths it leaves the identity empty. */
convoy_status identity_load(const char *chain_path, const char *key_path, struct identity *identity,
                            struct error *error);
/* Self-signed, for a server whose callers learn its pin over a channel that they trust. */
convoy_status identity_generate(struct identity *identity, struct error *error);
void identity_free(struct identity *identity);

/* Reads a file of certificates. A NULL path gives NULL. */
convoy_status certificates_load(const char *path, char **text, struct error *error);

#endif

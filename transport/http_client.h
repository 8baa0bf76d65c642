/* Fetches byte ranges of one resource over one kept-alive connection. */
#ifndef TRANSPORT_HTTP_CLIENT_H
#define TRANSPORT_HTTP_CLIENT_H

#include "transport/address.h"

struct http_client;

struct http_source {
    struct address address;
    const char *path;
    const char *bearer;
    uint64_t silence_ms; /* A transfer fails once nothing has arrived for this long. */
    /* Hears of every piece that arrives, and of none (0 bytes) many times a second. False cancels. */
    bool (*watch)(void *context, size_t bytes);
    void *context;
    const char *pin; /* Of the server's key, for TLS; or NULL. */
};

/* `source` must outlive the client. */
convoy_status http_client_create(const struct http_source *source, struct http_client **client,
                                 struct error *error);
void http_client_destroy(struct http_client *client);

/* Fills `buffer` with exactly `size` bytes from `offset`. Returns CONVOY_PENDING if the server says to come
 * back later. */
convoy_status http_get_range(struct http_client *client, size_t offset, size_t size, void *buffer,
                             struct error *error);

#endif

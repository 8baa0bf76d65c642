/* A server of replies that are in memory, with byte ranges. Requests have no bodies. */
#ifndef TRANSPORT_HTTP_SERVER_H
#define TRANSPORT_HTTP_SERVER_H

#include "transport/address.h"
#include "transport/tls.h"

enum {
    HTTP_OK = 200,
    HTTP_PARTIAL = 206,
    HTTP_BAD_REQUEST = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_NOT_FOUND = 404,
    HTTP_WRONG_METHOD = 405,
    HTTP_UNAVAILABLE = 503
};

struct http_request {
    const char *path;
    const char *bearer; /* "" if the request has none. */
    bool is_post;
    void *connection;
};

/* A value from the query, or "". */
const char *http_argument(const struct http_request *request, const char *name);

struct http_reply {
    unsigned status;
    const char *type; /* Plain text if NULL. */
    const void *body;
    size_t size;
    void (*release)(void *owner); /* Called once the body is no longer needed. May be NULL. */
    void *owner;
    const char *policy; /* For Content-Security-Policy. NULL allows nothing. */
};

/* Runs on the server's threads. */
typedef struct http_reply http_handler(void *context, const struct http_request *request);

/* A reply whose body is a static string. */
struct http_reply http_text(unsigned status, const char *text);

struct http_server;

/* Fills in the port if it was 0. `identity` outlives the server. */
convoy_status http_server_start(struct address *address, const struct identity *identity,
                                http_handler *handler, void *context, struct http_server **server,
                                struct error *error);
void http_server_stop(struct http_server *server);

#endif

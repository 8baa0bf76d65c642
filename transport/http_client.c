#include "transport/http_client.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "transport/fork_guard.h"
#include "transport/http_server.h"
#include <curl/curl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { WATCH_MS = 20, RECEIVE_BUFFER = 256 * KIB };

struct http_client {
    const struct http_source *source;
    CURL *transfer;
    CURLM *driver; /* Lets a transfer be cancelled at once, where the easy interface takes a second. */
    struct claim claim;
    uint8_t *cursor;
    size_t missing;
    uint64_t heard_ms;
    bool cancelled;
    char cause[CURL_ERROR_SIZE];
};

static long status_of(const struct http_client *client) {
    long status = 0;
    curl_easy_getinfo(client->transfer, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t store(char *bytes, size_t one, size_t size, void *context) {
    (void)one;
    struct http_client *client = context;
    if (status_of(client) != HTTP_PARTIAL)
        return status_of(client) == HTTP_UNAVAILABLE ? size : 0;
    if (size > client->missing)
        return 0;
    memcpy(client->cursor, bytes, size);
    client->cursor += size;
    client->missing -= size;
    client->heard_ms = clock_ms();
    client->cancelled = !client->source->watch(client->source->context, size);
    return client->cancelled ? 0 : size;
}

static void initialise_curl(void) {
    curl_global_init(CURL_GLOBAL_NOTHING);
}

convoy_status http_client_create(const struct http_source *source, struct http_client **created,
                                 struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialise_curl);
    struct http_client *client = *created = calloc(1, sizeof *client);
    if (!client)
        return fail_memory(error);
    client->source = source;
    client->driver = curl_multi_init();
    CURL *transfer = client->transfer = curl_easy_init();
    if (!transfer || !client->driver)
        return fail_memory(error);
    fork_guard_claim(&client->claim, &source->address);
    char host[ADDRESS_TEXT_SIZE], url[TEXT_SIZE];
    text_format(url, sizeof url, "http%s://%s%s", source->pin ? "s" : "",
                address_format(&source->address, host), source->path);
    curl_easy_setopt(transfer, CURLOPT_URL, url);
    if (source->pin) {
        /* The pin names the one key that will do, so no authority or host name is needed. */
        if (curl_easy_setopt(transfer, CURLOPT_PINNEDPUBLICKEY, source->pin))
            return fail(error, CONVOY_SYSTEM, "this libcurl cannot pin a key");
        curl_easy_setopt(transfer, CURLOPT_SSL_VERIFYPEER, 0L);
        curl_easy_setopt(transfer, CURLOPT_SSL_VERIFYHOST, 0L);
    }
    curl_easy_setopt(transfer, CURLOPT_PROXY, "");
    curl_easy_setopt(transfer, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(transfer, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(transfer, CURLOPT_XOAUTH2_BEARER, source->bearer);
    curl_easy_setopt(transfer, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, store);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, client);
    curl_easy_setopt(transfer, CURLOPT_ERRORBUFFER, client->cause);
    return CONVOY_OK;
}

void http_client_destroy(struct http_client *client) {
    if (!client)
        return;
    curl_easy_cleanup(client->transfer);
    curl_multi_cleanup(client->driver);
    fork_guard_release(&client->claim);
    free(client);
}

static CURLcode perform(struct http_client *client) {
    const struct http_source *source = client->source;
    for (int running = 0; !client->cancelled;) {
        if (curl_multi_perform(client->driver, &running))
            return CURLE_OUT_OF_MEMORY;
        if (!running) {
            const CURLMsg *done = curl_multi_info_read(client->driver, &running);
            return done ? done->data.result : CURLE_FAILED_INIT;
        }
        if (clock_ms() > client->heard_ms + source->silence_ms)
            return CURLE_OPERATION_TIMEDOUT;
        curl_multi_poll(client->driver, NULL, 0, WATCH_MS, NULL);
        client->cancelled = !source->watch(source->context, 0);
    }
    return CURLE_ABORTED_BY_CALLBACK;
}

convoy_status http_get_range(struct http_client *client, size_t offset, size_t size, void *buffer,
                             struct error *error) {
    char range[48];
    snprintf(range, sizeof range, "%zu-%zu", offset, offset + size - 1);
    curl_easy_setopt(client->transfer, CURLOPT_RANGE, range);
    client->cursor = buffer;
    client->missing = size;
    client->heard_ms = clock_ms();
    client->cause[0] = '\0';
    curl_multi_add_handle(client->driver, client->transfer);
    CURLcode code = perform(client);
    long status = status_of(client);
    curl_multi_remove_handle(client->driver, client->transfer);

    if (client->cancelled)
        return fail(error, CONVOY_CANCELLED, "the transfer was called off");
    if (status == HTTP_UNAVAILABLE)
        return CONVOY_PENDING;
    if (status && status != HTTP_PARTIAL)
        return fail(error, status == HTTP_UNAUTHORIZED ? CONVOY_DENIED : CONVOY_CORRUPT,
                    "the request for bytes %s got HTTP status %ld", range, status);
    if (code)
        return fail(error, CONVOY_UNREACHABLE, "the transfer of bytes %s failed: %s", range,
                    *client->cause ? client->cause : curl_easy_strerror(code));
    if (client->missing)
        return fail(error, CONVOY_CORRUPT, "the body for bytes %s is %zu bytes short", range,
                    client->missing);
    return CONVOY_OK;
}

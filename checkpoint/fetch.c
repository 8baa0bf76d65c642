#include "checkpoint/fetch.h"

#include "base/clock.h"
#include "base/team.h"
#include "checkpoint/serve.h"
#include "transport/http_client.h"
#include <stdlib.h>

enum { CHUNKS_PER_RANGE = 16, PROGRESS_LOG_MS = 2000, RETRY_LIMIT_MS = 8 };

struct transfer {
    const struct fetch *fetch;
    struct http_source source;
    struct snapshot *snapshot;
    atomic_size_t received;
    atomic_uint_fast64_t logged_ms;
};

/* One thread's share. It verifies each chunk as it completes, while it is in the cache. */
struct worker {
    struct transfer *transfer;
    const struct team *team;
    size_t chunk, arrived_until;
    struct error damage;
};

static void log_progress(struct transfer *transfer, size_t bytes) {
    size_t received = atomic_fetch_add(&transfer->received, bytes) + bytes;
    uint_fast64_t now = clock_ms(), last = atomic_load(&transfer->logged_ms);
    if (now >= last + PROGRESS_LOG_MS && atomic_compare_exchange_strong(&transfer->logged_ms, &last, now))
        log_info(transfer->fetch->logger, "healing: %.1f of %.1f MiB received", (double)received / MIB,
                 (double)transfer->snapshot->size / MIB);
}

static bool watch_data(void *context, size_t bytes) {
    struct worker *worker = context;
    struct transfer *transfer = worker->transfer;
    const struct snapshot *snapshot = transfer->snapshot;
    worker->arrived_until += bytes;
    for (; snapshot_chunk_start(snapshot, worker->chunk + 1) <= worker->arrived_until &&
           worker->chunk < snapshot_chunk_count(snapshot);
         worker->chunk++)
        if (snapshot_verify_chunk(snapshot, worker->chunk, &worker->damage))
            return false;
    log_progress(transfer, bytes);
    return !team_has_failed(worker->team) && transfer->fetch->watch(transfer->fetch->context, bytes);
}

static convoy_status get_published(struct http_client *client, size_t start, size_t size, void *buffer,
                                   struct error *error) {
    convoy_status status = http_get_range(client, start, size, buffer, error);
    return status == CONVOY_PENDING ? fail(error, CONVOY_UNREACHABLE, "the source withdrew its snapshot")
                                    : status;
}

static convoy_status fetch_ranges(struct team *team, void *context, struct error *error) {
    struct transfer *transfer = context;
    struct snapshot *snapshot = transfer->snapshot;
    struct worker worker = {transfer, team};
    struct http_source source = transfer->source;
    source.watch = watch_data;
    source.context = &worker;
    struct http_client *client = NULL;
    convoy_status status = http_client_create(&source, &client, error);
    for (size_t end; !status && team_take(team, &worker.chunk, &end);) {
        size_t start = worker.arrived_until = snapshot_chunk_start(snapshot, worker.chunk);
        status = get_published(client, start, snapshot_chunk_start(snapshot, end) - start,
                               snapshot->bytes + start, error);
    }
    http_client_destroy(client);
    if (worker.damage.status)
        *error = worker.damage;
    return status ? error->status : CONVOY_OK;
}

/* The source publishes once it has made its copy, which may well be after we first ask. */
static convoy_status await_prefix(struct http_client *client, const struct fetch *fetch, uint8_t *prefix,
                                  struct error *error) {
    for (uint64_t tries = 0;; tries++) {
        convoy_status status = http_get_range(client, 0, SNAPSHOT_PREFIX_BYTES, prefix, error);
        if (status != CONVOY_PENDING)
            return status;
        if (!fetch->watch(fetch->context, 0))
            return fail(error, CONVOY_CANCELLED, "the transfer was called off");
        clock_sleep_ms(MIN(1 + tries / 8, RETRY_LIMIT_MS));
    }
}

static convoy_status fetch_head(struct transfer *transfer, struct http_client *client, struct error *error) {
    uint8_t prefix[SNAPSHOT_PREFIX_BYTES];
    size_t size = 0;
    if (await_prefix(client, transfer->fetch, prefix, error) || snapshot_head_size(prefix, &size, error))
        return error->status;
    uint8_t *head = malloc(size);
    convoy_status status = head ? get_published(client, 0, size, head, error) : fail_memory(error);
    if (!status)
        status = snapshot_from_head(&(struct snapshot_head){head, size}, &transfer->snapshot, error);
    free(head);
    return status;
}

convoy_status snapshot_fetch(const struct fetch *fetch, struct snapshot **fetched, struct error *error) {
    struct transfer transfer = {.fetch = fetch,
                                .source = {.path = SNAPSHOT_PATH,
                                           .bearer = fetch->secret,
                                           .silence_ms = fetch->silence_ms,
                                           .watch = fetch->watch,
                                           .context = fetch->context,
                                           .pin = fetch->pin}};
    struct http_client *client = NULL;
    bool failed = address_parse(fetch->address, &transfer.source.address, error) ||
                  http_client_create(&transfer.source, &client, error) ||
                  fetch_head(&transfer, client, error) ||
                  fetch->inspect(fetch->context, transfer.snapshot, error);
    http_client_destroy(client);
    if (!failed) {
        atomic_store(&transfer.logged_ms, clock_ms());
        struct team_task task = {snapshot_chunk_count(transfer.snapshot), CHUNKS_PER_RANGE,
                                 transfer.snapshot->size, fetch_ranges, &transfer};
        failed = team_run(&task, error);
    }
    if (failed) {
        snapshot_release(transfer.snapshot);
        return error->status;
    }
    *fetched = transfer.snapshot;
    return CONVOY_OK;
}

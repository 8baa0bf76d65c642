#include "checkpoint/copy.h"

#include "base/alloc.h"
#include "base/team.h"
#include "checkpoint/snapshot.h"
#include "collectives/device/device.h"
#include <string.h>

/* A thread takes several chunks at once, or two would wait on the first touch of the same huge page. */
enum { CHUNKS_PER_TURN = 8 };

struct work {
    const struct copy *copies;
    size_t total;
    bool on_device;
    void (*copied)(void *context, size_t chunk);
    void *context;
};

/* Each thread has a stream of its own, so the GPU copies for one while the others work on what has come. */
struct cursor {
    const struct copy *copy;
    size_t start;
    void *stream;
};

static void copy_span(struct cursor *cursor, size_t at, size_t end) {
    while (at < end) {
        while (cursor->start + cursor->copy->size <= at)
            cursor->start += cursor->copy++->size;
        const struct copy *copy = cursor->copy;
        size_t offset = at - cursor->start, size = MIN(copy->size - offset, end - at);
        if (copy->on_device)
            gpu->copy((char *)copy->to + offset, (const char *)copy->from + offset, size, cursor->stream);
        else
            memcpy((char *)copy->to + offset, (const char *)copy->from + offset, size);
        at += size;
    }
}

static convoy_status copy_chunks(struct team *team, void *context, struct error *error) {
    const struct work *work = context;
    struct cursor cursor = {work->copies, 0, work->on_device ? gpu->stream_create() : NULL};
    size_t span = work->on_device ? CHUNKS_PER_TURN : 1;
    convoy_status status = CONVOY_OK;
    for (size_t first, end; !status && team_take(team, &first, &end);)
        for (size_t chunk = first; !status && chunk < end; chunk++) {
            if (chunk % span == 0) {
                copy_span(&cursor, chunk * SNAPSHOT_CHUNK_BYTES,
                          MIN(work->total, (chunk + span) * SNAPSHOT_CHUNK_BYTES));
                status = work->on_device ? gpu->drain(cursor.stream, error) : CONVOY_OK;
            }
            if (work->copied)
                work->copied(work->context, chunk);
        }
    if (work->on_device)
        gpu->stream_destroy(cursor.stream);
    return status;
}

convoy_status copy_all(const struct copy *copies, size_t count, void (*copied)(void *context, size_t chunk),
                       void *context, struct error *error) {
    struct work work = {copies, .copied = copied, .context = context};
    for (size_t i = 0; i < count; i++) {
        work.total += copies[i].size;
        work.on_device |= copies[i].on_device;
    }
    struct team_task task = {howmany(work.total, SNAPSHOT_CHUNK_BYTES), CHUNKS_PER_TURN, work.total,
                             copy_chunks, &work};
    return team_run(&task, error);
}

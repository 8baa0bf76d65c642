#include "checkpoint/copy.h"

#include "base/alloc.h"
#include "base/thread.h"
#include <stdatomic.h>
#include <string.h>

/* A thread takes several chunks at once, or two would wait on the first touch of the same huge page. */
enum { CHUNKS_PER_TURN = 8 };

struct work {
    const struct copy *copies;
    size_t total, chunk_bytes;
    void (*copied)(void *context, size_t chunk);
    void *context;
    atomic_size_t next_chunk;
};

static void *copy_chunks(void *argument) {
    struct work *work = argument;
    const struct copy *copy = work->copies;
    size_t copy_start = 0, chunks = howmany(work->total, work->chunk_bytes);
    for (size_t first; (first = atomic_fetch_add(&work->next_chunk, CHUNKS_PER_TURN)) < chunks;)
        for (size_t chunk = first; chunk < MIN(chunks, first + CHUNKS_PER_TURN); chunk++) {
            size_t at = chunk * work->chunk_bytes, end = MIN(work->total, at + work->chunk_bytes);
            while (at < end) {
                while (copy_start + copy->size <= at)
                    copy_start += copy++->size;
                size_t offset = at - copy_start, size = MIN(copy->size - offset, end - at);
                memcpy((char *)copy->to + offset, (const char *)copy->from + offset, size);
                at += size;
            }
            if (work->copied)
                work->copied(work->context, chunk);
        }
    return NULL;
}

void copy_all(const struct copy *copies, size_t count, size_t chunk_bytes,
              void (*copied)(void *context, size_t chunk), void *context) {
    struct work work = {.copies = copies, .chunk_bytes = chunk_bytes, .copied = copied, .context = context};
    for (size_t i = 0; i < count; i++)
        work.total += copies[i].size;
    thread_team(work.total, copy_chunks, &work);
}

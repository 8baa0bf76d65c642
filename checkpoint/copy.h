/* Copies a list of buffers on several threads, however the bytes are spread over them. */
#ifndef CHECKPOINT_COPY_H
#define CHECKPOINT_COPY_H

#include "base/error.h"

struct copy {
    void *to;
    const void *from;
    size_t size;
    bool on_device; /* One of the two is, and no stream has work for it. */
};

/* Works through the buffers, taken end to end, in a snapshot's chunks. `copied` may be NULL; otherwise it is
 * called for each chunk, on any of the threads, while the chunk is still in the cache. */
convoy_status copy_all(const struct copy *copies, size_t count, void (*copied)(void *context, size_t chunk),
                       void *context, struct error *error);

#endif

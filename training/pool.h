/* Buffers of one size that are used again, so that a step allocates nothing once the first has run. */
#ifndef TRAINING_POOL_H
#define TRAINING_POOL_H

#include "collectives/device/memory.h"
#include <convoy/collectives.h>

struct buffer {
    uint8_t *data;
    uint32_t users;
    convoy_future *transfer; /* It is free only once this is complete too. May be NULL. */
    struct buffer *next;
};

struct pool {
    convoy_tensor place;
    size_t bytes;
    struct buffer *buffers;
};

/* With one user. NULL if memory ran out. */
struct buffer *pool_take(struct pool *pool);
/* Waits for the transfers, and marks all buffers as free. */
convoy_status pool_settle(struct pool *pool);
void pool_free(struct pool *pool);

#endif

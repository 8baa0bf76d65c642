#include "training/pool.h"

#include <stdlib.h>

struct buffer *pool_take(struct pool *pool) {
    struct buffer *buffer = pool->buffers;
    while (buffer &&
           (buffer->users || (buffer->transfer && convoy_future_poll(buffer->transfer) != CONVOY_OK)))
        buffer = buffer->next;
    if (!buffer) {
        buffer = malloc(sizeof *buffer);
        if (!buffer || !(buffer->data = memory_allocate(&pool->place, pool->bytes))) {
            free(buffer);
            return NULL;
        }
        buffer->next = pool->buffers;
        pool->buffers = buffer;
    }
    buffer->users = 1;
    buffer->transfer = NULL;
    return buffer;
}

convoy_status pool_settle(struct pool *pool) {
    convoy_status status = CONVOY_OK;
    for (struct buffer *buffer = pool->buffers; buffer; buffer = buffer->next) {
        status = status || !buffer->transfer ? status : convoy_future_wait(buffer->transfer, -1);
        buffer->users = 0;
        buffer->transfer = NULL;
    }
    return status;
}

void pool_free(struct pool *pool) {
    for (struct buffer *next = NULL; pool->buffers; pool->buffers = next) {
        next = pool->buffers->next;
        memory_free(&pool->place, pool->buffers->data, pool->bytes);
        free(pool->buffers);
    }
}

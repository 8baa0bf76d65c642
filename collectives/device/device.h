/* The process's one GPU. Any thread may call. */
#ifndef COLLECTIVES_DEVICE_DEVICE_H
#define COLLECTIVES_DEVICE_DEVICE_H

#include "base/tensor.h"
#include "collectives/device/kernels.h"

/* The CUDA module's table. Calls that return no status leave their failure for `poll` and `drain` to report.
 */
struct device {
    /* The first call picks the GPU: the one that holds `pointer`, or without one the thread's current GPU.
     * Later calls check that `pointer` is on it. */
    convoy_status (*adopt)(const void *pointer, struct error *error);
    /* For a thread of ours that calls other CUDA libraries. */
    void (*make_current)(void);

    /* `pinned` memory is the host's. These return NULL if there is none. */
    void *(*allocate)(size_t size, bool pinned);
    void (*release)(void *memory, bool pinned);

    void *(*stream_create)(void);
    void (*stream_destroy)(void *stream);
    void *(*event_create)(void);
    void (*event_destroy)(void *event);

    /* These are queued on a stream. */
    void (*copy)(void *to, const void *from, size_t size, void *stream);
    void (*zero)(void *to, size_t size, void *stream);
    void (*launch)(enum kernel kernel, const void *work, size_t threads, void *stream);
    void (*record)(void *event, void *stream);
    void (*await)(void *event, void *stream);

    /* CONVOY_PENDING until the event has happened. */
    convoy_status (*poll)(void *event, struct error *error);
    /* Blocks. Never use it on a stream that waits for another process. */
    convoy_status (*drain)(void *stream, struct error *error);
};

/* Set once device_open has succeeded. */
extern const struct device *gpu;

/* Loads the module, and adopts `pointer`, which may be NULL. */
convoy_status device_open(const void *pointer, struct error *error);

static inline bool on_device(const convoy_tensor *tensor) {
    return tensor->memory == CONVOY_CUDA;
}

/* For a tensor that passed tensor_check. One on the host passes. */
convoy_status device_check(const convoy_tensor *tensor, const char *what, struct error *error);

/* Pinning is slow, so the last buffer that was given back is kept until device_trim. */
void *device_take_pinned(size_t size);
void device_give_pinned(void *memory, size_t size);
void device_trim(void);

#endif

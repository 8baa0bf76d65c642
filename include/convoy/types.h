/* Statuses and tensors: the words that every other header uses. */
#ifndef CONVOY_TYPES_H
#define CONVOY_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct convoy_manager convoy_manager;

typedef enum convoy_status {
    CONVOY_OK = 0,

    /* Outcomes. None of them is an error. */
    CONVOY_DISCARDED = 1, /* The step left no trace and will be tried again. Do not update the model. */
    CONVOY_PENDING = 2,   /* The future is not complete yet. */
    CONVOY_FINISHED = 3,  /* The run is over and this replica holds its final state. */
    CONVOY_LEFT = 4,      /* This replica left on request. The run may go on without it. */
    CONVOY_LATE = 5,      /* The run finished without this replica, whose state is not the final one. */

    /* Errors. Once a manager has returned one it is out of the job and returns the same again. */
    CONVOY_INVALID = 16,     /* A wrong option, argument or order of calls. */
    CONVOY_MISMATCH = 17,    /* Settings, model or collectives differ from the job's. */
    CONVOY_DENIED = 18,      /* A wrong token, or a replica name that is taken. */
    CONVOY_UNREACHABLE = 19, /* An address does not resolve or does not answer. */
    CONVOY_TIMEOUT = 20,     /* The job made no progress for `timeout_ms`. */
    CONVOY_CANCELLED = 21,   /* convoy_cancel was called. */
    CONVOY_CORRUPT = 22,     /* A message or snapshot is malformed. */
    CONVOY_SYSTEM = 23,      /* The operating system refused memory, a thread, a port or a file. */
    CONVOY_FAILED = 24,      /* A rank of this replica died, a callback failed, or no step would commit. */
} convoy_status;

/* A short static name, such as "discarded". */
const char *convoy_status_name(convoy_status status);

typedef enum convoy_dtype {
    CONVOY_F32 = 0,
    CONVOY_F64,
    CONVOY_F16,
    CONVOY_BF16,
    CONVOY_I32,
    CONVOY_I64,
    CONVOY_U8,
} convoy_dtype;

typedef enum convoy_memory {
    CONVOY_HOST = 0,
    CONVOY_CUDA, /* A process uses one GPU. Select it before convoy_open. */
} convoy_memory;

#define CONVOY_MAX_DIMENSIONS 8

/* A view of contiguous memory that the caller owns. Calls copy the view, never the data. */
typedef struct convoy_tensor {
    void *data;   /* For a collective, aligned to the size of an element. */
    size_t count; /* Elements, not bytes. */
    convoy_dtype dtype;
    uint32_t dimensions; /* Optional: 0 means a flat array. Otherwise `shape` multiplies to `count`. */
    uint64_t shape[CONVOY_MAX_DIMENSIONS];
    convoy_memory memory;
    /* The cudaStream_t on which the caller uses it; NULL is the default stream. Convoy touches the tensor
     * only after the work that was queued there before the call. */
    void *stream;
} convoy_tensor;

typedef struct convoy_parameter {
    const char *name;
    convoy_tensor tensor;
} convoy_parameter;

typedef enum convoy_log_level {
    CONVOY_LOG_DEBUG = 1,
    CONVOY_LOG_INFO,
    CONVOY_LOG_WARNING,
    CONVOY_LOG_ERROR,
} convoy_log_level;

/* Receives one line without a line end, on a thread that does nothing else, and all lines before convoy_close
 * returns. It must not call the manager. */
typedef void convoy_log_function(void *context, convoy_log_level level, const char *line);

#ifdef __cplusplus
}
#endif
#endif

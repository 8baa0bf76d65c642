#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include "base/text.h"
#include <convoy/types.h>

struct error {
    convoy_status status;
    char text[TEXT_SIZE];
};

void error_set(struct error *error, convoy_status status, const char *format, ...) PRINTF_LIKE(3);

/* Records the error and yields its status. A macro, so that analysers see what a caller returns. */
#define fail(error, status, ...) (error_set(error, status, __VA_ARGS__), (status))
#define fail_memory(error) fail(error, CONVOY_SYSTEM, "out of memory")

static inline bool is_error(convoy_status status) {
    return status >= CONVOY_INVALID;
}

#endif

#ifndef BASE_LOG_H
#define BASE_LOG_H

#include "base/error.h"

struct logger {
    convoy_log_level level;
    convoy_log_function *function; /* NULL: standard error. */
    void *context;
    char source[NAME_SIZE + 32];
};

void log_write(const struct logger *logger, convoy_log_level level, const char *format, ...) PRINTF_LIKE(3);

#define log_debug(logger, ...) log_write(logger, CONVOY_LOG_DEBUG, __VA_ARGS__)
#define log_info(logger, ...) log_write(logger, CONVOY_LOG_INFO, __VA_ARGS__)
#define log_warning(logger, ...) log_write(logger, CONVOY_LOG_WARNING, __VA_ARGS__)
#define log_error(logger, ...) log_write(logger, CONVOY_LOG_ERROR, __VA_ARGS__)

/* Reads CONVOY_LOG. */
convoy_status log_level_from_environment(convoy_log_level *level, struct error *error);

#endif

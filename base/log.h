#ifndef BASE_LOG_H
#define BASE_LOG_H

#include "base/error.h"

struct logger {
    convoy_log_level level;
    convoy_log_function *function; /* NULL: standard error. */
    void *context;
    char source[NAME_SIZE + 32];
    bool json;
};

void log_write(const struct logger *logger, convoy_log_level level, const char *format, ...) PRINTF_LIKE(3);

#define log_info(logger, ...) log_write(logger, CONVOY_LOG_INFO, __VA_ARGS__)
#define log_warning(logger, ...) log_write(logger, CONVOY_LOG_WARNING, __VA_ARGS__)
#define log_error(logger, ...) log_write(logger, CONVOY_LOG_ERROR, __VA_ARGS__)

/* Reads CONVOY_LOG_FORMAT, and CONVOY_LOG unless the level is set. */
convoy_status logger_configure(struct logger *logger, struct error *error);

#endif

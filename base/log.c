#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

static const char *const level_names[] = {"", "debug", "info", "warning", "error"};

void log_write(const struct logger *logger, convoy_log_level level, const char *format, ...) {
    if (level < logger->level)
        return;
    char line[2 * TEXT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(line, sizeof line, format, arguments);
    va_end(arguments);
    if (logger->function) {
        logger->function(logger->context, level, line);
        return;
    }
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    bool plain = level == CONVOY_LOG_INFO;
    fprintf(stderr, "%02d:%02d:%02d.%03ld %s: %s%s%s\n", local.tm_hour, local.tm_min, local.tm_sec,
            now.tv_nsec / 1000000, logger->source, plain ? "" : level_names[level], plain ? "" : ": ", line);
}

convoy_status log_level_from_environment(convoy_log_level *level, struct error *error) {
    const char *name = getenv("CONVOY_LOG");
    *level = CONVOY_LOG_INFO;
    if (!name || !*name)
        return CONVOY_OK;
    for (convoy_log_level candidate = CONVOY_LOG_DEBUG; candidate <= CONVOY_LOG_ERROR; candidate++)
        if (strcasecmp(name, level_names[candidate]) == 0) {
            *level = candidate;
            return CONVOY_OK;
        }
    return fail(error, CONVOY_INVALID, "CONVOY_LOG is \"%s\"; use debug, info, warning or error", name);
}

#include "base/log.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

static const char *const level_names[] = {"", "debug", "info", "warning", "error"};

static void write_json(const struct logger *logger, convoy_log_level level, struct timespec now, char *line) {
    char time[48];
    size_t length = strftime(time, sizeof time, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    snprintf(time + length, sizeof time - length, ".%03ldZ", now.tv_nsec / 1000000);
    json_t *message = json_string(line);
    for (char *byte = line; !message && *byte; byte++) /* It quotes something that is not UTF-8. */
        *byte = (char)(*byte & 0x80 ? '?' : *byte);
    json_t *record = json_pack("{s:s, s:s, s:s, s:o}", "time", time, "level", level_names[level], "source",
                               logger->source, "message", message ? message : json_string(line));
    char *text = json_dumps(record, 0);
    if (text)
        fprintf(stderr, "%s\n", text);
    free(text);
    json_decref(record);
}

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
    if (logger->json) {
        write_json(logger, level, now, line);
        return;
    }
    localtime_r(&now.tv_sec, &local);
    bool plain = level == CONVOY_LOG_INFO;
    fprintf(stderr, "%02d:%02d:%02d.%03ld %s: %s%s%s\n", local.tm_hour, local.tm_min, local.tm_sec,
            now.tv_nsec / 1000000, logger->source, plain ? "" : level_names[level], plain ? "" : ": ", line);
}

convoy_status logger_configure(struct logger *logger, struct error *error) {
    const char *name = logger->level ? NULL : getenv("CONVOY_LOG"), *format = getenv("CONVOY_LOG_FORMAT");
    logger->level = logger->level ? logger->level : CONVOY_LOG_INFO;
    logger->json = format && !strcasecmp(format, "json");
    if (format && *format && !logger->json && strcasecmp(format, "text") != 0)
        return fail(error, CONVOY_INVALID, "CONVOY_LOG_FORMAT is \"%s\"; use text or json", format);
    if (!name || !*name)
        return CONVOY_OK;
    for (convoy_log_level candidate = CONVOY_LOG_DEBUG; candidate <= CONVOY_LOG_ERROR; candidate++)
        if (strcasecmp(name, level_names[candidate]) == 0) {
            logger->level = candidate;
            return CONVOY_OK;
        }
    return fail(error, CONVOY_INVALID, "CONVOY_LOG is \"%s\"; use debug, info, warning or error", name);
}

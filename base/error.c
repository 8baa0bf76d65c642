#include "base/error.h"

void error_set(struct error *error, convoy_status status, const char *format, ...) {
    struct error next = {.status = status}; /* The arguments may quote the error being replaced. */
    va_list arguments;
    va_start(arguments, format);
    text_vformat(next.text, sizeof next.text, format, arguments);
    va_end(arguments);
    *error = next;
}

const char *convoy_status_name(convoy_status status) {
    static const char *const names[] = {
        [CONVOY_OK] = "ok",           [CONVOY_DISCARDED] = "discarded",
        [CONVOY_PENDING] = "pending", [CONVOY_FINISHED] = "finished",
        [CONVOY_LEFT] = "left",       [CONVOY_LATE] = "late",
        [CONVOY_INVALID] = "invalid", [CONVOY_MISMATCH] = "mismatch",
        [CONVOY_DENIED] = "denied",   [CONVOY_UNREACHABLE] = "unreachable",
        [CONVOY_TIMEOUT] = "timeout", [CONVOY_CANCELLED] = "cancelled",
        [CONVOY_CORRUPT] = "corrupt", [CONVOY_SYSTEM] = "system",
        [CONVOY_FAILED] = "failed",
    };
    return (size_t)status < sizeof names / sizeof *names && names[status] ? names[status] : "unknown";
}

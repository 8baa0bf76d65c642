#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_control(char byte) {
    return (unsigned char)byte < 0x20 || byte == 0x7f;
}

void text_vformat(char *out, size_t size, const char *format, va_list arguments) {
    int wanted = vsnprintf(out, size, format, arguments);
    if (wanted < 0)
        out[0] = '\0';
    else if ((size_t)wanted >= size)
        for (size_t end = size - 1; end > 0 && (unsigned char)out[end - 1] >= 0x80; end--)
            out[end - 1] = '\0';
    for (char *at = out; *at; at++)
        if (is_control(*at))
            *at = '?';
}

void text_format(char *out, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    text_vformat(out, size, format, arguments);
    va_end(arguments);
}

bool text_is_name(const char *text, size_t size) {
    if (!text || !*text || strnlen(text, size) == size)
        return false;
    for (const char *at = text; *at; at++)
        if (is_control(*at))
            return false;
    json_t *string = json_string(text); /* Jansson refuses what is not UTF-8. */
    json_decref(string);
    return string != NULL;
}

void text_process_name(char out[NAME_SIZE]) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    text_format(out, NAME_SIZE, "%s.%d", host, (int)getpid());
}

bool text_to_number(const char *text, uint64_t *number) {
    static const char space[] = " \t\r\n";
    text += strspn(text, space);
    if (!isdigit((unsigned char)*text))
        return false;
    char *end = NULL;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return errno == 0 && end[strspn(end, space)] == '\0';
}

void text_hex(char *out, const void *bytes, size_t size) {
    out[0] = '\0';
    for (size_t i = 0; i < size; i++)
        snprintf(out + 2 * i, 3, "%02x", ((const uint8_t *)bytes)[i]);
}

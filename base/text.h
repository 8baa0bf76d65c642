/* Bounded, printable text. */
#ifndef BASE_TEXT_H
#define BASE_TEXT_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PRINTF_LIKE(index) __attribute__((format(printf, index, (index) + 1)))

enum {
    TEXT_SIZE = 768, /* A message, with its terminator. */
    NAME_SIZE = 129, /* The name of a job or replica, with its terminator. */
};

/* Like snprintf, but the result is one line that is safe to print: control characters become '?', and
 * truncation does not split a character. */
void text_format(char *out, size_t size, const char *format, ...) PRINTF_LIKE(3);
void text_vformat(char *out, size_t size, const char *format, va_list arguments)
    __attribute__((format(printf, 3, 0)));
#define TEXT_COPY(array, text) text_format(array, sizeof(array), "%s", text)

/* Whether `text` is non-empty UTF-8 without control characters that fits a buffer of `size`. */
bool text_is_name(const char *text, size_t size);

/* A name that no other running process has: the host name and the process id. */
void text_process_name(char out[NAME_SIZE]);

/* Reads a whole number with nothing but white space around it. */
bool text_to_number(const char *text, uint64_t *number);

/* Writes 2 * size digits and a terminator. */
void text_hex(char *out, const void *bytes, size_t size);

#endif

/* Files and folders. Functions that return false leave the cause in errno. */
#ifndef BASE_FILE_H
#define BASE_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* Makes the folder and those above it. That it exists already is no failure. */
bool folder_make(const char *path, mode_t mode);

/* A file that ends early gives ENODATA. */
bool file_read_at(int file, void *buffer, size_t size, size_t offset);
bool file_write(int file, const void *bytes, size_t size);

/* All of a file or pipe, with a terminator, from malloc; or NULL. One past `limit` gives EFBIG. */
char *file_read_all(const char *path, size_t limit, size_t *size);

/* Opens a regular file for reading and gives its size. Returns -1 for anything else, without blocking on it.
 */
int file_open(int folder, const char *name, size_t *size);

#endif

#include "base/file.h"

#include "base/alloc.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool folder_make(const char *path, mode_t mode) {
    char *copy = strdup(path);
    for (char *slash = copy; slash && *slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(copy, mode);
    }
    free(copy);
    return !mkdir(path, mode) || errno == EEXIST;
}

bool file_read_at(int file, void *buffer, size_t size, size_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(file, (char *)buffer + done, size - done, (off_t)(offset + done));
        if (count == 0)
            errno = ENODATA;
        if (count <= 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

bool file_write(int file, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(file, (const char *)bytes + done, size - done);
        if (count < 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

int file_open(int folder, const char *name, size_t *size) {
    struct stat about = {0};
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file >= 0 && (fstat(file, &about) || !S_ISREG(about.st_mode))) {
        close(file);
        errno = S_ISDIR(about.st_mode) ? EISDIR : EINVAL;
        return -1;
    }
    *size = (size_t)about.st_size;
    return file;
}

char *file_read_all(const char *path, size_t limit, size_t *size) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat about;
    char *text = NULL;
    size_t capacity = *size = 0;
    ssize_t count = file < 0 || fstat(file, &about) ? -1 : 1;
    for (; count > 0; *size += (size_t)MAX(count, 0)) {
        bool fits = MAX(*size, (size_t)about.st_size) <= limit;
        errno = EFBIG;
        count = fits && array_reserve(&text, &capacity, *size + MIB, 1)
                    ? TEMP_FAILURE_RETRY(read(file, text + *size, MIB - 1))
                    : -1;
    }
    int cause = errno;
    if (file >= 0)
        close(file);
    if (count == 0)
        text[*size] = '\0';
    else
        free(text);
    errno = cause;
    return count == 0 ? text : NULL;
}

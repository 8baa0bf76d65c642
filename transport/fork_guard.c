#include "transport/fork_guard.h"

#include "transport/local.h"
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

static pthread_once_t installed = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* A leaf lock, held across fork. */
static struct claim *claims;

static bool is_claimed(int descriptor) {
    struct address ends[2] = {{.size = sizeof ends->v6}, {.size = sizeof ends->v6}};
    if (getsockname(descriptor, &ends[0].any, &ends[0].size))
        return false;
    if (ends[0].any.sa_family != AF_INET && ends[0].any.sa_family != AF_INET6)
        return local_is(descriptor);
    getpeername(descriptor, &ends[1].any, &ends[1].size);
    for (const struct claim *claim = claims; claim; claim = claim->next)
        if (address_equal(&claim->address, &ends[0]) || address_equal(&claim->address, &ends[1]))
            return true;
    return false;
}

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

/* Runs in the child of a threaded process, so it allocates nothing. */
static void close_claimed(void) {
    int folder = claims ? open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    _Alignas(struct dirent64) char entries[4096];
    for (ssize_t size; folder >= 0 && (size = getdents64(folder, entries, sizeof entries)) > 0;)
        for (ssize_t at = 0; at < size;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            int descriptor = (int)strtol(entry->d_name, NULL, 10);
            if (entry->d_name[0] != '.' && is_claimed(descriptor))
                close(descriptor);
            at += entry->d_reclen;
        }
    if (folder >= 0)
        close(folder);
    claims = NULL;
    drop_lock();
}

static void install(void) {
    pthread_atfork(take_lock, drop_lock, close_claimed);
}

void fork_guard_claim(struct claim *claim, const struct address *address) {
    pthread_once(&installed, install);
    take_lock();
    claim->address = *address;
    if (!claim->prev)
        DL_APPEND(claims, claim);
    drop_lock();
}

void fork_guard_release(struct claim *claim) {
    if (!claim->address.size)
        return;
    take_lock();
    DL_DELETE(claims, claim);
    *claim = (struct claim){0};
    drop_lock();
}

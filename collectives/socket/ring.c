#include "collectives/socket/ring.h"

#include "base/alloc.h"
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LARGEST_RING = 1 * MIB, SMALLEST_RING = 32 * KIB, ALL_RINGS = 4 * MIB, SLICE_BYTES = 128 * KIB };

/* Each side writes only its own part. Two cache lines apart, since processors fetch them in pairs. */
struct shared {
    struct {
        _Alignas(128) _Atomic uint64_t sent;
        _Alignas(128) _Atomic uint64_t received;
        _Alignas(128) atomic_bool asleep;
    } sides[2];
    _Alignas(4096) uint8_t data[];
};

static size_t size_for(struct rings *rings, size_t members) {
    for (rings->bytes = LARGEST_RING;
         rings->bytes > SMALLEST_RING && rings->bytes * (members - 1) > ALL_RINGS;)
        rings->bytes /= 2;
    return sizeof(struct shared) + 2 * rings->bytes;
}

bool rings_attach(struct rings *rings, size_t members, int memory) {
    struct stat about;
    size_t size = size_for(rings, members);
    void *shared = fstat(memory, &about) || (size_t)about.st_size != size
                       ? MAP_FAILED
                       : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (shared == MAP_FAILED)
        return false;
    madvise(shared, size, MADV_DONTFORK);
    rings->shared = shared;
    return true;
}

int rings_create(struct rings *rings, size_t members) {
    int memory = memfd_create("convoy-link", MFD_CLOEXEC);
    rings->side = true;
    if (memory < 0 ||
        (!ftruncate(memory, (off_t)size_for(rings, members)) && rings_attach(rings, members, memory)))
        return memory;
    close(memory);
    return -1;
}

void rings_detach(struct rings *rings) {
    if (rings->shared)
        munmap(rings->shared, sizeof(struct shared) + 2 * rings->bytes);
    *rings = (struct rings){0};
}

/* Whatever the peer has written to its counters, this is within the ring. */
static size_t available(const struct rings *rings, bool sending) {
    bool writer = sending == rings->side;
    uint64_t held = atomic_load(&rings->shared->sides[writer].sent) -
                    atomic_load(&rings->shared->sides[!writer].received);
    return sending ? rings->bytes - MIN(held, rings->bytes) : MIN(held, rings->bytes);
}

bool rings_can_move(const struct rings *rings, bool sending) {
    return rings->closed || available(rings, sending);
}

ssize_t rings_move(struct rings *rings, int socket, bool sending, const struct iovec *parts, size_t count) {
    struct shared *shared = rings->shared;
    _Atomic uint64_t *counter =
        sending ? &shared->sides[rings->side].sent : &shared->sides[rings->side].received;
    uint8_t *ring = shared->data + (sending == rings->side) * rings->bytes;
    uint64_t start = atomic_load_explicit(counter, memory_order_relaxed), at = start;
    /* A slice at a time, so that the peer can work on one while we copy the next. */
    uint64_t end = start + (sending && rings->closed ? 0 : MIN(available(rings, sending), SLICE_BYTES));
    for (const struct iovec *part = parts; part < parts + count; part++)
        for (size_t done = 0, size = 0; done < part->iov_len && at < end; done += size, at += size) {
            uint8_t *inside = ring + (at & (rings->bytes - 1)), *outside = (uint8_t *)part->iov_base + done;
            size = MIN(MIN(part->iov_len - done, end - at), (size_t)(ring + rings->bytes - inside));
            memcpy(sending ? inside : outside, sending ? outside : inside, size);
        }
    errno = EAGAIN;
    if (at == start)
        return rings->closed ? 0 : -1;
    atomic_store(counter, at);
    atomic_bool *asleep = &shared->sides[!rings->side].asleep;
    if (atomic_load(asleep) && atomic_exchange(asleep, false))
        send(socket, "", 1, MSG_NOSIGNAL);
    return (ssize_t)(at - start);
}

void rings_set_asleep(struct rings *rings, bool asleep) {
    atomic_store(&rings->shared->sides[rings->side].asleep, asleep);
}

void rings_hear(struct rings *rings, int socket) {
    char knocks[64];
    ssize_t count = recv(socket, knocks, sizeof knocks, 0);
    rings->closed |= count == 0 || (count < 0 && errno != EAGAIN);
}

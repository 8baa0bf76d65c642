/* A link between processes on one host: a ring of shared memory in each direction, beside a local socket. The
 * socket carries the greetings and the memory, wakes a peer that sleeps, and shows its death. The memory has
 * no name, so it goes with the last process that has it. */
#ifndef COLLECTIVES_SOCKET_RING_H
#define COLLECTIVES_SOCKET_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/uio.h>

struct rings {
    struct shared *shared; /* NULL for a link over TCP. */
    size_t bytes;          /* Of each ring. */
    bool side, closed;
};

/* For the side that calls. Returns the memory's descriptor, to pass on and close; or -1. */
int rings_create(struct rings *rings, size_t members);
bool rings_attach(struct rings *rings, size_t members, int memory);
void rings_detach(struct rings *rings);

/* As sendmsg and recvmsg on a non-blocking socket. */
ssize_t rings_move(struct rings *rings, int socket, bool sending, const struct iovec *parts, size_t count);
bool rings_can_move(const struct rings *rings, bool sending);
/* While it is asleep, the peer writes to the socket after each move. Look once more after saying so. */
void rings_set_asleep(struct rings *rings, bool asleep);
/* Once the socket is readable. */
void rings_hear(struct rings *rings, int socket);

#endif

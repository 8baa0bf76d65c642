/* Non-blocking sockets between one user's processes on one host, which can pass a descriptor. Each listener
 * is named after a TCP listener. The names are abstract: they are of the network namespace, and leave no file
 * behind. */
#ifndef TRANSPORT_LOCAL_H
#define TRANSPORT_LOCAL_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* These return a socket, or -1. Dialling fails at once if the address is of another host, or of another user.
 */
int local_listen(const char *address);
int local_dial(const char *address);

/* Whether a socket is one of these. Safe in a forked child. */
bool local_is(int socket);

/* On any socket. `descriptor` may be -1, and a received one replaces it only if it is. */
ssize_t send_with_descriptor(int socket, const void *bytes, size_t size, int descriptor);
/* With NULL, any descriptor that comes is dropped. */
ssize_t receive_with_descriptor(int socket, void *bytes, size_t size, int *descriptor);

#endif

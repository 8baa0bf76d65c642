/* Non-blocking TCP sockets that close on exec. Functions that make one return it, or -1. */
#ifndef TRANSPORT_TCP_H
#define TRANSPORT_TCP_H

#include "transport/address.h"

/* The real accept4. That name leads to the doorman. */
int system_accept(int listener, struct sockaddr *peer, socklen_t *size, int flags) __asm__("__real_accept4");

/* Fills in the port if it was 0. */
int tcp_listen(struct address *address, struct error *error);
int tcp_accept(int listener);
/* Only starts to connect. After a failure, errno says why. */
int tcp_dial(const struct address *address);
/* Closes `*socket` unless it is -1, and makes it so. */
void tcp_close(int *socket);

/* Whether the peer's host is failing to acknowledge what was sent. A slow or frozen process does not
 * cause that, since its kernel still answers. */
bool tcp_unacknowledged(int socket);

/* Finds the first of `choices` that accepts a connection, and our own address as seen from there. */
convoy_status tcp_probe(const struct address_list *choices, int timeout_ms, struct address *remote,
                        struct address *local, struct error *error);

#endif

/* Closes our sockets in forked children.
 *
 * A child that keeps a copy of a socket hides its parent's death from the other end. Libraries do not
 * hand out their descriptors, so sockets are claimed by address: the child closes each one that has a
 * claimed address at either end. */
#ifndef TRANSPORT_FORK_GUARD_H
#define TRANSPORT_FORK_GUARD_H

#include "transport/address.h"

/* Lives in its owner, zeroed at first. */
struct claim {
    struct address address;
    struct claim *prev, *next;
};

/* Replaces what `claim` stood for before. */
void fork_guard_claim(struct claim *claim, const struct address *address);
/* Accepts a claim that was never made. */
void fork_guard_release(struct claim *claim);

#endif

/* The table of functions behind which a back end sits. tests/unit/conformance.c holds it to this contract.
 * Calls on an endpoint and its groups may come from different threads, but never two at once. */
#ifndef COLLECTIVES_BACKEND_H
#define COLLECTIVES_BACKEND_H

#include "base/bounds.h"
#include "collectives/alarm.h"
#include "collectives/collective.h"
#include "transport/address.h"

enum { BACKEND_ADDRESS_SIZE = 512 };

/* A process's presence on the network, which outlives its groups. Back ends extend it. */
struct endpoint {
    const struct backend *backend;
    char address[BACKEND_ADDRESS_SIZE]; /* What the others need in order to reach it. */
};

struct peer {
    const char *name; /* For messages. */
    const char *address;
};

/* Outlives the group that is made from it. */
struct membership {
    uint64_t id; /* Never used for another group. */
    const char *secret;
    uint32_t self, size;
    const struct peer *peers;
    uint64_t link_timeout_ms; /* To connect, and for a peer's host to acknowledge data. */
    struct alarm *alarm;
};

/* Back ends extend it. */
struct group {
    const struct backend *backend;
    struct membership membership;
    bool connected;
    /* The members that a failure is put down to, or whose links have been in trouble for a while. */
    bool suspects[MAX_REPLICAS];
};

struct backend {
    const char *name;

    /* `host` is NULL in a process that will only be in groups of one. */
    convoy_status (*listen)(const struct address *host, struct endpoint **endpoint, struct error *error);
    void (*unlisten)(struct endpoint *endpoint);

    /* Does not block: `advance` makes the connections. */
    convoy_status (*open)(struct endpoint *endpoint, const struct membership *membership,
                          struct group **group, struct error *error);

    /* Does no I/O. A connected group gets one collective at a time, or any number of sends and receives. */
    void (*submit)(struct group *group, struct collective *collective);

    /* Works until the group has connected or something submitted is done (CONVOY_OK), or until the deadline
     * or the alarm (CONVOY_PENDING). A mean is divided before it is done. Anything else is a failure, after
     * which only `abort` and `close` follow: CONVOY_MISMATCH if members issued different collectives. */
    convoy_status (*advance)(struct group *group, uint64_t deadline_ms, struct error *error);

    /* Lets go of all that was submitted, promptly. Links stay open if they can: a peer that saw them close
     * would blame this member. */
    void (*abort)(struct group *group);
    void (*close)(struct group *group);
};

extern const struct backend socket_backend;

convoy_status backend_find(const char *name, const struct backend **backend, struct error *error);

#endif

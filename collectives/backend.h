/* The tables of functions behind which a back end sits. tests/unit/conformance.c holds it to this contract.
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
    uint64_t link_timeout_ms;  /* To connect, and for a peer's host to acknowledge data. */
    uint64_t stall_timeout_ms; /* For work whose progress cannot be seen. */
    bool votes_only;           /* An endpoint has at most one group at a time that is not. */
    struct alarm *alarm;
};

/* Back ends extend it. */
struct group {
    const struct group_methods *methods;
    struct membership membership;
    /* By member: those that a failure is put down to, or whose links have been in trouble for a while. */
    bool *suspects;
    bool out_of_memory; /* In `submit`, which leaves it to group_advance to fail. */
};

struct group_methods {
    /* Does no I/O. A connected group gets any number of sends and receives, or else one collective at a time.
     * One that is enqueued does not count. */
    void (*submit)(struct group *group, struct collective *collective);

    /* Works until the group has connected or something submitted may be enqueued or done (CONVOY_OK), or
     * until the deadline or the alarm (CONVOY_PENDING). A mean is divided before it is done. Anything else is
     * a failure, after which only `abort` and `close` follow: CONVOY_MISMATCH if members issued different
     * collectives, and CONVOY_SYSTEM if this process is of no more use. */
    convoy_status (*advance)(struct group *group, uint64_t deadline_ms, struct error *error);

    /* Lets go of all that was submitted, promptly, or fails with CONVOY_SYSTEM. Links stay open if they can:
     * a peer that saw them close would blame this member. */
    convoy_status (*abort)(struct group *group, struct error *error);
    void (*close)(struct group *group);
};

struct backend {
    const char *name;
    /* It takes device tensors as they are, and starts device sends and receives together only if they are
     * submitted together. */
    bool on_device;

    /* Loads what it needs. May be NULL. */
    convoy_status (*load)(struct error *error);

    /* `host` is NULL in a process that will only be in groups of one. */
    convoy_status (*listen)(const struct backend *backend, const struct address *host,
                            struct endpoint **endpoint, struct error *error);
    void (*unlisten)(struct endpoint *endpoint);

    /* Does not block: `advance` makes the connections. */
    convoy_status (*open)(struct endpoint *endpoint, const struct membership *membership,
                          struct group **group, struct error *error);
};

extern const struct backend socket_backend, tcp_backend, gloo_backend, nccl_backend;

/* Loads it too. */
convoy_status backend_find(const char *name, const struct backend **backend, struct error *error);

/* The back end's group, inside the layers that all back ends share. */
convoy_status group_open(struct endpoint *endpoint, const struct membership *membership, struct group **group,
                         struct error *error);

static inline void group_submit(struct group *group, struct collective *collective) {
    group->methods->submit(group, collective);
}

static inline convoy_status group_advance(struct group *group, uint64_t deadline_ms, struct error *error) {
    return group->out_of_memory ? fail_memory(error) : group->methods->advance(group, deadline_ms, error);
}

static inline convoy_status group_abort(struct group *group, struct error *error) {
    return group->methods->abort(group, error);
}

/* Accepts NULL. Whatever was submitted must be done or aborted. */
static inline void group_close(struct group *group) {
    if (group)
        group->methods->close(group);
}

/* Whether `advance` has to give up for now. */
bool group_must_return(const struct group *group, uint64_t deadline_ms);

#endif

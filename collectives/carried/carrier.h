/* The table of a module that lets another library, such as Gloo or NCCL, carry the data.
 *
 * Convoy's own sockets do the rest: they prove who the members are, find collectives that differ, exchange
 * weights, take the vote and watch for lost peers. One thread makes all these calls, except for `interrupt`.
 */
#ifndef COLLECTIVES_CARRIED_CARRIER_H
#define COLLECTIVES_CARRIED_CARRIER_H

#include "collectives/collective.h"
#include "collectives/device/device.h"
#include <stdatomic.h>

enum { CARD_BYTES = 160 };

/* Members connect in rounds, between which each gets the cards of all. */
struct meeting {
    uint64_t group;
    uint32_t self, size;
    uint64_t link_timeout_ms, stall_timeout_ms;
    int *sockets; /* By member, for a carrier on the host: links that are its alone, but not its to close. */
    uint8_t *cards; /* By member. */
    size_t round;
    bool is_over;
};

/* A carrier's state for one endpoint, which serves one group after another. */
struct carriage;

struct carrier {
    /* While `*stop` is set, the calls below return promptly, with any error. `device` is NULL on the host. */
    convoy_status (*create)(const struct device *device, const atomic_bool *stop, struct carriage **carriage,
                            struct error *error);
    void (*destroy)(struct carriage *carriage);

    /* Reads the last round's cards. Then it writes its own, or sets `is_over` as all members do. */
    convoy_status (*meet)(struct carriage *carriage, struct meeting *meeting, struct error *error);

    /* Takes one collective and all members' weights, or a list of sends and receives. A carrier on the host
     * runs it to the end. One on the device queues it after `ready`, and records `finished`. */
    convoy_status (*start)(struct carriage *carriage, const struct collective *list, const double *weights,
                           struct error *error);
    /* Of the oldest that was started and is not known to be done: CONVOY_PENDING until it is. May be NULL. */
    convoy_status (*check)(struct carriage *carriage, const struct collective *collective,
                           struct error *error);

    /* Follows the setting of `*stop`, on another thread. May be NULL. */
    void (*interrupt)(struct carriage *carriage);
    /* Leaves the group, and returns once no buffer is in use. */
    void (*halt)(struct carriage *carriage);
};

#endif

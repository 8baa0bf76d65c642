/* The engine. A lane runs a log of collectives in order, over one set of links.
 *
 * Whoever holds a lane's baton drives it. A thread that waits for a result takes the baton itself, which
 * saves two thread switches per collective; otherwise the lane's own thread does. Everything here is called
 * with the manager's lock held, and lane_drive lets go of it around I/O. */
#ifndef MANAGER_LANE_H
#define MANAGER_LANE_H

#include "base/secret.h"
#include "collectives/backend.h"
#include <pthread.h>

struct continuation {
    convoy_continuation *function;
    void *context;
    struct continuation *next;
};

/* A lane has up to two groups: all members, and for the second half of the vote, the ranks of one replica. */
enum channel { CHANNEL_MEMBERS, CHANNEL_RANKS, CHANNELS };

struct convoy_future {
    struct lane *lane;
    size_t index;
    enum channel channel;
    struct collective collective; /* The back end's while it runs. */
    bool enqueued, complete;
    uint64_t began_us, ended_us;     /* Only for a trace. */
    void *stream, *ready, *finished; /* For device tensors. The events are kept with the future. */
    convoy_tensor next_residual;     /* Its buffer is kept too. */
    struct continuation *continuations;
};

/* The groups to connect to. It owns its text. */
struct plan {
    struct membership memberships[CHANNELS];
    size_t channels;
    char secret[SECRET_SIZE];
    uint64_t stall_timeout_ms;
    struct plan_peer {
        char name[NAME_SIZE], address[BACKEND_ADDRESS_SIZE];
    } * texts[CHANNELS];
    struct peer *peers[CHANNELS];
};

struct lane_hooks {
    /* A collective that is signed as a vote is complete. May be NULL. */
    void (*voted)(convoy_manager *manager, enum channel channel);
    /* It has let go of all buffers. `error` is NULL after lane_halt. `suspects` may be NULL. */
    void (*halted)(convoy_manager *manager, const struct error *error, const bool *suspects);
};

struct lane {
    convoy_manager *manager;
    struct lane_hooks hooks;
    struct endpoint *endpoint;
    struct alarm alarm;
    pthread_t thread;
    pthread_cond_t wake;
    bool started, stopping, asleep;
    uint64_t issued_ms;

    bool attached, halt_wanted, driven;
    struct plan *plan, *next_plan;
    struct group *groups[CHANNELS];
    size_t connected; /* Groups. */

    convoy_future **log; /* The futures are kept and used again. */
    size_t count, allocated, capacity;
    /* Each of these counts futures from the start of the log. Device sends and receives are held back from a
     * back end that must get them together, until lane_release or another kind of collective. */
    size_t released, submitted, enqueued, completed;
    size_t continued, continuations_due; /* No future before `continued` has any. */
};

/* `host` is NULL if there will be no peers. */
convoy_status lane_start(struct lane *lane, const struct backend *backend, const struct address *host,
                         struct error *error);
/* Call it without the lock. Accepts a lane that did not start. */
void lane_stop(struct lane *lane);

/* Takes the plan. The lane must be idle or halted. Unless `replay`, the log counts as done. */
void lane_attach(struct lane *lane, struct plan *plan, bool replay);
void lane_halt(struct lane *lane);

/* Empties the log, none of which may be running. */
void lane_clear(struct lane *lane);
/* If memory runs out, it fails the manager and returns NULL. */
convoy_future *lane_append(struct lane *lane, const struct collective *collective, enum channel channel,
                           void *stream);
void lane_release(struct lane *lane);
/* Once the step has committed. Call it without the lock. */
void lane_keep_residuals(const struct lane *lane);
/* Whether running the log again would give the results that it should. */
bool lane_can_replay(const struct lane *lane);

bool lane_can_drive(const struct lane *lane);
/* Does one piece of work, or waits for I/O until the deadline. Needs lane_can_drive. */
void lane_drive(struct lane *lane, uint64_t deadline_ms);
/* Wakes the lane's thread if there is anything for it to do. */
void lane_nudge(struct lane *lane);

/* plan.c. These return NULL, or false, if memory ran out. */

struct plan *plan_create(const char *secret, uint64_t stall_timeout_ms);
bool plan_add_group(struct plan *plan, uint64_t id, uint32_t self, uint32_t size, uint64_t link_timeout_ms);
/* Of the group that was added last. Without a name, the peer is called by its rank. */
void plan_set_peer(struct plan *plan, uint32_t index, const char *name, const char *address);
void plan_destroy(struct plan *plan);

#endif

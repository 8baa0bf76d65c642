/* Runs the real rules of the lighthouse and of the managers in a made-up world, under a seeded scheduler.
 * Time passes in ticks of 1 ms. Tensors are single numbers, and links are mailboxes. */
#ifndef TESTS_SIM_SIM_H
#define TESTS_SIM_SIM_H

#include "base/alloc.h"
#include "lighthouse/quorum.h"
#include "manager/step.h"
#include <stdlib.h>
#include <string.h>

enum { REPLICAS = 6, RANKS = 3, HEARTBEAT_TIMEOUT = 100, STALL_TIMEOUT = 400, LINK_TIMEOUT = 150 };
enum { CHECKPOINTS = 6, CHECKPOINT_EVERY = 20 };
enum operation { OP_REDUCE, OP_VOTE, OP_RANKS_VOTE, OPERATIONS };

struct letter {
    struct packet packet; /* Without data, it closes the stream. */
    struct letter *prev, *next;
};

struct stream {
    struct process *process; /* NULL once that end has let go. */
    int replica;
    bool at_lighthouse, refused;
    struct letter *up, *down;
    struct stream *prev, *next;
};

/* What a rank trains. */
struct model {
    uint64_t weights;
    bool flipped;       /* Shows in its hash, though the checks on the weights look past it. */
    uint64_t batch_sum; /* Of the hashes of all batches that went into them. */
};

struct message {
    uint64_t quorum, step, sum, hash;
    struct tag tag;
    uint8_t flags[VOTE_FLAGS];
};

struct engine {
    bool attached, halt_wanted, touched, result_read, link_reset;
    uint64_t quorum, stuck_since;
    int issued, done;
    uint32_t sent; /* A bit for each peer. */
    struct message own, result;
    struct message inbox[OPERATIONS][2][REPLICAS];
};

struct process {
    struct world *world;
    int replica, rank;
    uint64_t id, born;
    bool alive, leaving;
    uint64_t frozen_until, spinning_until;
    struct step_core core;
    struct engine engine;
    struct model model;

    struct stream *stream;
    Wire__Quorum *last_quorum;
    bool report_due, told_leaving;
    uint64_t retry_at, heartbeat_at;

    enum {
        IN_NEXT_STEP,
        IN_TRANSFER,
        IN_AGREEMENT,
        IN_COMPUTE,
        IN_INSIDE,
        IN_DRAIN,
        IN_VOTE,
        IN_UPDATE
    } place;
    uint64_t place_since;
    enum trouble { FINE, DAMAGED, UNABLE } trouble; /* In preparing an attempt. */
    int checkpoint, rejected;                       /* 1 + their places in the store, or 0. */
    struct snapshot {
        uint64_t quorum;
        struct tag tag;
        struct model model;
        struct ledger ledger;
    } served, fetched;

    /* Its collectives inside the replica: how many, and the last two. */
    uint64_t inside_count;
    struct inside {
        uint64_t attempt;
        bool is_agreement;
        enum trouble trouble;
        int checkpoint;
    } inside[2];
};

struct world {
    uint64_t seed, random, now, fault_ms;
    bool verbose, crashes_only, in_place, reads, faulty;
    int replica_count;
    Wire__Settings settings;
    struct process *processes[REPLICAS][RANKS];
    uint64_t restart_at[REPLICAS];
    bool done[REPLICAS], anyone_finished;

    struct quorum_core *lighthouse;
    uint64_t lighthouse_clock, lighthouse_back_at;
    struct stream *streams;
    bool known[REPLICAS];                           /* To this lighthouse. */
    uint64_t cut_until[REPLICAS + 1][REPLICAS + 1]; /* The last is the lighthouse. */

    struct checkpoint {
        struct snapshot shards[RANKS];
        bool damaged[RANKS];
        uint32_t written;
    } store[CHECKPOINTS]; /* One for every so many steps. */

    struct history *history;
    uint64_t promised_batches; /* No quorum of this lighthouse may start with fewer, unless it says so. */
    struct tally {
        uint64_t faults, commits, commits_by_verdict, replays, discards, heals, fall_backs, late, restores,
            disowned;
    } * tally;
};

#define FOR_EACH_PROCESS(world, each)                                                                        \
    for (struct process **at_ = &(world)->processes[0][0], *each;                                            \
         at_ < &(world)->processes[0][0] + (size_t)REPLICAS * RANKS; at_++)                                  \
        if (((each) = *at_))

static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 31) * 0xd6e8feb86659fd93U + 1;
    x = (x ^ x >> 29) * 0xd6e8feb86659fd93U;
    return x ^ x >> 32;
}

static inline uint64_t below(struct world *world, uint64_t limit) {
    return mix(world->random += 0x9e3779b97f4a7c15U) % limit;
}

static inline bool one_in(struct world *world, uint64_t count) {
    return below(world, count) == 0;
}

static inline bool is_cut(const struct world *world, int a, int b) {
    return world->cut_until[a][b] > world->now;
}

/* main.c */

void trace(const struct world *world, const char *format, ...) PRINTF_LIKE(2);
_Noreturn void violation(const struct world *world, const char *format, ...) PRINTF_LIKE(2);

/* network.c: streams and the lighthouse. */

void stream_open(struct process *process);
void stream_send(struct process *process, const Wire__Request *request);
/* Returns false if nothing has arrived. */
bool stream_receive(struct process *process, struct packet *packet);
void stream_close(struct process *process, bool lose_some);
void stream_reset(struct world *world, struct stream *stream);
void lighthouse_crash(struct world *world);
void network_tick(struct world *world);
void network_free(struct world *world);

/* process.c: the control thread and the training loop. */

struct process *process_create(struct world *world, int replica, int rank);
void process_destroy(struct process *process);
void process_kill(struct process *process);
void process_tick(struct process *process);
void process_act(struct process *process);
struct process *process_at(const struct world *world, const char *address); /* NULL if it has died. */

/* engine.c */

void engine_attach(struct process *process);
void engine_tick(struct process *process);

/* store.c */

void store_save_if_due(struct process *process);
/* Picks the next checkpoint for a Start with `restore`, and reads this rank's shard. */
void store_search(struct process *process);
void store_conclude(struct process *process, enum trouble trouble);

/* promises.c */

void check_state(struct process *process);
void check_commit(const struct process *process);
void check_order(struct world *world, const struct packet *packet);
void check_quorum(struct world *world, const Wire__Quorum *quorum);
void check_discard(const struct process *process);
void check_heal(const struct process *process);
void promises_free(struct world *world);

#endif

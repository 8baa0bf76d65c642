/* The manager's structure, and what its files share. Functions need the lock unless they say otherwise. */
#ifndef MANAGER_MANAGER_H
#define MANAGER_MANAGER_H

#include "base/clock.h"
#include "checkpoint/serve.h"
#include "collectives/device/device.h"
#include "manager/lane.h"
#include "manager/options.h"
#include "manager/state.h"
#include "manager/step.h"
#include <stdlib.h>

enum { MANAGER_POLL_MS = 50 }; /* How soon a wait notices a flag that a signal handler has set. */

/* What is voted on: flags, and a number that everyone who gives one must agree on. */
struct ballot {
    uint8_t flags[VOTE_FLAGS];
    uint8_t number[8], complement[8]; /* Their maxima add up to more than 255 wherever two numbers differ. */
};

struct auditor {
    bool due;     /* Hash the state as the next step is entered. */
    bool suspect; /* An audit has failed, and none has passed since. */
    uint64_t cost_us, next_us;
};

struct saver {
    bool due;    /* Take a snapshot as the next step is asked for. */
    bool wanted; /* Whatever the schedule says. */
    bool final_failed, told_slow;
    uint64_t last_ms;
    uint64_t proposed_step;  /* Due by step, in a vote whose result has not come; or 0. */
    uint64_t pending_writer; /* The member whose save is not known to have ended; or 0. */
    struct tag saved;        /* The last that this process has written its shard of. */

    /* The write in progress. */
    struct snapshot *snapshot;
    pthread_t thread;
    bool has_thread, writing, awaited, cancelled;
    uint64_t writer;
};

struct trace {
    FILE *file;
    uint64_t asked_us, entered_us, committing_us; /* The training thread's. */
};

struct convoy_manager {
    /* Fixed once it is open. */
    struct config config;
    struct logger logger;
    struct log_relay *log_relay;
    pid_t owner;
    struct control *control; /* NULL when it trains alone. */
    struct snapshot_server *server;
    struct address server_address;
    struct trace trace;

    /* Any thread, and signal handlers. */
    atomic_bool leaving, cancelled;
    atomic_uint_fast64_t held_until_ms;

    /* The training thread's. */
    struct state state;
    struct snapshot *served;
    struct checkpoint rejected; /* In a search of the store, the last that was found damaged. */

    /* Guards all that follows. No I/O, callback or logging runs under it. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_sleeper;
    struct note *notes; /* Log lines, until the lock is let go. */

    struct step_core core;
    struct lane across, inside;
    bool report_due, heartbeat_due;
    bool told_end;              /* The training loop has been given core.end. */
    uint64_t progress_ms;       /* When a heal that the loop may be waiting for last moved. */
    uint64_t polled_ms;         /* When `while_waiting` was last called. */
    uint64_t started_us;        /* When the last Start came. */
    struct ballot agreement[2]; /* Ours, and that of all ranks, on how preparing went. */
    struct auditor auditor;
    struct saver saver;

    /* The step that the loop is in. */
    bool in_step, voting, result_read, has_mean, has_weight;
    convoy_step step;
    double weight;
    bool *skipped;                     /* By place in its batches. */
    struct ballot votes[CHANNELS + 1]; /* Ours, then the result after each channel. */

    /* For heartbeats. */
    bool waiting;
    uint64_t entered_us, waited_us, step_ms, moved_bytes;

    convoy_progress progress;
    uint32_t retries;
    char last_veto[TEXT_SIZE / 2]; /* Since the last commit. */
};

/* manager.c */

static inline void manager_lock(convoy_manager *manager) {
    pthread_mutex_lock(&manager->lock);
}

void manager_unlock(convoy_manager *manager);
/* May return early. */
void manager_sleep(convoy_manager *manager, pthread_cond_t *condition, uint64_t deadline_ms);
void manager_note(convoy_manager *manager, convoy_log_level level, const char *format, ...) PRINTF_LIKE(3);

/* Starts the lanes and the snapshot server. Call it without the lock. `host` is NULL when it trains alone. */
convoy_status manager_listen(convoy_manager *manager, const struct address *host, struct error *error);

/* Takes the process out of the job, unless it is out already. */
void manager_fail(convoy_manager *manager, convoy_status status, const char *format, ...) PRINTF_LIKE(3);
/* Unlocks, and returns the error that the manager has failed with, or else `status`. */
convoy_status manager_return(convoy_manager *manager, convoy_status status);

/* drive.c: connects the step's rules to the engine and the lighthouse. */

extern const struct lane_hooks across_hooks, inside_hooks;

/* Follows every event that is given to the core. */
void manager_act(convoy_manager *manager);
void manager_take_order(convoy_manager *manager, Wire__Order *order);
/* Wakes whoever may be waiting for what has changed. */
void manager_changed(convoy_manager *manager);

struct wait {
    bool (*is_over)(convoy_manager *manager, void *argument);
    void *argument;
    struct lane *lane; /* To drive meanwhile. */
    const char *what;
    uint64_t deadline_ms; /* 0: only the manager's own. */
    uint64_t since_ms;    /* When the manager's own began to run. 0: now. */
};

/* Fails the manager if it was cancelled, or has waited too long for `what`. It may let go of the lock. */
void manager_give_up_if_due(convoy_manager *manager, const char *what, uint64_t since_ms);
/* Returns whether the wait is over. If not, its deadline has passed or the process is out of the job. */
bool manager_wait(convoy_manager *manager, const struct wait *wait);
/* Once the process is out: waits until no buffer of the user's is in use, and no continuation is due. */
void manager_settle(convoy_manager *manager);

/* future.c */

convoy_status future_status(const convoy_future *future);
bool future_await(convoy_future *future, uint64_t deadline_ms);
/* Runs a continuation that is due, if there is one. */
bool future_continue_next(struct lane *lane);

/* vote.c */

void vote_cast(convoy_manager *manager);
/* The part of the vote on this channel is complete. */
void vote_count(convoy_manager *manager, enum channel channel);
/* Asks the other ranks, and blocks. `*trouble` and `*differs` are then those of all. False if the process is
 * out. */
bool vote_among_ranks(convoy_manager *manager, uint8_t *trouble, uint64_t number, bool *differs);
enum { RANK_DAMAGED = 1, RANK_UNABLE = 2 }; /* The greater prevails. */

/* audit.c */

void audit_if_due(convoy_manager *manager);
void audit_take_result(convoy_manager *manager, const uint8_t flags[VOTE_FLAGS]);

/* save.c: when checkpoints are written, and by whom. Those that wait or copy let go of the lock meanwhile. */

void save_propose(convoy_manager *manager, uint8_t flags[VOTE_FLAGS]);
void save_take_result(convoy_manager *manager, const uint8_t flags[VOTE_FLAGS]);
void save_if_due(convoy_manager *manager);
/* Before the vote that ends the run, and again when the loop ends. It returns once the checkpoint is on disk.
 */
void save_at_end(convoy_manager *manager);
void save_await(convoy_manager *manager);

/* trace.c. Called without the lock, on the training thread. */

convoy_status trace_open(convoy_manager *manager, struct error *error);
void trace_close(convoy_manager *manager);
/* Something that the training thread did, from then until now. */
void trace_span(convoy_manager *manager, const char *name, uint64_t start_us);
/* Once the step is over. */
void trace_step(convoy_manager *manager, convoy_status outcome);

/* restore.c. Answers a Start with `restore`. */
void restore_from_store(convoy_manager *manager);

/* heal.c */

/* Called without the lock, on the training thread. */
convoy_status manager_snapshot(convoy_manager *manager, struct tag tag, struct snapshot **snapshot,
                               struct error *error);
/* Replaces the state, letting go of the lock meanwhile. Returns false after failing the manager. */
bool manager_apply(convoy_manager *manager, const struct snapshot *snapshot, struct ledger *ledger);

/* Counts bytes that the others may be waiting for, so that nobody's wait for them times out. */
void manager_count_progress(convoy_manager *manager, const char *what, size_t bytes);

void heal_prepare(convoy_manager *manager);
/* Stops serving. It lets go of the lock if there is a snapshot to free. */
void heal_withdraw(convoy_manager *manager);

/* control.c: the stream to the lighthouse. The first two are called without the lock. */

convoy_status control_start(convoy_manager *manager, struct error *error);
void control_stop(struct control *control);
void control_wake(struct control *control);
bool control_is_connected(const struct control *control);

/* solo.c: stands in for the lighthouse. */
void solo_answer(convoy_manager *manager);

#endif

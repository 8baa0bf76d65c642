/* The manager's structure, and what its files share. Functions need the lock unless they say otherwise. */
#ifndef MANAGER_MANAGER_H
#define MANAGER_MANAGER_H

#include "base/clock.h"
#include "checkpoint/serve.h"
#include "manager/lane.h"
#include "manager/options.h"
#include "manager/state.h"
#include "manager/step.h"
#include <stdlib.h>

enum { MANAGER_POLL_MS = 50 }; /* How soon a wait notices a flag that a signal handler has set. */

struct convoy_manager {
    /* Fixed once it is open. */
    struct config config;
    struct logger logger;
    pid_t owner;
    struct control *control; /* NULL when it trains alone. */
    struct snapshot_server *server;
    struct address server_address;

    /* Any thread, and signal handlers. */
    atomic_bool leaving, cancelled;
    atomic_uint_fast64_t held_until_ms;

    /* The training thread's. */
    struct state state;
    struct snapshot *served;

    /* Guards all that follows. No I/O, callback or logging runs under it. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_sleeper;
    struct note *notes; /* Log lines, until the lock is let go. */

    struct step_core core;
    struct lane across, inside;
    bool report_due, heartbeat_due;
    bool told_end;        /* The training loop has been given core.end. */
    uint64_t progress_ms; /* When a heal that the loop may be waiting for last moved. */
    uint64_t started_us;  /* When the last Start came. */
    uint8_t agreement[2]; /* Whether this rank, and any rank, failed to prepare. */

    /* The step that the loop is in. */
    bool in_step, voting, result_read, has_mean, has_weight;
    convoy_step step;
    double weight;
    bool *skipped;                           /* By place in its batches. */
    uint8_t votes[CHANNELS + 1][VOTE_FLAGS]; /* Ours, then the result after each channel. */

    /* For heartbeats. */
    bool waiting;
    uint64_t entered_us, waited_us, step_ms, healed_bytes;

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

/* Fails the manager if it was cancelled, or has waited too long for `what`. */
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

/* issue.c. Appends a maximum of `count` flags that is Convoy's own. Returns NULL after failing the manager.
 */
convoy_future *issue_vote(struct lane *lane, enum channel channel, const uint8_t *flags, uint8_t *result,
                          size_t count);

/* heal.c */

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

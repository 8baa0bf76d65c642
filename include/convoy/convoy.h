/* Convoy keeps a data-parallel training job running while its machines fail, stall, leave and join.
 *
 * One thread at a time calls a manager, except where a function says otherwise. The library never
 * exits, aborts or installs a signal handler. A forked child loses the manager's sockets and must not
 * use it, though it may call convoy_close. */
#ifndef CONVOY_CONVOY_H
#define CONVOY_CONVOY_H

#include <convoy/buckets.h>
#include <convoy/collectives.h>
#include <convoy/data.h>
#include <convoy/diloco.h>
#include <convoy/graph.h>
#include <convoy/pipeline.h>
#include <convoy/schedule.h>
#include <convoy/shards.h>
#include <convoy/state.h>
#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Zero or NULL means the environment variable named, and failing that the default. */
typedef struct convoy_options {
    size_t size; /* sizeof(convoy_options) */

    const char *lighthouse; /* CONVOY_LIGHTHOUSE, as host:port. Without one the program trains alone. */
    const char *job;        /* CONVOY_JOB; "default". */
    const char *replica;    /* CONVOY_REPLICA; the host name and process id. Needed with several ranks. */
    const char *token;      /* CONVOY_TOKEN; the file convoy/token in the user's config folder. */
    const char *host;       /* CONVOY_HOST: the address to listen on; the one that reaches the lighthouse. */
    uint32_t rank;          /* Within the replica. If `ranks` is 0: RANK, or SLURM_PROCID. */
    uint32_t ranks;         /* WORLD_SIZE, or SLURM_STEP_NUM_TASKS; 1. */

    /* Every replica of a job must agree on these. */
    uint64_t steps;                /* The run finishes once this many have committed; no end. */
    const char *backend;           /* CONVOY_BACKEND; "socket". */
    uint32_t batches_per_step;     /* CONVOY_BATCHES_PER_STEP: a fixed global batch; one per replica. */
    uint32_t min_replicas;         /* CONVOY_MIN_REPLICAS: with fewer, training waits; 1. */
    uint32_t max_replicas;         /* CONVOY_MAX_REPLICAS: any more are hot spares; no limit. */
    uint32_t heartbeat_timeout_ms; /* CONVOY_HEARTBEAT_TIMEOUT_MS: silence that puts a replica out; 2,000. */
    uint32_t stall_timeout_ms;     /* CONVOY_STALL_TIMEOUT_MS: least wait for a stuck replica; 60,000. */

    uint32_t start_replicas;     /* CONVOY_START_REPLICAS: a new run waits up to 30 s for this many; 1. */
    uint32_t max_discards;       /* CONVOY_MAX_DISCARDS: this many in a row end the loop; 50. */
    uint32_t connect_timeout_ms; /* CONVOY_CONNECT_TIMEOUT_MS: how long convoy_open tries; 20,000. */
    uint32_t timeout_ms;         /* CONVOY_TIMEOUT_MS: longest wait without progress; 30 minutes. */

    convoy_log_level log_level; /* CONVOY_LOG: debug, info, warning or error; info. */
    convoy_log_function *log;   /* Standard error. */
    void *log_context;

    /* Durable checkpoints, in a folder that all replicas share. A job that starts resumes from the newest. */
    const char *checkpoint_dir;  /* CONVOY_CHECKPOINT_DIR; none are written. */
    uint32_t checkpoint_every;   /* CONVOY_CHECKPOINT_EVERY: steps between them. */
    uint32_t checkpoint_seconds; /* CONVOY_CHECKPOINT_SECONDS: time between them; 300 if neither is set. */
    uint32_t checkpoint_keep;    /* CONVOY_CHECKPOINT_KEEP: how many to keep; 3. */

    uint32_t skip_audit; /* CONVOY_SKIP_AUDIT: 1 keeps this replica's state out of the audit. */

    /* Called about every 50 ms in a long wait, mostly on the waiting thread, so that an interpreter can run
     * its signal handlers. Of the manager's functions it may call only convoy_leave and convoy_cancel. */
    void (*while_waiting)(void *context);
    void *waiting_context;

    /* PEM files. The first turns TLS on, for the lighthouse and for snapshots. */
    const char *tls_ca;   /* CONVOY_TLS_CA: what signed the lighthouse's certificate. */
    const char *tls_cert; /* CONVOY_TLS_CERT: for serving snapshots; one made for the occasion. */
    const char *tls_key;  /* CONVOY_TLS_KEY */

    const char *trace_dir; /* CONVOY_TRACE_DIR: write a Chrome trace of the steps there; none. */
} convoy_options;

/* Blocks until the lighthouse has accepted this process. Whatever it returns, close `*manager`: after a
 * failure it holds the error, and every call on it returns that. `options` may be NULL. */
convoy_status convoy_open(const convoy_options *options, convoy_manager **manager);

/* Waits for a checkpoint that is being written, leaves the job and frees the manager. Returns the error that
 * ended the loop, CONVOY_SYSTEM if the final checkpoint could not be written, or CONVOY_OK. */
convoy_status convoy_close(convoy_manager *manager);

/* This process's place in its replica, which never changes. */
void convoy_get_rank(const convoy_manager *manager, uint32_t *rank, uint32_t *ranks);

typedef struct convoy_step {
    uint64_t index;          /* Counts from 0. A discarded step comes again under the same index. */
    const uint64_t *batches; /* This replica's share; valid until the next convoy_next_step. */
    size_t batch_count;      /* 0 for a spare, and for a joiner in its first step. */
    uint32_t member;         /* This replica's place in this step, which may change from step to step. */
    uint32_t member_count;
    uint32_t rank; /* This process's place in its replica. */
    uint32_t ranks;
    uint32_t retries;   /* Steps discarded here since the last commit. */
    uint32_t is_leader; /* 1 on the replica that was dealt the step's first batch. */
    uint32_t
        was_refused; /* 1 if an earlier attempt at this step was voted down, by a veto or by the audit. */
    uint32_t reserved[7]; /* Room to grow without a new ABI. */
} convoy_step;

/* Begins a step. In a healthy job it returns at once; otherwise it blocks until there is a quorum and
 * this replica's state is the job's. Anything but CONVOY_OK ends the loop. */
convoy_status convoy_next_step(convoy_manager *manager, convoy_step *step);

/* Waits for the step's collectives and for the vote. CONVOY_OK: update the model, as every replica does.
 * CONVOY_DISCARDED: change nothing. Either way, the step's buffers are the caller's again. */
convoy_status convoy_commit(convoy_manager *manager);

/* Why the loop ended: CONVOY_FINISHED, CONVOY_LEFT, CONVOY_LATE or an error; CONVOY_OK if it has not.
 * Save a model as the final one only after CONVOY_FINISHED. */
convoy_status convoy_outcome(convoy_manager *manager);

/* The cause of the error, or "". Valid until convoy_close. Errors are logged as well. */
const char *convoy_error(convoy_manager *manager);

/* This replica's part of a mean's divisor, such as its number of tokens, in place of its number of
 * batches. Call it in every step, before the first mean. With weight 0 it adds nothing to means. */
convoy_status convoy_set_weight(convoy_manager *manager, double weight);

/* Gives up one of this step's batches, before the first mean: it counts as used, but not in the divisor. */
convoy_status convoy_skip_batch(convoy_manager *manager, uint64_t batch);

/* Writes the batches that this replica expects after those of the current step, at most `capacity`, and
 * returns how many. It is a guess for prefetching, which holds while the members stay the same. Safe on any
 * thread. */
size_t convoy_look_ahead(convoy_manager *manager, uint64_t *batches, size_t capacity);

/* Makes every replica discard this step. Call it before convoy_commit, or from a continuation. */
convoy_status convoy_veto(convoy_manager *manager, const char *reason);

/* Says that a long step is getting on, so that the stall timeout starts anew for those who wait for it. */
void convoy_note_progress(convoy_manager *manager);

/* Ends the loop with this error, unless it has ended, and returns the manager's error. The others see a
 * crash. Not from a continuation. */
convoy_status convoy_fail(convoy_manager *manager, convoy_status error, const char *reason);

/* Asks to leave once the current step has committed, so that nothing is lost: convoy_next_step then
 * returns CONVOY_LEFT on every rank of the replica. Safe in a signal handler and on any thread. */
void convoy_leave(convoy_manager *manager);

/* Makes the current and all later blocking calls return CONVOY_CANCELLED. To the job this is a crash.
 * Safe in a signal handler and on any thread. */
void convoy_cancel(convoy_manager *manager);

/* Keeps joiners out for this long from now, unless the job is below `min_replicas`. 0 ends the hold. */
void convoy_hold_joiners(convoy_manager *manager, uint32_t milliseconds);

typedef struct convoy_progress {
    size_t size; /* Set it to sizeof(convoy_progress). */

    uint64_t steps; /* Committed by the run so far. */
    char tag[64];   /* Names the state after that step's update. */

    /* Of the last step committed here. `batches` is valid until the next convoy_commit. */
    uint32_t contributors;
    const uint64_t *batches; /* Those of all contributors. */
    size_t batch_count;

    /* Counted in this process. */
    uint64_t committed, discarded, replays, heals;
    double last_heal_ms;                    /* From the quorum that admitted it to state applied. */
    uint64_t audits, checkpoints;           /* Checkpoints of which this process wrote a shard. */
    double audit_ms;                        /* For all of them together. */
    uint64_t collectives, collective_bytes; /* Issued, and the larger of input and output of each. */
    double waited_ms;                       /* For collectives, votes and quorums. */
} convoy_progress;

void convoy_get_progress(convoy_manager *manager, convoy_progress *progress);

const char *convoy_version(void);

#ifdef __cplusplus
}
#endif
#endif

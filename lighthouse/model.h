/* What the lighthouse knows, shared by the files of its rules. */
#ifndef LIGHTHOUSE_MODEL_H
#define LIGHTHOUSE_MODEL_H

#include "base/alloc.h"
#include "base/bounds.h"
#include "base/secret.h"
#include "lighthouse/history.h"
#include "lighthouse/quorum.h"
#include <stdlib.h>
#include <uthash.h>
#include <utlist.h>

enum { FAILURES_BEFORE_BLAME = 2 };

struct process {
    struct replica *replica;
    void *stream;       /* NULL once it has closed. */
    Wire__Hello *hello; /* NULL for a rank that has not been seen. */
    /* Its last report, changed as each order that we have sent since will change it. */
    Wire__Report *report;
    struct tag tag;
    uint64_t heard_ms;
    uint64_t stopped_in, asked_in; /* The quorums that it was last told to leave now, and at a boundary. */
    uint64_t knows;                /* The last quorum that was sent on its stream. */
    bool ended;

    /* From heartbeats. */
    uint64_t step, issued, moved_bytes, step_ms, held_until_ms;
    uint64_t waiting_since_ms; /* 0 if it is not waiting. */

    UT_hash_handle hh; /* By stream. */
};

struct replica {
    struct job *job;
    char name[NAME_SIZE];
    struct process *ranks;
    uint32_t rank_count;
    uint64_t id;     /* Of its set of processes. 0 until all have been seen. */
    int64_t born_ms; /* May be before this lighthouse started. */
    uint64_t seen_ms;

    bool member;   /* Of the job's quorum; between quorums, of the last one, and so waited for. */
    bool unplaced; /* It may be in a quorum that we did not issue, or lost sight of. */
    bool silent, leaving, leaves_last;
    bool disowned; /* An audit has found its state wrong, so it counts as holding none. */
    enum { STORE_UNASKED, STORE_ASKED, STORE_SEARCHED } store; /* Since the last quorum started. */
    uint32_t offences;
    uint64_t barred_until_ms;
    uint64_t failed_source; /* The id of the replica that its last heal failed from. */
    uint64_t healing_since_ms;
    struct {
        uint64_t quorum, id;
        uint32_t index;
    } issued; /* How it was last described to the others. */

    /* Scratch for the decision that is being made. */
    bool chosen, holds_best, idle;
    uint32_t index, support;
    const struct replica *source;
    struct tag commits; /* By the verdict. */

    struct replica *prev, *next;
};

struct job {
    struct quorum_core *core;
    char name[NAME_SIZE];
    struct replica *replicas; /* Sorted by name, the dead among them. */
    Wire__Settings *settings;
    bool dirty;

    uint64_t quorum; /* 0 between quorums. */
    bool broken;     /* Its members have been told to stop, or have. */
    uint64_t issued; /* The last quorum that we issued, */
    uint32_t issued_size;
    struct history history;
    struct tag newest;
    uint32_t failures; /* Regroups since `failed_at` batches were committed. */
    uint64_t failed_at;
    struct tag refused; /* The state from which an attempt was last voted down. */

    /* When each of these waits began, or 0. */
    uint64_t adopting_since_ms, waiting_since_ms, starting_since_ms, orphaned_since_ms;
    uint64_t dark_ms; /* When no member could be heard, last. */
    uint64_t progress_ms,
        progress_told_ms; /* When a heal last moved, and when the replicas were last told so. */
    char waiting_for[TEXT_SIZE];
    uint64_t waiting_for_since_ms;
    bool waiting_told;

    bool finished;
    uint64_t finished_ms, active_ms;
    struct job *prev, *next;
};

struct quorum_core {
    char seed[SECRET_SIZE];
    uint64_t draws;
    uint64_t now_ms, grace_ms, ticked_ms;
    struct job *jobs;
    struct process *connected;
    struct torchft *torchft; /* NULL unless it is served. */
    struct quorum_action *actions;
    size_t action_count, action_capacity, actions_taken;
};

#define FOR_EACH_REPLICA(job, each) for (struct replica *each = (job)->replicas; each; each = each->next)
#define FOR_EACH_MEMBER(job, each)                                                                           \
    FOR_EACH_REPLICA(job, each)                                                                              \
        if (each->member)
#define FOR_EACH_RANK(replica, each)                                                                         \
    for (struct process *each = (replica)->ranks; each < (replica)->ranks + (replica)->rank_count; each++)

static inline void *checked(void *allocation) {
    if (!allocation)
        abort();
    return allocation;
}

/* One ahead of the caller's, so that 0 can mean "not yet". */
static inline void set_clock(struct quorum_core *core, uint64_t now_ms) {
    core->now_ms = now_ms + 1;
}

static inline uint64_t job_now(const struct job *job) {
    return job->core->now_ms;
}

/* Starts the wait unless it has begun, and says how long it has lasted. */
static inline uint64_t waited_ms(const struct job *job, uint64_t *since_ms) {
    if (!*since_ms)
        *since_ms = job_now(job);
    return job_now(job) - *since_ms;
}

/* model.c: questions about the model. */

uint32_t replica_connected(const struct replica *replica); /* How many of its ranks are. */
bool replica_is_present(const struct replica *replica);    /* All are, and can be heard. */
uint32_t replica_in_phase(const struct replica *replica, Wire__Phase phase);
struct tag replica_tag(const struct replica *replica); /* None unless all its ranks agree. */
uint64_t replica_attempts(const struct replica *replica);
uint64_t replica_heard_ms(const struct replica *replica); /* Of its quietest rank. */
const Wire__Hello *replica_hello(const struct replica *replica);
const Wire__Report *replica_cause(const struct replica *replica, Wire__Cause cause);
struct replica *job_find_replica(const struct job *job, const char *name);
bool job_is_attended(const struct job *job); /* By any process. */
uint32_t job_member_count(const struct job *job);
uint64_t job_stall_ms(const struct job *job);
void job_learn_tag(struct job *job, struct tag tag);

/* orders.c: what goes out. */

void add_action(struct quorum_core *core, struct quorum_action action);
void send_order(struct quorum_core *core, void *stream, const Wire__Order *order);
void close_stream(struct quorum_core *core, void *stream);
void refuse(struct quorum_core *core, void *stream, Wire__Dismissal dismissal);
/* Puts it in the job's history too. */
void job_log(struct job *job, enum event_kind kind, const char *format, ...) PRINTF_LIKE(3);
/* Records why no quorum can start. Returns true once for a wait that lasts, and logs it. */
bool job_explain_wait(struct job *job, const char *reason);
void notify(const struct replica *replica, Wire__Notice notice);
void warn(const struct replica *replica, const char *text);

/* issue.c */
uint64_t draw_id(struct quorum_core *core);

/* Makes the chosen replicas the job's quorum. Each process then gets its view of it through `deliver`. */
void issue_quorum(struct job *job, void (*deliver)(struct process *, Wire__Quorum *, void *), void *context);

/* roll.c: who is there. */

void roll_hello(struct quorum_core *core, void *stream, const Wire__Hello *hello);
void roll_report(struct process *process, const Wire__Report *report);
void roll_heartbeat(struct process *process, const Wire__Heartbeat *heartbeat);
void roll_disconnect(struct process *process, const char *why);
void put_out(struct replica *replica, const char *why);
void dismiss(struct replica *replica, convoy_status status, const char *text);
void replica_destroy(struct replica *replica);
void job_destroy(struct job *job);

/* status.c */

/* Takes `replicas`. */
json_t *job_describe(const struct job *job, const char *state, uint64_t min_replicas, json_t *replicas);
json_t *replica_describe(const char *name, const char *state, uint64_t step, uint64_t ranks, uint64_t age_ms,
                         uint64_t step_ms);

/* torchft.c */

void torchft_decide(struct torchft *torchft, bool tick);
bool torchft_has(const struct torchft *torchft, const char *name);
void torchft_kill(struct torchft *torchft, const char *name, char problem[TEXT_SIZE]);
json_t *torchft_describe(const struct torchft *torchft);
void torchft_destroy(struct torchft *torchft);

/* settings.c */

/* Describes the first difference, if there is one. */
bool settings_differ(const Wire__Settings *ours, const Wire__Settings *theirs, char out[TEXT_SIZE]);
void enforce_settings(struct job *job);

/* watch.c: timeouts. */

void watch_replicas(struct job *job);
void watch_for_stall(struct job *job);

/* adopt.c. Returns false while it waits for more of a quorum to reconnect. */
bool adopt_quorum(struct job *job);

/* verdict.c: what becomes of a step that was cut short. */
void judge(struct job *job);

/* audit.c: compares the hashes that the members report. */
/* Returns one of those that it has put out, or NULL. */
const struct replica *audit_members(struct job *job);

/* restore.c. Has a chosen replica look for a checkpoint beyond `best` if that is called for, and returns it.
 */
const struct replica *search_store(struct job *job, struct tag best);

/* blame.c */

/* Puts a replica out for a heartbeat timeout, and for twice as long each time after. */
void bar(struct replica *replica, const char *why);

void blame_members(struct job *job);
void blame_failed_heals(struct job *job);

/* boundary.c: growing, leaving and finishing. */

void tend_boundary(struct job *job);
void job_finish(struct job *job, struct tag tag);

#endif

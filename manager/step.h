/* The manager's rules. They take events and leave actions behind: no sockets, threads or clock.
 * docs/protocol.md states them.
 *
 * An attempt is one try at a step. It begins with a Start, or the moment that the step before commits, which
 * is before the training loop enters it. So a regroup never has to wait for that loop. */
#ifndef MANAGER_STEP_H
#define MANAGER_STEP_H

#include "base/error.h"
#include "manager/deal.h"
#include "transport/wire.h"

/* A vote takes the maximum of each. The rules act on the first three. */
enum { VOTE_VETO, VOTE_DIFFERS, VOTE_BOUNDARY, VOTE_NO_AUDIT, VOTE_SAVE, VOTE_SAVING, VOTE_FLAGS };

/* For the driver to carry out and clear after each event, in this order. */
struct step_actions {
    bool halt;   /* Stop all collectives across replicas, then call step_halted. */
    bool attach; /* Connect to `quorum`. If step_is_undecided, run the attempt's collectives again. */
    bool report; /* Send step_report. It must go out once only: the lighthouse answers each one. */
};

/* How far the training loop has come with the newest attempt. */
enum step_stage { STAGE_NONE, STAGE_UNPREPARED, STAGE_PREPARING, STAGE_PREPARED, STAGE_ENTERED };

struct step_core {
    const Wire__Settings *settings;
    struct step_actions actions;

    Wire__Phase phase;
    bool halting; /* To the lighthouse it is still running. */
    convoy_status end;
    struct tag tag;
    struct ledger ledger;
    uint64_t family;
    uint64_t state_hash; /* If the driver has audited the state that `tag` names; or 0. */
    bool disowned;       /* Its state is known to be wrong. */
    bool searched_store, leaves_last;

    Wire__Quorum *quorum; /* The one it is in, or left last. */
    bool boundary_wanted;
    enum { CLOSING_NO, CLOSING_DUE, CLOSING_VOTED } closing; /* The vote that ends the run. */

    /* The newest attempt. */
    uint64_t attempts, step;
    bool open; /* Neither committed nor discarded. */
    enum step_stage stage;
    struct roster roster;
    Wire__Start *start; /* Until it is prepared. */
    bool holds_result, intact, vetoed, was_refused;

    /* The attempt that the loop entered last. */
    convoy_status outcome; /* CONVOY_PENDING, CONVOY_OK or CONVOY_DISCARDED. */
    uint64_t *batches;
    size_t batch_count;
    bool leads;

    /* The step that committed last. */
    uint64_t *used;
    size_t used_count;
    uint32_t contributors;

    /* Why it stopped. */
    Wire__Cause cause;
    char detail[TEXT_SIZE];
    size_t accused_count;
    uint64_t accused[MAX_REPLICAS];

    Wire__Tag wire_tag;
};

/* `settings` must outlive the core. */
convoy_status step_init(struct step_core *core, const Wire__Settings *settings, struct error *error);
void step_free(struct step_core *core);

/* Both point into the core. */
Wire__Report step_report(struct step_core *core);
/* The part that gives its position. `issued` counts the collectives in the engine's log. */
Wire__Heartbeat step_heartbeat(struct step_core *core, uint64_t issued, bool waiting);

static inline bool step_is_undecided(const struct step_core *core) {
    return core->outcome == CONVOY_PENDING;
}

static inline bool step_is_running(const struct step_core *core) {
    return core->phase == WIRE__PHASE__PHASE_RUNNING && !core->halting;
}

/* In the quorum that it is in, or left last. */
bool step_has_member(const struct step_core *core, uint64_t id);

/* From the lighthouse. It may take parts out of the order. */
void step_order(struct step_core *core, Wire__Order *order);

/* From the training loop. */

enum step_turn {
    TURN_WAIT,
    TURN_PREPARE, /* Serve or heal as `start` says, agree with the other ranks, then tell how that ended.
                   */
    TURN_ENTER,
    TURN_CLOSE, /* Vote once more, so that nobody exits before all have committed the last step. */
    TURN_END,
};

enum step_turn step_next(struct step_core *core);
size_t step_look_ahead(const struct step_core *core, uint64_t *batches, size_t capacity);
/* While preparing: the member that this one heals from, or NULL. */
const Wire__Member *step_source(const struct step_core *core);
bool step_must_serve(const struct step_core *core);
bool step_can_prepare(const struct step_core *core); /* False once the attempt, or the source, is lost. */
/* Ends a Start with `restore`. `ledger` is NULL if nothing was loaded. Unless `final`, there is more to try.
 */
void step_restored(struct step_core *core, bool final, struct tag tag, const struct ledger *ledger);
/* `ledger` is the source's, or NULL if there was no heal. */
void step_prepared(struct step_core *core, const struct ledger *ledger);
/* `why` is NULL if the fault lies with another rank. */
void step_declined(struct step_core *core, const char *why);

void step_veto(struct step_core *core, const char *reason);
/* The attempt cannot be replayed after all. */
void step_abandon(struct step_core *core);
void step_quit(struct step_core *core, convoy_status end, const char *why);

/* From the engine. */

void step_voted(struct step_core *core, const uint8_t flags[VOTE_FLAGS]);

struct step_halt {
    bool holds_result, intact; /* Of the attempt that the loop entered last. */
    const struct error *error; /* NULL if it only did as it was told. */
    const bool *suspects;      /* By member. May be NULL. */
};

void step_halted(struct step_core *core, const struct step_halt *halt);

#endif

#include "manager/step.h"

#include "base/alloc.h"
#include <assert.h>
#include <stdlib.h>

convoy_status step_init(struct step_core *core, const Wire__Settings *settings, struct error *error) {
    size_t most = MAX(settings->batches_per_step, MAX_REPLICAS);
    core->settings = settings;
    core->outcome = CONVOY_DISCARDED;
    core->batches = malloc(most * sizeof *core->batches);
    core->used = malloc(most * sizeof *core->used);
    return core->batches && core->used ? CONVOY_OK : fail_memory(error);
}

void step_free(struct step_core *core) {
    wire_free(core->quorum);
    wire_free(core->start);
    free(core->batches);
    free(core->used);
}

Wire__Report step_report(struct step_core *core) {
    Wire__Report report = WIRE__REPORT__INIT;
    core->wire_tag = tag_to_wire(core->tag);
    report.phase = core->phase;
    report.tag = &core->wire_tag;
    report.quorum = core->quorum ? core->quorum->id : 0;
    report.quorum_size = core->quorum ? (uint32_t)core->quorum->n_members : 0;
    report.attempts = core->attempts;
    report.step = core->step;
    report.holds_result = core->open && core->holds_result;
    report.replayable = core->open && core->intact && !core->vetoed;
    report.healing = step_source(core) != NULL;
    report.cause = core->cause;
    report.accused = core->accused;
    report.n_accused = core->accused_count;
    report.detail = core->detail;
    report.finished = core->end == CONVOY_FINISHED;
    report.family = core->family;
    report.state_hash = core->state_hash;
    report.searched_store = core->searched_store;
    return report;
}

Wire__Heartbeat step_heartbeat(struct step_core *core, uint64_t issued, bool waiting) {
    Wire__Heartbeat heartbeat = WIRE__HEARTBEAT__INIT;
    core->wire_tag = tag_to_wire(core->tag);
    heartbeat.tag = &core->wire_tag;
    heartbeat.step = core->open ? core->step : core->tag.steps;
    heartbeat.issued = step_is_undecided(core) || core->closing == CLOSING_VOTED ? issued : 0;
    /* Until one step has been timed, a spare cannot tell a stuck replica from a long step. */
    heartbeat.waiting = waiting && (core->tag.steps || core->batch_count);
    return heartbeat;
}

static void set_phase(struct step_core *core, Wire__Phase phase) {
    core->phase = phase;
    core->actions.report = true;
}

static void set_cause(struct step_core *core, Wire__Cause cause, const char *detail) {
    core->cause = cause;
    core->accused_count = 0;
    TEXT_COPY(core->detail, detail);
}

static void halt(struct step_core *core) {
    if (step_is_running(core))
        core->halting = core->actions.halt = true;
}

static void join(struct step_core *core, Wire__Quorum *quorum) {
    wire_free(core->quorum);
    core->quorum = quorum;
    core->phase = WIRE__PHASE__PHASE_RUNNING;
    core->boundary_wanted = core->holds_result = false;
    core->closing = CLOSING_NO;
    set_cause(core, WIRE__CAUSE__CAUSE_NONE, "");
}

static void draw_up_roster(const struct step_core *core, bool is_first_step, struct roster *roster) {
    const Wire__Settings *settings = core->settings;
    roster->count = 0;
    for (size_t i = 0; i < core->quorum->n_members; i++) {
        const Wire__Member *member = core->quorum->members[i];
        bool is_spare = settings->max_replicas && roster->count == settings->max_replicas;
        if (!is_spare && !(member->idle && is_first_step))
            roster->seats[roster->count++] = (struct seat){.id = member->id};
    }
    roster->batches =
        settings->batches_per_step && roster->count ? settings->batches_per_step : roster->count;
}

/* Returns the roster's count if this replica has none. */
static uint32_t own_seat(const struct step_core *core, const struct roster *roster) {
    uint32_t seat = 0;
    while (seat < roster->count && roster->seats[seat].id != core->quorum->members[core->quorum->self]->id)
        seat++;
    return seat;
}

static void begin(struct step_core *core, uint64_t step, enum step_stage stage) {
    core->attempts++;
    core->step = step;
    core->stage = stage;
    core->open = core->intact = true;
    core->holds_result = core->vetoed = false;
    draw_up_roster(core, stage == STAGE_UNPREPARED, &core->roster);
}

static void decide(struct step_core *core, convoy_status outcome) {
    core->open = false;
    if (step_is_undecided(core))
        core->outcome = outcome;
}

static void hold(struct step_core *core, struct tag tag, const struct ledger *ledger) {
    core->tag = tag;
    core->state_hash = 0;
    core->disowned = false;
    if (ledger)
        core->ledger = *ledger;
}

static void commit(struct step_core *core) {
    assert(core->open && core->stage == STAGE_ENTERED);
    core->used_count = deal_commit(&core->ledger, &core->roster, core->used);
    core->contributors = 0;
    core->was_refused = false;
    for (uint32_t seat = 0; seat < core->roster.count; seat++)
        core->contributors += !core->roster.seats[seat].lost && deal_share_size(&core->roster, seat);
    hold(core,
         (struct tag){core->tag.run, core->step + 1, core->quorum->id, core->tag.batches + core->used_count},
         NULL);
    decide(core, CONVOY_OK);
}

/* Marks the seats of lost members. Returns whether what is left still makes a step. */
static bool shrink_roster(struct step_core *core) {
    uint32_t left = 0;
    size_t next = 0; /* Seats and members are in the same order. */
    for (uint32_t seat = 0; seat < core->roster.count; seat++) {
        size_t found = next;
        while (found < core->quorum->n_members &&
               core->quorum->members[found]->id != core->roster.seats[seat].id)
            found++;
        core->roster.seats[seat].lost = found == core->quorum->n_members;
        if (!core->roster.seats[seat].lost) {
            left += deal_share_size(&core->roster, seat);
            next = found + 1;
        }
    }
    return left > 0 && left >= core->settings->batches_per_step;
}

static void take_verdict(struct step_core *core, Wire__Verdict *verdict) {
    if (verdict->commit && core->open && core->holds_result) {
        commit(core);
        if (verdict->begin)
            begin(core, core->tag.steps, STAGE_PREPARED);
    }
    bool replays = verdict->replay && core->open;
    if (replays) {
        join(core, verdict->replay);
        verdict->replay = NULL;
        replays = core->actions.attach = shrink_roster(core);
    }
    if (!replays) {
        decide(core, CONVOY_DISCARDED);
        set_phase(core, WIRE__PHASE__PHASE_BUSY);
    }
}

static void take_start(struct step_core *core, Wire__Order *order) {
    Wire__Start *start = order->start;
    Wire__Quorum *quorum = start->quorum ? wire_copy(&start->quorum->base) : NULL;
    if (start->quorum && !quorum) {
        step_quit(core, CONVOY_SYSTEM, "out of memory");
        return;
    }
    core->start = start;
    order->start = NULL;
    core->searched_store = false;
    core->was_refused = start->refused;
    if (start->disown) {
        hold(core, (struct tag){0}, NULL);
        core->disowned = true;
    }
    if (quorum) {
        join(core, quorum);
        begin(core, tag_from_wire(start->tag).steps, STAGE_UNPREPARED);
        if (core->disowned && !step_source(core))
            step_quit(core, CONVOY_FAILED,
                      "an audit found this replica's state wrong, and there is no other to heal from");
        core->actions.attach = !core->end;
    } else {
        core->attempts++;
        core->stage = STAGE_UNPREPARED;
        core->phase = WIRE__PHASE__PHASE_BUSY;
    }
}

void step_order(struct step_core *core, Wire__Order *order) {
    Wire__Order__BodyCase kind = order->body_case;
    if (kind == WIRE__ORDER__BODY_START && core->phase == WIRE__PHASE__PHASE_READY) {
        take_start(core, order);
    } else if (kind == WIRE__ORDER__BODY_VERDICT && core->phase == WIRE__PHASE__PHASE_STOPPED) {
        take_verdict(core, order->verdict);
    } else if (kind == WIRE__ORDER__BODY_REGROUP && core->quorum &&
               order->regroup->quorum == core->quorum->id) {
        core->boundary_wanted = true;
        if (order->regroup->now)
            halt(core);
    } else if (kind == WIRE__ORDER__BODY_END) {
        step_quit(core, tag_equal(core->tag, tag_from_wire(order->end->tag)) ? CONVOY_FINISHED : CONVOY_LATE,
                  "");
    } else if (kind == WIRE__ORDER__BODY_DISMISSAL) {
        core->leaves_last = order->dismissal->is_last;
        step_quit(core, (convoy_status)order->dismissal->status, order->dismissal->text);
    }
}

static void enter(struct step_core *core) {
    core->stage = STAGE_ENTERED;
    core->outcome = core->open ? CONVOY_PENDING : CONVOY_DISCARDED;
    uint32_t seat = own_seat(core, &core->roster), first = 0;
    while (first < core->roster.count &&
           (core->roster.seats[first].lost || !deal_share_size(&core->roster, first)))
        first++;
    core->leads = seat == first && seat < core->roster.count;
    core->batch_count =
        seat < core->roster.count ? deal_share(&core->ledger, &core->roster, seat, core->batches) : 0;
}

size_t step_look_ahead(const struct step_core *core, uint64_t *batches, size_t capacity) {
    if (!core->quorum || core->start || core->end)
        return 0;
    struct ledger ledger = core->ledger;
    struct roster roster;
    uint64_t next = core->tag.steps + step_is_undecided(core), last = core->settings->steps;
    if (step_is_undecided(core))
        deal_commit(&ledger, &core->roster, NULL);
    draw_up_roster(core, false, &roster);
    uint32_t seat = own_seat(core, &roster);
    return seat < roster.count ? deal_ahead(&ledger, &roster, seat,
                                            last ? last - MIN(next, last) : UINT64_MAX, batches, capacity)
                               : 0;
}

enum step_turn step_next(struct step_core *core) {
    if (core->phase == WIRE__PHASE__PHASE_GONE)
        return TURN_END;
    if (core->stage == STAGE_UNPREPARED) {
        core->stage = STAGE_PREPARING;
        return TURN_PREPARE;
    }
    /* Ranks go through the same attempts, lost ones too, or their collectives would fall out of step. */
    if (core->stage == STAGE_PREPARED && (core->open || core->settings->ranks > 1)) {
        enter(core);
        return TURN_ENTER;
    }
    core->stage = STAGE_NONE;
    if (core->closing == CLOSING_DUE && step_is_running(core)) {
        core->closing = CLOSING_VOTED;
        return TURN_CLOSE;
    }
    if (core->phase == WIRE__PHASE__PHASE_BUSY)
        set_phase(core, WIRE__PHASE__PHASE_READY);
    return TURN_WAIT;
}

const Wire__Member *step_source(const struct step_core *core) {
    const Wire__Quorum *quorum = core->start ? core->start->quorum : NULL;
    uint32_t source = quorum ? quorum->members[quorum->self]->source : 0;
    return source ? quorum->members[source - 1] : NULL;
}

bool step_must_serve(const struct step_core *core) {
    const Wire__Quorum *quorum = core->start->quorum;
    for (size_t i = 0; quorum && i < quorum->n_members; i++)
        if (quorum->members[i]->source == quorum->self + 1)
            return true;
    return false;
}

bool step_has_member(const struct step_core *core, uint64_t id) {
    for (size_t i = 0; i < core->quorum->n_members; i++)
        if (core->quorum->members[i]->id == id)
            return true;
    return false;
}

bool step_can_prepare(const struct step_core *core) {
    const Wire__Member *source = step_source(core);
    return core->open && (!source || step_has_member(core, source->id));
}

static void end_preparation(struct step_core *core, enum step_stage stage) {
    wire_free(core->start);
    core->start = NULL;
    core->stage = stage;
}

void step_prepared(struct step_core *core, const struct ledger *ledger) {
    hold(core, tag_from_wire(core->start->tag), ledger);
    end_preparation(core, STAGE_PREPARED);
}

void step_restored(struct step_core *core, bool final, struct tag tag, const struct ledger *ledger) {
    if (ledger)
        hold(core, tag, ledger);
    core->searched_store = final;
    end_preparation(core, STAGE_NONE);
}

void step_declined(struct step_core *core, const char *why) {
    const Wire__Member *source = step_source(core);
    if (core->open && source) {
        set_cause(core, WIRE__CAUSE__CAUSE_HEAL, why ? why : "one of its ranks could not heal");
        core->accused[core->accused_count++] = source->id;
    }
    end_preparation(core, STAGE_NONE);
    core->open = false;
    halt(core);
}

void step_veto(struct step_core *core, const char *reason) {
    if (!step_is_undecided(core) || core->vetoed)
        return;
    core->vetoed = true;
    if (!core->cause)
        set_cause(core, WIRE__CAUSE__CAUSE_VETO, reason);
}

void step_abandon(struct step_core *core) {
    core->intact = false;
    halt(core);
}

void step_quit(struct step_core *core, convoy_status end, const char *why) {
    if (core->phase == WIRE__PHASE__PHASE_GONE)
        return;
    halt(core);
    decide(core, CONVOY_DISCARDED);
    set_cause(core, WIRE__CAUSE__CAUSE_NONE, why);
    core->end = end;
    set_phase(core, WIRE__PHASE__PHASE_GONE);
}

void step_voted(struct step_core *core, const uint8_t flags[VOTE_FLAGS]) {
    if (core->phase != WIRE__PHASE__PHASE_RUNNING)
        return;
    if (core->closing) {
        step_quit(core, CONVOY_FINISHED, "");
        return;
    }
    bool refused = flags[VOTE_VETO] || flags[VOTE_DIFFERS];
    if (refused)
        decide(core, CONVOY_DISCARDED);
    else
        commit(core);
    if (core->settings->steps && core->tag.steps >= core->settings->steps)
        core->closing = CLOSING_DUE;
    else if (!refused && !flags[VOTE_BOUNDARY])
        begin(core, core->tag.steps, STAGE_PREPARED);
    else if (!core->halting)
        set_phase(core, WIRE__PHASE__PHASE_BUSY);
}

static void accuse(struct step_core *core, const struct step_halt *halt) {
    for (size_t i = 0; halt->suspects && i < core->quorum->n_members; i++)
        if (halt->suspects[i])
            core->accused[core->accused_count++] = core->quorum->members[i]->id;
}

void step_halted(struct step_core *core, const struct step_halt *halt) {
    core->halting = false;
    if (core->phase != WIRE__PHASE__PHASE_RUNNING)
        return;
    if (!core->cause) {
        bool mismatch = halt->error && halt->error->status == CONVOY_MISMATCH;
        set_cause(core, mismatch ? WIRE__CAUSE__CAUSE_MISMATCH : WIRE__CAUSE__CAUSE_LINK,
                  halt->error ? halt->error->text : "a link did not answer");
        accuse(core, halt);
        if (!halt->error && !core->accused_count)
            set_cause(core, WIRE__CAUSE__CAUSE_NONE, "");
    }
    if (step_is_undecided(core)) {
        core->holds_result = halt->holds_result;
        core->intact &= halt->intact;
    }
    set_phase(core, core->open ? WIRE__PHASE__PHASE_STOPPED : WIRE__PHASE__PHASE_BUSY);
}

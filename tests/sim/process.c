/* A process: its stream to the lighthouse, and a training loop that takes one small move per tick. */
#include "tests/sim/sim.h"

struct process *process_create(struct world *world, int replica, int rank) {
    struct process *process = calloc(1, sizeof *process);
    process->world = world;
    process->replica = replica;
    process->rank = rank;
    process->id = below(world, UINT64_MAX) | 1;
    process->born = world->now;
    process->alive = true;
    process->model.weights = below(world, UINT64_MAX);
    process->retry_at = world->now + below(world, 20);
    struct error error;
    if (step_init(&process->core, &world->settings, &error))
        abort();
    return process;
}

void process_destroy(struct process *process) {
    stream_close(process, true);
    step_free(&process->core);
    wire_free(process->last_quorum);
    free(process);
}

void process_kill(struct process *process) {
    process->alive = false;
    stream_close(process, true);
}

struct process *process_at(const struct world *world, const char *address) {
    struct process *process = world->processes[address[0] - 'a'][address[1] - '0'];
    return process && process->alive && process->born == strtoull(address + 2, NULL, 10) ? process : NULL;
}

void process_act(struct process *process) {
    struct step_actions actions = process->core.actions;
    process->core.actions = (struct step_actions){0};
    process->engine.halt_wanted |= actions.halt;
    if (actions.attach)
        engine_attach(process);
    process->report_due |= actions.report;
}

static void say_hello(struct process *process) {
    char address[32], name[2] = {(char)('a' + process->replica)};
    text_format(address, sizeof address, "%s%d%" PRIu64, name, process->rank, process->born);
    Wire__Addresses addresses = WIRE__ADDRESSES__INIT;
    addresses.across = address;
    Wire__Report report = step_report(&process->core);
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.version = WIRE_VERSION;
    hello.job = "job";
    hello.replica = name;
    hello.rank = (uint32_t)process->rank;
    hello.process = process->id;
    hello.settings = &process->world->settings;
    hello.addresses = &addresses;
    hello.report = &report;
    hello.age_ms = process->world->now - process->born;
    stream_send(process, &(Wire__Request)WIRE_REQUEST(HELLO, hello, &hello));
    process->report_due = false;
    process->heartbeat_at = 0;
}

static void send_heartbeat(struct process *process) {
    Wire__Heartbeat heartbeat = step_heartbeat(&process->core, (uint64_t)process->engine.issued,
                                               process->place != IN_COMPUTE && process->place != IN_UPDATE);
    heartbeat.leaving = process->told_leaving = process->leaving;
    stream_send(process, &(Wire__Request)WIRE_REQUEST(HEARTBEAT, heartbeat, &heartbeat));
    process->heartbeat_at = process->world->now + HEARTBEAT_TIMEOUT / 5;
}

static void take_order(struct process *process, Wire__Order *order) {
    struct tally *tally = process->world->tally;
    if (process->world->verbose && order->body_case != WIRE__ORDER__BODY_NOTICE)
        trace(process->world, "%c%d gets %s", 'a' + process->replica, process->rank,
              wire__order__descriptor.fields[order->body_case - 1].name);
    if (order->body_case == WIRE__ORDER__BODY_VERDICT) {
        tally->commits_by_verdict += order->verdict->commit;
        tally->replays += order->verdict->replay != NULL;
    }
    if (order->body_case == WIRE__ORDER__BODY_FAMILY && !process->core.family)
        process->core.family = order->family->id;
    if (order->body_case != WIRE__ORDER__BODY_DISMISSAL || !order->dismissal->retry)
        step_order(&process->core, order);
    process_act(process);
}

static void control_tick(struct process *process) {
    struct world *world = process->world;
    if (!process->stream && world->now >= process->retry_at) {
        process->retry_at = world->now + 10;
        stream_open(process);
        if (process->stream)
            say_hello(process);
    }
    for (struct packet packet; process->stream && stream_receive(process, &packet); free(packet.data)) {
        const char *problem = NULL;
        Wire__Order *order =
            packet.data ? wire_read_order(packet.data, packet.size, &process->last_quorum, &problem) : NULL;
        if (problem)
            violation(world, "%s", problem);
        check_quorum(world, process->last_quorum);
        if (order)
            take_order(process, order);
        else
            stream_close(process, false);
        wire_free(order);
    }
    if (process->stream && (world->now >= process->heartbeat_at || process->leaving != process->told_leaving))
        send_heartbeat(process);
    if (process->stream && process->report_due) {
        Wire__Report report = step_report(&process->core);
        if (world->verbose)
            trace(world,
                  "%c%d reports %s: attempt %" PRIu64 ", step %" PRIu64 ", holds %" PRIu64 ", cause %d %s",
                  'a' + process->replica, process->rank, wire__phase__descriptor.values[report.phase].name,
                  report.attempts, report.step, report.tag->steps, report.cause, report.detail);
        stream_send(process, &(Wire__Request)WIRE_REQUEST(REPORT, report, &report));
        process->report_due = false;
    }
}

static void go_to(struct process *process, int place) {
    process->place = place;
    process->place_since = process->world->now;
}

static void issue_inside(struct process *process, bool is_agreement) {
    process->inside[process->inside_count++ % 2] =
        (struct inside){process->core.attempts, is_agreement, process->trouble, process->checkpoint};
    go_to(process, is_agreement ? IN_AGREEMENT : IN_INSIDE);
}

/* Returns whether all ranks have issued it. They must all mean the same attempt. */
static bool await_inside(struct process *process, enum trouble *worst) {
    struct world *world = process->world;
    size_t last = (process->inside_count - 1) % 2;
    *worst = FINE;
    bool differs = false;
    for (uint32_t rank = 0; rank < world->settings.ranks; rank++) {
        const struct process *sibling = world->processes[process->replica][rank];
        if (sibling->inside_count < process->inside_count) {
            if (!sibling->alive && one_in(world, 20))
                step_quit(&process->core, CONVOY_FAILED, "a rank died");
            return false;
        }
        const struct inside *ours = &process->inside[last], *theirs = &sibling->inside[last];
        if (ours->attempt != theirs->attempt || ours->is_agreement != theirs->is_agreement)
            violation(world, "the ranks of %c fell out of step", 'a' + process->replica);
        *worst = MAX(*worst, theirs->trouble);
        differs |= ours->is_agreement && theirs->checkpoint != ours->checkpoint;
    }
    if (differs && *worst != UNABLE)
        step_quit(&process->core, CONVOY_FAILED, "the ranks see different checkpoints");
    return !process->core.end;
}

/* Returns false while it is still at it. */
static bool transfer(struct process *process) {
    struct world *world = process->world;
    const struct step_core *core = &process->core;
    const Wire__Member *member = step_source(core);
    process->checkpoint = 0;
    if (core->start->restore) {
        store_search(process);
        return true;
    }
    bool able = step_can_prepare(core);
    process->trouble = able && !member ? FINE : UNABLE;
    if (able && step_must_serve(core))
        process->served = (struct snapshot){core->start->quorum->id, core->tag, process->model, core->ledger};
    if (!able || !member)
        return true;
    const struct process *source = process_at(world, member->addresses->across);
    if (source && (source->served.quorum != core->start->quorum->id || source->frozen_until > world->now ||
                   is_cut(world, source->replica, process->replica) || !one_in(world, 4)))
        return world->now > process->place_since + (uint64_t)5 * HEARTBEAT_TIMEOUT;
    if (source && !(world->faulty && !world->crashes_only && one_in(world, 12))) {
        process->fetched = source->served;
        process->trouble = FINE;
    }
    return true;
}

static void conclude_preparation(struct process *process, enum trouble trouble) {
    struct step_core *core = &process->core;
    bool heals = !trouble && step_source(core);
    process->world->tally->disowned += core->start->disown;
    if (heals) {
        check_heal(process);
        process->model = process->fetched.model;
    }
    if (core->start->restore)
        store_conclude(process, trouble);
    else if (!trouble)
        step_prepared(core, heals ? &process->fetched.ledger : NULL);
    else
        step_declined(core, process->trouble ? "the transfer failed" : NULL);
    go_to(process, IN_NEXT_STEP);
}

static void begin_collectives(struct process *process) {
    struct engine *engine = &process->engine;
    engine->issued = engine->done = 0;
    engine->touched = engine->result_read = false;
    engine->own = (struct message){.step = process->core.tag.steps, .tag = process->core.tag};
}

static void vote(struct process *process) {
    process->engine.own.flags[VOTE_VETO] = process->core.vetoed;
    process->engine.own.flags[VOTE_BOUNDARY] = process->core.boundary_wanted || process->leaving;
    process->engine.issued = process->world->settings.ranks > 1 ? OPERATIONS : OP_RANKS_VOTE;
}

static void next_step(struct process *process) {
    enum step_turn turn = step_next(&process->core);
    if (turn == TURN_PREPARE)
        go_to(process, IN_TRANSFER);
    if (turn == TURN_CLOSE) {
        begin_collectives(process);
        process->engine.done = OP_VOTE;
        vote(process);
    }
    if (turn == TURN_ENTER) {
        check_state(process);
        store_save_if_due(process);
        begin_collectives(process);
        if (process->core.step % 3 == 0)
            process->engine.own.hash = process->core.state_hash =
                mix(process->model.weights + process->model.flipped) | 1;
        go_to(process, IN_COMPUTE);
    }
}

static void compute(struct process *process) {
    struct world *world = process->world;
    for (size_t i = 0; i < process->core.batch_count; i++)
        process->engine.own.sum += mix(process->core.batches[i]);
    process->engine.issued = 1;
    if (world->faulty && !world->crashes_only && one_in(world, 100))
        step_veto(&process->core, "a bad number");
    issue_inside(process, false);
}

static void update(struct process *process) {
    struct model *model = &process->model;
    if (process->core.outcome == CONVOY_OK) {
        check_commit(process);
        model->weights = mix(model->weights ^ process->engine.result.sum);
        model->batch_sum += process->engine.result.sum;
    } else {
        check_discard(process);
    }
    go_to(process, IN_NEXT_STEP);
}

static void loop_tick(struct process *process) {
    struct step_core *core = &process->core;
    enum trouble trouble = FINE;
    switch (process->place) {
    case IN_NEXT_STEP:
        next_step(process);
        break;
    case IN_TRANSFER:
        if (transfer(process))
            issue_inside(process, true);
        break;
    case IN_AGREEMENT:
        if (await_inside(process, &trouble))
            conclude_preparation(process, trouble);
        break;
    case IN_COMPUTE:
        if (process->world->now >= process->spinning_until)
            compute(process);
        break;
    case IN_INSIDE:
        if (await_inside(process, &trouble))
            go_to(process, IN_DRAIN);
        break;
    case IN_DRAIN:
        if (!step_is_undecided(core)) {
            go_to(process, IN_UPDATE);
        } else if (process->engine.done == 1 && step_is_running(core)) {
            process->engine.result_read |= process->world->reads && one_in(process->world, 10);
            vote(process);
            go_to(process, IN_VOTE);
        }
        break;
    case IN_VOTE:
        if (!step_is_undecided(core))
            go_to(process, IN_UPDATE);
        break;
    case IN_UPDATE:
        if (process->world->now >= process->spinning_until)
            update(process);
        break;
    }
    process_act(process);
}

void process_tick(struct process *process) {
    struct world *world = process->world;
    if (!process->alive || process->frozen_until > world->now)
        return;
    for (uint64_t moves = below(world, 4); moves > 0 && !process->core.end; moves--) {
        loop_tick(process);
        engine_tick(process);
    }
    control_tick(process);
    if (process->core.end && !process->report_due)
        stream_close(process, false);
    process->alive = !process->core.end || process->stream;
}

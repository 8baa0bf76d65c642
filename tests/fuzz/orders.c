/* Any orders through the manager's rules, between the moves that a training loop and an engine can make. */
#include "manager/step.h"
#include "tests/fuzz/fuzz.h"

static Wire__Quorum *last_quorum;

static void take_order(struct step_core *core, struct input *input) {
    struct packet packet = take_message(input, &wire__order__descriptor);
    const char *problem = NULL;
    Wire__Order *order = wire_read_order(packet.data, packet.size, &last_quorum, &problem);
    if (order)
        step_order(core, order);
    wire_free(order);
    free(packet.data);
}

static void move_loop(struct step_core *core, uint8_t choice) {
    uint64_t ahead[8];
    step_look_ahead(core, ahead, LENGTH(ahead));
    if (step_is_undecided(core) && choice % 2)
        step_veto(core, "no");
    else if (core->stage != STAGE_PREPARING && !step_is_undecided(core))
        step_next(core);
    else if (core->stage == STAGE_PREPARING && core->start->restore)
        step_restored(core, choice % 2, core->tag, NULL);
    else if (core->stage == STAGE_PREPARING && step_can_prepare(core) &&
             (step_must_serve(core) || choice % 4))
        step_prepared(core, NULL);
    else if (core->stage == STAGE_PREPARING)
        step_declined(core, NULL);
}

static void move_engine(struct step_core *core, uint8_t choice) {
    static const bool suspects[MAX_REPLICAS] = {true, false, true};
    bool votes = core->phase == WIRE__PHASE__PHASE_RUNNING &&
                 (step_is_undecided(core) || core->closing == CLOSING_VOTED);
    if (votes && choice % 4)
        step_voted(core, (uint8_t[VOTE_FLAGS]){core->vetoed, choice >= 240, choice >= 200});
    else if (core->halting || core->phase == WIRE__PHASE__PHASE_RUNNING)
        step_halted(core, &(struct step_halt){choice & 4, choice & 8, NULL, suspects});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct input input = {data, size};
    Wire__Settings settings = WIRE__SETTINGS__INIT;
    settings.steps = take_byte(&input) % 8;
    settings.ranks = 1 + take_byte(&input) % 2;
    settings.batches_per_step = take_byte(&input) % 5;
    settings.max_replicas = take_byte(&input) % 3;
    struct step_core *core = calloc(1, sizeof *core);
    struct error error;
    if (step_init(core, &settings, &error))
        abort();
    while (input.left) {
        uint8_t byte = take_byte(&input);
        if (byte % 3 == 0)
            take_order(core, &input);
        else
            (byte % 3 == 1 ? move_loop : move_engine)(core, take_byte(&input));
        Wire__Report report = step_report(core);
        free(wire_pack(&report.base).data);
    }
    step_free(core);
    free(core);
    wire_free(last_quorum);
    last_quorum = NULL;
    return 0;
}

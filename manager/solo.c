/* A process without a lighthouse answers its own reports. */
#include "manager/manager.h"

static uint64_t draw_id(void) {
    uint64_t id = 0;
    struct error ignored; /* Nothing can be done about it, and the ids are no secrets. */
    random_fill(&id, sizeof id, &ignored);
    return id | 1;
}

static void take_copy(convoy_manager *manager, const Wire__Order *order) {
    Wire__Order *copy = wire_copy(&order->base);
    if (copy)
        step_order(&manager->core, copy);
    else
        step_quit(&manager->core, CONVOY_SYSTEM, "out of memory");
    wire_free(copy);
}

static void start_alone(convoy_manager *manager) {
    Wire__Addresses nowhere = WIRE__ADDRESSES__INIT;
    Wire__Member member = WIRE__MEMBER__INIT, *members = &member;
    member.name = manager->config.replica;
    member.addresses = &nowhere;
    Wire__Quorum quorum = WIRE__QUORUM__INIT;
    quorum.id = draw_id();
    quorum.members = &members;
    quorum.n_members = 1;
    Wire__Tag tag = tag_to_wire(manager->core.tag);
    tag.run = tag.run ? tag.run : draw_id();
    Wire__Start start = WIRE__START__INIT;
    start.quorum = &quorum;
    start.tag = &tag;
    start.refused = manager->core.vetoed;
    take_copy(manager, &(Wire__Order)WIRE_ORDER(START, start, &start));
}

static void answer_ready(convoy_manager *manager) {
    struct step_core *core = &manager->core;
    manager->started_us = clock_us();
    Wire__Start restore = WIRE__START__INIT;
    restore.restore = true;
    core->leaves_last = true;
    if (atomic_load(&manager->leaving))
        step_quit(core, CONVOY_LEFT, "");
    else if (core->settings->has_store && !core->quorum && !core->searched_store)
        take_copy(manager, &(Wire__Order)WIRE_ORDER(START, start, &restore));
    else if (core->settings->steps && core->tag.steps >= core->settings->steps)
        step_quit(core, CONVOY_FINISHED, "");
    else
        start_alone(manager);
}

void solo_answer(convoy_manager *manager) {
    Wire__Verdict discard = WIRE__VERDICT__INIT;
    if (manager->core.phase == WIRE__PHASE__PHASE_STOPPED)
        take_copy(manager, &(Wire__Order)WIRE_ORDER(VERDICT, verdict, &discard));
    else if (manager->core.phase == WIRE__PHASE__PHASE_READY)
        answer_ready(manager);
}

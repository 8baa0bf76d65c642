/* The calls inside a step: collectives, and what changes their weight. */
#include "manager/manager.h"

#include <math.h>

/* Returns whether the call may go on. */
static bool lock_in_step(convoy_manager *manager, const char *call) {
    manager_lock(manager);
    if (!manager->in_step || manager->voting)
        manager_fail(manager, CONVOY_INVALID, "%s belongs between convoy_next_step and convoy_commit", call);
    return manager->in_step && !is_error(manager->core.end);
}

static void weigh_across(convoy_manager *manager, struct collective *collective) {
    struct step_core *core = &manager->core;
    bool is_mean = collective->signature.reduction == CONVOY_MEAN;
    manager->has_mean |= is_mean;
    collective->weight = is_mean ? manager->weight : manager->step.batch_count > 0;
    /* It is laid out for members that are no longer all there. */
    if (collective->kind != CONVOY_ALLREDUCE && step_is_undecided(core) &&
        core->quorum->n_members != manager->step.member_count) {
        step_abandon(core);
        manager_act(manager);
    }
}

static convoy_future *issue(convoy_manager *manager, const convoy_collective *request) {
    const convoy_step *step = &manager->step;
    struct collective collective;
    struct error error;
    if (!request || (unsigned)request->scope > CONVOY_INSIDE_REPLICA) {
        manager_fail(manager, CONVOY_INVALID, "a collective is missing, or its scope is unknown");
        return NULL;
    }
    bool inside = request->scope == CONVOY_INSIDE_REPLICA;
    if (collective_prepare(&collective, request, inside ? step->rank : step->member,
                           inside ? step->ranks : step->member_count, &error)) {
        manager_fail(manager, error.status, "%s", error.text);
        return NULL;
    }
    if (!inside)
        weigh_across(manager, &collective);
    collective.signature.step = step->index;
    manager->progress.collectives++;
    manager->progress.collective_bytes += MAX(collective.input_bytes, collective.output_bytes);
    return lane_append(inside ? &manager->inside : &manager->across, &collective, CHANNEL_MEMBERS,
                       (request->kind == CONVOY_SEND ? request->input : request->output)->stream);
}

convoy_status convoy_issue(convoy_manager *manager, const convoy_collective *collective,
                           convoy_future **future) {
    convoy_future *issued =
        manager && lock_in_step(manager, "a collective") ? issue(manager, collective) : NULL;
    if (future)
        *future = issued;
    return manager ? manager_return(manager, issued ? CONVOY_OK : CONVOY_INVALID) : CONVOY_SYSTEM;
}

convoy_status convoy_allreduce(convoy_manager *manager, const convoy_tensor *input,
                               const convoy_tensor *output, convoy_reduction reduction,
                               convoy_future **future) {
    return convoy_issue(manager, &(convoy_collective){CONVOY_ALLREDUCE, .input = input, output, reduction},
                        future);
}

convoy_status convoy_broadcast(convoy_manager *manager, const convoy_tensor *tensor, uint32_t root,
                               convoy_future **future) {
    return convoy_issue(
        manager, &(convoy_collective){CONVOY_BROADCAST, .input = tensor, tensor, .peer = root}, future);
}

convoy_status convoy_allgather(convoy_manager *manager, const convoy_tensor *input,
                               const convoy_tensor *output, convoy_future **future) {
    return convoy_issue(manager, &(convoy_collective){CONVOY_ALLGATHER, .input = input, output}, future);
}

convoy_status convoy_reduce_scatter(convoy_manager *manager, const convoy_tensor *input,
                                    const convoy_tensor *output, convoy_reduction reduction,
                                    convoy_future **future) {
    return convoy_issue(
        manager, &(convoy_collective){CONVOY_REDUCE_SCATTER, .input = input, output, reduction}, future);
}

convoy_status convoy_alltoall(convoy_manager *manager, const convoy_tensor *input,
                              const convoy_tensor *output, convoy_future **future) {
    return convoy_issue(manager, &(convoy_collective){CONVOY_ALLTOALL, .input = input, output}, future);
}

convoy_status convoy_send(convoy_manager *manager, const convoy_tensor *input, uint32_t peer,
                          convoy_future **future) {
    return convoy_issue(manager, &(convoy_collective){CONVOY_SEND, .input = input, .peer = peer}, future);
}

convoy_status convoy_receive(convoy_manager *manager, const convoy_tensor *output, uint32_t peer,
                             convoy_future **future) {
    return convoy_issue(manager, &(convoy_collective){CONVOY_RECEIVE, .output = output, .peer = peer},
                        future);
}

static bool lock_before_mean(convoy_manager *manager, const char *call) {
    if (lock_in_step(manager, call) && manager->has_mean)
        manager_fail(manager, CONVOY_INVALID, "%s must come before the step's first mean", call);
    return manager->in_step && !is_error(manager->core.end);
}

convoy_status convoy_set_weight(convoy_manager *manager, double weight) {
    if (!manager)
        return CONVOY_SYSTEM;
    if (lock_before_mean(manager, "convoy_set_weight") && !(isfinite(weight) && weight >= 0))
        manager_fail(manager, CONVOY_INVALID,
                     "a weight must be a finite number and not negative, but it is %g", weight);
    manager->weight = manager->step.batch_count ? weight : 0;
    manager->has_weight = true;
    return manager_return(manager, CONVOY_OK);
}

convoy_status convoy_skip_batch(convoy_manager *manager, uint64_t batch) {
    if (!manager)
        return CONVOY_SYSTEM;
    if (!lock_before_mean(manager, "convoy_skip_batch"))
        return manager_return(manager, CONVOY_INVALID);
    size_t place = 0;
    while (place < manager->step.batch_count && manager->step.batches[place] != batch)
        place++;
    if (place == manager->step.batch_count) {
        manager_fail(manager, CONVOY_INVALID, "batch %" PRIu64 " was not dealt to this replica in this step",
                     batch);
    } else if (!manager->skipped[place]) {
        manager->skipped[place] = true;
        manager->weight -= !manager->has_weight;
        manager_note(manager, CONVOY_LOG_WARNING, "skipping batch %" PRIu64, batch);
    }
    return manager_return(manager, CONVOY_OK);
}

convoy_status convoy_veto(convoy_manager *manager, const char *reason) {
    if (!manager)
        return CONVOY_SYSTEM;
    if (lock_in_step(manager, "convoy_veto")) {
        reason = reason && *reason ? reason : "no reason given";
        manager_note(manager, CONVOY_LOG_WARNING, "vetoing step %" PRIu64 ": %s", manager->step.index,
                     reason);
        TEXT_COPY(manager->last_veto, reason);
        step_veto(&manager->core, reason);
    }
    return manager_return(manager, CONVOY_OK);
}

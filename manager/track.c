/* The calls of convoy/state.h that take a manager. */
#include "manager/manager.h"

/* The state is the training thread's, so these take the lock only to report. */
static convoy_status report_state_call(convoy_manager *manager, convoy_status status,
                                       const struct error *error) {
    manager_lock(manager);
    if (status)
        manager_fail(manager, status, "%s", error->text);
    return manager_return(manager, status);
}

static convoy_status track(convoy_manager *manager, const char *name, const convoy_tensor *tensor,
                           bool local) {
    struct error error;
    return manager
               ? report_state_call(manager, state_track(&manager->state, name, tensor, local, &error), &error)
               : CONVOY_SYSTEM;
}

convoy_status convoy_track(convoy_manager *manager, const char *name, const convoy_tensor *tensor) {
    return track(manager, name, tensor, false);
}

convoy_status convoy_track_local(convoy_manager *manager, const char *name, const convoy_tensor *tensor) {
    return track(manager, name, tensor, true);
}

convoy_status convoy_track_callbacks(convoy_manager *manager, const char *name,
                                     const convoy_state_callbacks *callbacks) {
    struct error error;
    return manager ? report_state_call(
                         manager, state_track_callbacks(&manager->state, name, callbacks, &error), &error)
                   : CONVOY_SYSTEM;
}

convoy_status convoy_load_weights(convoy_manager *manager, const char *path) {
    struct error error;
    return manager ? report_state_call(manager, state_load_weights(&manager->state, path, &error), &error)
                   : CONVOY_SYSTEM;
}

convoy_status convoy_state_hash(convoy_manager *manager, uint64_t *hash) {
    struct error error;
    if (!manager)
        return CONVOY_SYSTEM;
    return state_hash(&manager->state, hash, &error) ? report_state_call(manager, error.status, &error)
                                                     : CONVOY_OK;
}

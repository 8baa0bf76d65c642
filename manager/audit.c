/* Hashes the replicated state for the vote, often enough to find a divergence soon and rarely enough to be
 * cheap. */
#include "manager/manager.h"

enum { PAUSE_PER_COST = 200 };

void audit_if_due(convoy_manager *manager) {
    struct auditor *auditor = &manager->auditor;
    bool due = auditor->due && !manager->config.skip_audit && manager->step.member_count > 1;
    auditor->due = false;
    if (!due)
        return;
    uint64_t hash = 0, start_us = clock_us();
    struct error error;
    manager_unlock(manager);
    convoy_status status = state_hash(&manager->state, &hash, &error);
    uint64_t end_us = clock_us(), cost_us = end_us - start_us + 1;
    manager_lock(manager);
    if (status)
        manager_fail(manager, status, "%s", error.text);
    manager->core.state_hash = hash ? hash : 1;
    /* A process that was paused in the middle of a hash must not put off the next one for hours. */
    auditor->cost_us = MIN(cost_us, auditor->cost_us ? 4 * auditor->cost_us + 1000 : UINT64_MAX);
    auditor->next_us = end_us + PAUSE_PER_COST * auditor->cost_us;
    manager->progress.audits++;
    manager->progress.audit_ms += (double)(end_us - start_us) / 1000;
}

void audit_take_result(convoy_manager *manager, const uint8_t flags[VOTE_FLAGS]) {
    struct auditor *auditor = &manager->auditor;
    auditor->due = !flags[VOTE_NO_AUDIT];
    /* While it is suspect, each quorum's first step is audited. */
    auditor->suspect = flags[VOTE_DIFFERS];
    if (!flags[VOTE_DIFFERS])
        return;
    manager_note(manager, CONVOY_LOG_WARNING,
                 "the replicas' states differ at step %" PRIu64 "; the lighthouse logs whose is wrong",
                 manager->core.step);
    /* The last checkpoint may be of the wrong one, so another follows as soon as they agree again. */
    manager->saver.cancelled = manager->saver.wanted = true;
}

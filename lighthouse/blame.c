/* Finds the replicas that keep a quorum from committing although they are alive. */
#include "lighthouse/model.h"

enum { LONGEST_BAR_TIMEOUTS = 32 };

void bar(struct replica *replica, const char *why) {
    struct job *job = replica->job;
    uint64_t timeouts = MIN(UINT64_C(1) << MIN(replica->offences, 31), LONGEST_BAR_TIMEOUTS);
    uint64_t span_ms = timeouts * job->settings->heartbeat_timeout_ms;
    replica->offences++;
    replica->barred_until_ms = job_now(job) + span_ms;
    char notice[TEXT_SIZE];
    text_format(notice, sizeof notice, "this replica was put out for %" PRIu64 " ms: %s", span_ms, why);
    put_out(replica, why);
    warn(replica, notice);
}

void blame_failed_heals(struct job *job) {
    FOR_EACH_MEMBER(job, replica) {
        const Wire__Report *report = replica_cause(replica, WIRE__CAUSE__CAUSE_HEAL);
        if (!report || !job->quorum)
            continue;
        /* The first failure is put down to the source, and another is tried at once. */
        if (replica->failed_source)
            bar(replica, report->detail);
        else
            put_out(replica, report->detail);
        replica->failed_source = report->n_accused ? report->accused[0] : replica->id;
    }
}

static bool lists(const Wire__Report *report, const struct replica *replica) {
    for (size_t i = 0; i < report->n_accused; i++)
        if (report->accused[i] == replica->id)
            return true;
    return false;
}

/* One report tells the two sides apart. The smaller goes, or else the one with the newest replica. */
static void settle_mismatch(struct job *job, const Wire__Report *report) {
    uint32_t sides[2] = {0};
    const struct replica *newest = NULL;
    FOR_EACH_MEMBER(job, replica) {
        sides[lists(report, replica)]++;
        newest = !newest || replica->born_ms >= newest->born_ms ? replica : newest;
    }
    if (!sides[0] || !sides[1])
        return;
    bool accused_go = sides[0] == sides[1] ? lists(report, newest) : sides[1] < sides[0];
    FOR_EACH_MEMBER(job, replica) {
        if (lists(report, replica) == accused_go)
            dismiss(replica, CONVOY_MISMATCH, report->detail);
    }
}

static const Wire__Report *accusation(const struct replica *accuser, const struct replica *accused) {
    FOR_EACH_RANK(accuser, process) {
        if (process->report->cause == WIRE__CAUSE__CAUSE_LINK && lists(process->report, accused))
            return process->report;
    }
    return NULL;
}

/* A broken link counts for both its ends, since either may be at fault. Being accused breaks a tie. */
static uint32_t count_guilt(const struct replica *replica, const char **evidence) {
    uint32_t links = 0, accusers = 0;
    FOR_EACH_MEMBER(replica->job, other) {
        const Wire__Report *against = accusation(other, replica), *by = accusation(replica, other);
        links += against || by;
        accusers += against != NULL;
        if (against || by)
            *evidence = (against ? against : by)->detail;
    }
    return 2 * links + (2 * accusers > links);
}

/* Returns whether it put one out. Repeating that leaves out few enough to break no link. */
static bool blame_for_links(struct job *job) {
    struct replica *worst = NULL;
    uint32_t most = 0;
    const char *evidence = "";
    FOR_EACH_MEMBER(job, replica) {
        const char *detail = "";
        uint32_t guilt = count_guilt(replica, &detail);
        if (guilt > most || (worst && guilt == most && replica->born_ms >= worst->born_ms)) {
            worst = replica;
            most = guilt;
            evidence = detail;
        }
    }
    char why[TEXT_SIZE];
    text_format(why, sizeof why, "its links keep failing (%s)", evidence);
    if (worst)
        bar(worst, why);
    return worst != NULL;
}

/* A veto by most members is about the step, not about them. */
static void blame_for_vetoes(struct job *job) {
    uint32_t members = job_member_count(job), vetoes = 0;
    FOR_EACH_MEMBER(job, replica)
        vetoes += replica_cause(replica, WIRE__CAUSE__CAUSE_VETO) != NULL;
    if (2 * vetoes > members || members - vetoes < job->settings->min_replicas)
        return;
    FOR_EACH_MEMBER(job, replica) {
        const Wire__Report *report = replica_cause(replica, WIRE__CAUSE__CAUSE_VETO);
        if (!report)
            continue;
        char why[TEXT_SIZE];
        text_format(why, sizeof why, "it keeps vetoing the step (%s)", report->detail);
        bar(replica, why);
    }
}

void blame_members(struct job *job) {
    FOR_EACH_MEMBER(job, replica) {
        const Wire__Report *report = replica_cause(replica, WIRE__CAUSE__CAUSE_MISMATCH);
        if (report)
            settle_mismatch(job, report);
    }
    if (job->failures < FAILURES_BEFORE_BLAME)
        return;
    while (blame_for_links(job)) {
    }
    blame_for_vetoes(job);
}

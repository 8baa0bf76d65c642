/* Issues a quorum: draws its id and secret, and gives each process its view. */
#include "lighthouse/model.h"

#include "base/hash.h"

static void draw_secret(struct quorum_core *core, char secret[SECRET_SIZE]) {
    core->draws++;
    secret_derive(core->seed, &core->draws, sizeof core->draws, secret);
}

uint64_t draw_id(struct quorum_core *core) {
    char secret[SECRET_SIZE];
    draw_secret(core, secret);
    return hash_bytes(secret, SECRET_SIZE, 0) | 1;
}

/* The members as the processes of one rank see them: all of them, and those that have changed. Sending only
 * the changes is what keeps the bytes of a regroup from growing with the square of the replicas. */
struct roster {
    Wire__Member *members, **all, **changed;
    size_t changed_count;
    uint32_t *dropped;
    size_t dropped_count;
};

static bool is_unchanged(const struct replica *replica) {
    return replica->issued.quorum == replica->job->issued && replica->issued.id == replica->id &&
           !replica->idle && !replica->source;
}

static void fill_roster(const struct job *job, uint32_t rank, struct roster *roster) {
    uint32_t old = 0;
    roster->changed_count = roster->dropped_count = 0;
    FOR_EACH_MEMBER(job, replica) {
        Wire__Member *member = roster->all[replica->index] = &roster->members[replica->index];
        wire__member__init(member);
        member->id = replica->id;
        member->name = replica->name;
        member->addresses = replica->ranks[rank].hello->addresses;
        member->idle = replica->idle;
        member->source = replica->source ? replica->source->index + 1 : 0;
        member->place = replica->index;
        if (!is_unchanged(replica)) {
            roster->changed[roster->changed_count++] = member;
            continue;
        }
        while (old < replica->issued.index)
            roster->dropped[roster->dropped_count++] = old++;
        old++;
    }
    while (old < job->issued_size)
        roster->dropped[roster->dropped_count++] = old++;
}

static void enter_quorum(struct process *process, uint32_t size) {
    process->report->phase = WIRE__PHASE__PHASE_RUNNING;
    process->report->cause = WIRE__CAUSE__CAUSE_NONE;
    process->report->quorum = process->knows = process->replica->job->quorum;
    process->report->quorum_size = size;
    process->waiting_since_ms = 0;
}

static Wire__Quorum view_of(const struct process *process, Wire__Quorum quorum, const struct roster *roster) {
    const struct replica *replica = process->replica;
    quorum.self = replica->index;
    for (uint32_t rank = 0; rank < replica->rank_count; rank++)
        quorum.siblings[rank] = replica->ranks[rank].hello->addresses->across;
    if (process->knows && process->knows == replica->job->issued) {
        quorum.follows = process->knows;
        quorum.members = roster->changed;
        quorum.n_members = roster->changed_count;
        quorum.dropped = roster->dropped;
        quorum.n_dropped = roster->dropped_count;
    }
    return quorum;
}

void issue_quorum(struct job *job, void (*deliver)(struct process *, Wire__Quorum *, void *), void *context) {
    char secret[SECRET_SIZE];
    draw_secret(job->core, secret);
    Wire__Quorum quorum = WIRE__QUORUM__INIT;
    job->quorum = quorum.id = draw_id(job->core);
    job->broken = false;
    job->waiting_since_ms = 0;
    history_recover(&job->history, job_now(job));
    quorum.secret = secret;
    uint32_t size = 0;
    FOR_EACH_REPLICA(job, replica) {
        replica->member = replica->chosen;
        replica->index = replica->chosen ? size++ : 0;
    }
    struct roster roster = {checked(calloc(size + 1, sizeof(Wire__Member))),
                            checked(calloc(size + 1, sizeof(Wire__Member *))),
                            checked(calloc(size + 1, sizeof(Wire__Member *))),
                            .dropped = checked(calloc(job->issued_size + 1, sizeof(uint32_t)))};
    quorum.members = roster.all;
    quorum.n_members = size;
    quorum.n_siblings = job->settings->ranks;
    quorum.siblings = checked(calloc(quorum.n_siblings, sizeof *quorum.siblings));
    for (uint32_t rank = 0; rank < job->settings->ranks; rank++) {
        fill_roster(job, rank, &roster);
        FOR_EACH_MEMBER(job, replica) {
            Wire__Quorum view = view_of(&replica->ranks[rank], quorum, &roster);
            deliver(&replica->ranks[rank], &view, context);
            enter_quorum(&replica->ranks[rank], size);
        }
    }
    FOR_EACH_MEMBER(job, replica) {
        replica->issued.quorum = job->quorum;
        replica->issued.id = replica->id;
        replica->issued.index = replica->index;
    }
    job->issued = job->quorum;
    job->issued_size = size;
    free(quorum.siblings);
    free(roster.members);
    free(roster.all);
    free(roster.changed);
    free(roster.dropped);
}

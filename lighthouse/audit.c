/* Finds out whose state is wrong when the members' hashes differ. */
#include "lighthouse/model.h"

static uint64_t hash_of(const struct replica *replica, uint32_t rank) {
    return replica->ranks[rank].report->state_hash;
}

/* Hashes can be compared only if they are of the same tag. */
static bool is_comparable(const struct replica *a, const struct replica *b, uint32_t rank) {
    return hash_of(a, rank) && hash_of(b, rank) && tag_equal(a->ranks[rank].tag, b->ranks[rank].tag);
}

static void count_support(struct job *job, uint32_t rank) {
    FOR_EACH_MEMBER(job, replica) {
        replica->support = 0;
        FOR_EACH_MEMBER(job, other)
            replica->support +=
                is_comparable(replica, other, rank) && hash_of(other, rank) == hash_of(replica, rank);
    }
}

/* On a tie the oldest is believed: a fault that shows just after a heal is most likely the joiner's. */
static const struct replica *find_believed(const struct replica *replica, uint32_t rank) {
    const struct replica *best = NULL;
    FOR_EACH_MEMBER(replica->job, other) {
        if (is_comparable(replica, other, rank) &&
            (!best || other->support > best->support ||
             (other->support == best->support && other->born_ms < best->born_ms)))
            best = other;
    }
    return best;
}

static void audit_rank(struct replica *replica, uint32_t rank) {
    const struct replica *believed = find_believed(replica, rank);
    if (!believed || hash_of(believed, rank) == hash_of(replica, rank))
        return;
    char where[32] = "", text[TEXT_SIZE];
    if (replica->rank_count > 1)
        text_format(where, sizeof where, " in rank %u", rank);
    text_format(text, sizeof text, "the state of %s differs%s at step %" PRIu64 " from that of %s, %s",
                replica->name, where, replica->ranks[rank].tag.steps, believed->name,
                replica->support < believed->support
                    ? "which is with the majority"
                    : "which has run longest; there is no majority to say which is right");
    job_log(replica->job, EVENT_DIVERGENCE, "%s", text);
    warn(replica, text);
    replica->disowned = true;
}

static bool any_hashes_differ(const struct job *job, uint32_t rank) {
    uint64_t seen = 0;
    FOR_EACH_MEMBER(job, replica) {
        if (seen && hash_of(replica, rank) && hash_of(replica, rank) != seen)
            return true;
        seen = seen ? seen : hash_of(replica, rank);
    }
    return false;
}

const struct replica *audit_members(struct job *job) {
    for (uint32_t rank = 0; rank < job->settings->ranks; rank++) {
        if (!any_hashes_differ(job, rank))
            continue;
        count_support(job, rank);
        FOR_EACH_MEMBER(job, replica)
            audit_rank(replica, rank);
    }
    const struct replica *diverged = NULL;
    FOR_EACH_MEMBER(job, replica) {
        diverged = replica->disowned ? replica : diverged;
        if (replica->disowned && job->failures >= FAILURES_BEFORE_BLAME)
            bar(replica, "its state differs from the others' again");
        else if (replica->disowned)
            put_out(replica, "it must heal");
    }
    return diverged;
}

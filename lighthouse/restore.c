/* Brings in the durable store as one more holder. The lighthouse cannot see it, so a replica looks for us. */
#include "lighthouse/model.h"

static void take_answer(struct replica *replica) {
    bool searched = true;
    FOR_EACH_RANK(replica, process)
        searched &= process->report->searched_store;
    if (searched)
        replica->store = STORE_SEARCHED;
}

static void ask(struct replica *replica, struct tag best) {
    Wire__Tag tag = tag_to_wire(best);
    Wire__Start start = WIRE__START__INIT;
    start.restore = true;
    start.tag = &tag;
    start.disown = replica->disowned;
    replica->disowned = false;
    FOR_EACH_RANK(replica, process) {
        send_order(replica->job->core, process->stream, &(Wire__Order)WIRE_ORDER(START, start, &start));
        process->report->attempts++;
        process->report->phase = WIRE__PHASE__PHASE_BUSY;
    }
    replica->store = STORE_ASKED;
    replica->member = true; /* So that it is waited for. */
}

const struct replica *search_store(struct job *job, struct tag best) {
    if (!job->settings->has_store)
        return NULL;
    struct replica *next = NULL;
    bool searched = false, unbroken = false;
    FOR_EACH_REPLICA(job, replica) {
        if (!replica->chosen)
            continue;
        if (replica->store == STORE_ASKED)
            take_answer(replica);
        searched |= replica->store == STORE_SEARCHED;
        unbroken |= replica->member && replica->store == STORE_UNASKED;
        if (replica->store != STORE_SEARCHED && (!next || replica->store == STORE_ASKED))
            next = replica;
    }
    bool may_be_behind = !unbroken || best.batches < job->newest.batches;
    /* Before a run starts from nothing every replica looks, in case one sees a folder that the others do not.
     */
    if (!next || !may_be_behind || (searched && best.steps))
        return NULL;
    ask(next, best);
    return next;
}

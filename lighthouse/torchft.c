/* The rules that stock torchft expects of a lighthouse. Its replicas ask for a quorum before every step and
 * work out the rest themselves, so they share with Convoy's jobs only the clock, the history and the status.
 */
#include "lighthouse/model.h"

#include "torchft.pb-c.h"

enum {
    GUEST_LIMIT = 4096,
    REQUEST_LIMIT = 4 * KIB,
    ID_SIZE = 256,
    FORGET_MS = 10 * 60 * 1000,
    /* Clients beat every 100 ms, over a new connection if they have to. So one whose connection has closed
     * and that has been quiet for this long has crashed. One that is only slow keeps its connection, and the
     * whole timeout. */
    QUIET_MS = 250,
    PROBE_MS = 50,
};

struct guest {
    Torchft__Ask *ask; /* Its last, or NULL. */
    void *call;        /* While it waits for a quorum. */
    uint64_t connection, heard_ms, asked_ms, probed_ms;
    uint64_t step_ms; /* From the last quorum until it asked again. */
    bool live, previous, beats, chosen;
    UT_hash_handle hh;
    char id[ID_SIZE];
};

struct torchft {
    struct job job;
    struct torchft_settings settings;
    struct guest *guests;
    bool sorted;
    size_t asking, live, previous;
    int64_t quorum_id;
    uint64_t issued_ms, unix_us, unix_read_ms;
};

#define FOR_EACH_GUEST(torchft, each) for (struct guest *each = (torchft)->guests; each; each = each->hh.next)

void quorum_serve_torchft(struct quorum_core *core, const struct torchft_settings *settings) {
    core->torchft = checked(calloc(1, sizeof *core->torchft));
    core->torchft->settings = *settings;
    core->torchft->job.core = core;
    TEXT_COPY(core->torchft->job.name, TORCHFT_JOB);
}

static void forget(struct torchft *torchft, struct guest *guest) {
    HASH_DEL(torchft->guests, guest);
    wire_free(guest->ask);
    free(guest);
}

void torchft_destroy(struct torchft *torchft) {
    if (!torchft)
        return;
    while (torchft->guests)
        forget(torchft, torchft->guests); /* NOLINT(clang-analyzer-unix.Malloc): the head has moved on */
    history_free(&torchft->job.history);
    free(torchft);
}

static struct guest *find(const struct torchft *torchft, const char *id) {
    struct guest *guest = NULL;
    HASH_FIND_STR(torchft->guests, id, guest);
    return guest;
}

static void turn_down(struct torchft *torchft, void *call, const char *why) {
    add_action(torchft->job.core,
               (struct quorum_action){ACTION_REFUSE, call, .packet.data = checked(strdup(why))});
}

static void end_call(struct torchft *torchft, struct guest *guest, const char *why) {
    if (!guest->call)
        return;
    turn_down(torchft, guest->call, why);
    guest->call = NULL;
    torchft->asking--;
}

static void lose(struct torchft *torchft, struct guest *guest, const char *why) {
    guest->live = false;
    torchft->live--;
    torchft->job.dirty = true;
    if (guest->previous) {
        history_fail(&torchft->job.history, guest->heard_ms);
        job_log(&torchft->job, EVENT_FAILURE, "%s is out: %s", guest->id, why);
    }
}

/* Returns NULL after turning the call down. */
static struct guest *hear(struct torchft *torchft, const struct torchft_call *call, const char *id) {
    struct guest *guest = find(torchft, id);
    if (!guest && (!text_is_name(id, ID_SIZE) || HASH_COUNT(torchft->guests) >= GUEST_LIMIT)) {
        turn_down(torchft, call->call,
                  text_is_name(id, ID_SIZE) ? "the lighthouse has reached the limit of 4,096 replica ids"
                                            : "a replica id must be 1 to 255 bytes of printable UTF-8");
        return NULL;
    }
    if (!guest) {
        guest = checked(calloc(1, sizeof *guest));
        TEXT_COPY(guest->id, id);
        HASH_ADD_STR(torchft->guests, id, guest);
        torchft->sorted = false;
    }
    torchft->live += !guest->live;
    torchft->job.dirty |= !guest->live;
    guest->live = true;
    guest->heard_ms = job_now(&torchft->job);
    guest->beats |= call->method == TORCHFT_HEARTBEAT;
    if (call->method == TORCHFT_HEARTBEAT || !guest->beats)
        guest->connection = call->connection;
    return guest;
}

static void take_heartbeat(struct torchft *torchft, const struct torchft_call *call) {
    Torchft__Text *id = torchft__text__unpack(NULL, call->size, call->data);
    if (hear(torchft, call, id ? id->text : ""))
        add_action(torchft->job.core,
                   (struct quorum_action){ACTION_REPLY, call->call, .packet.data = checked(malloc(1))});
    wire_free(id);
}

static void take_ask(struct torchft *torchft, const struct torchft_call *call) {
    Torchft__Ask *ask = torchft__ask__unpack(NULL, call->size, call->data);
    struct guest *guest = ask && ask->requester ? hear(torchft, call, ask->requester->replica_id) : NULL;
    if (!ask || !ask->requester)
        turn_down(torchft, call->call, "missing requester");
    wire_free(guest ? guest->ask : ask);
    if (!guest)
        return;
    end_call(torchft, guest, "this replica has asked again");
    guest->ask = ask;
    guest->call = call->call;
    guest->asked_ms = guest->heard_ms;
    guest->step_ms = guest->previous ? guest->asked_ms - torchft->issued_ms : 0;
    torchft->asking++;
    torchft->job.dirty = true;
}

void quorum_torchft_call(struct quorum_core *core, uint64_t now_ms, const struct torchft_call *call) {
    set_clock(core, now_ms);
    core->torchft->unix_us = call->unix_us;
    core->torchft->unix_read_ms = core->now_ms;
    if (call->size > REQUEST_LIMIT)
        turn_down(core->torchft, call->call, "a request may have at most 4 KiB");
    else
        (call->method == TORCHFT_QUORUM ? take_ask : take_heartbeat)(core->torchft, call);
}

void quorum_torchft_hangup(struct quorum_core *core, uint64_t connection) {
    FOR_EACH_GUEST(core->torchft, guest) {
        if (guest->live && guest->connection == connection && core->now_ms - guest->heard_ms >= QUIET_MS)
            lose(core->torchft, guest, "its connection closed");
    }
}

static void watch_guests(struct torchft *torchft) {
    uint64_t now = job_now(&torchft->job);
    for (struct guest *guest = torchft->guests, *next = NULL; guest; guest = next) {
        next = guest->hh.next;
        uint64_t quiet_ms = now - guest->heard_ms;
        if (guest->live && quiet_ms >= torchft->settings.heartbeat_timeout_ms) {
            lose(torchft, guest, "its heartbeats stopped");
        } else if (guest->live && guest->connection && quiet_ms >= QUIET_MS &&
                   now - guest->probed_ms >= MAX(PROBE_MS, quiet_ms / 4)) {
            guest->probed_ms = now;
            add_action(torchft->job.core,
                       (struct quorum_action){ACTION_PROBE, .connection = guest->connection});
        } else if (!guest->live && !guest->previous &&
                   (quiet_ms > FORGET_MS || HASH_COUNT(torchft->guests) > GUEST_LIMIT / 2)) {
            end_call(torchft, guest, "this replica's heartbeats stopped");
            forget(torchft, guest);
        }
    }
}

static int compare_ids(const struct guest *a, const struct guest *b) {
    return strcmp(a->id, b->id);
}

/* Clients use the id as a prefix in their store. Counting on from the time keeps a restart from using one
 * again. */
static void number_quorum(struct torchft *torchft, const Torchft__Quorum *quorum, bool changed, bool failed) {
    if (changed || failed)
        torchft->quorum_id = torchft->quorum_id ? torchft->quorum_id + 1 : (int64_t)torchft->unix_us;
    if (failed)
        job_log(&torchft->job, EVENT_DISCARD, "step %" PRIu64 " did not commit", torchft->job.newest.steps);
    if (changed)
        job_log(&torchft->job, EVENT_QUORUM, "step %" PRIu64 " starts with %zu replicas",
                torchft->job.newest.steps, quorum->n_participants);
}

static void issue(struct torchft *torchft) {
    struct job *job = &torchft->job;
    if (!torchft->sorted)
        HASH_SORT(torchft->guests, compare_ids);
    torchft->sorted = true;
    uint64_t unix_us = torchft->unix_us + 1000 * (job_now(job) - torchft->unix_read_ms);
    Torchft__Time created = {PROTOBUF_C_MESSAGE_INIT(&torchft__time__descriptor),
                             (int64_t)(unix_us / 1000000), (int32_t)(unix_us % 1000000 * 1000)};
    Torchft__Quorum quorum = TORCHFT__QUORUM__INIT;
    quorum.created = &created;
    quorum.participants = checked(calloc(torchft->asking, sizeof(Torchft__Member *)));
    bool changed = false, failed = false;
    job->newest.steps = 0;
    FOR_EACH_GUEST(torchft, guest) {
        changed |= guest->chosen != guest->previous;
        if (guest->chosen && !guest->previous && torchft->quorum_id)
            job_log(job, EVENT_JOIN, "%s joins", guest->id);
        guest->previous = guest->chosen;
        if (!guest->chosen)
            continue;
        Torchft__Member *member = quorum.participants[quorum.n_participants++] = guest->ask->requester;
        failed |= member->commit_failures > 0;
        job->newest.steps = MAX(job->newest.steps, (uint64_t)MAX(member->step, 0));
    }
    number_quorum(torchft, &quorum, changed, failed);
    quorum.quorum_id = torchft->quorum_id;
    struct packet packet =
        wire_pack(&(&(Torchft__Reply){PROTOBUF_C_MESSAGE_INIT(&torchft__reply__descriptor), &quorum})->base);
    checked(packet.data);
    FOR_EACH_GUEST(torchft, guest) {
        if (!guest->chosen)
            continue;
        add_action(job->core, (struct quorum_action){ACTION_REPLY, guest->call, packet});
        packet.data = guest->call = NULL;
    }
    torchft->asking -= torchft->previous = quorum.n_participants;
    torchft->issued_ms = job_now(job);
    history_recover(&job->history, job_now(job));
    free(quorum.participants);
    free(packet.data);
}

/* Writes what it waits for, if anything. */
static void try_to_issue(struct torchft *torchft, char reason[TEXT_SIZE]) {
    size_t asking = 0, previous = 0;
    uint64_t first_ms = UINT64_MAX;
    bool shrink_only = false;
    const struct guest *straggler = NULL;
    FOR_EACH_GUEST(torchft, guest) {
        guest->chosen =
            guest->live && guest->call; /* NOLINT(clang-analyzer-unix.Malloc): it misreads HASH_DEL */
        straggler = guest->live && !guest->call && !straggler ? guest : straggler;
        asking += guest->chosen;
        previous += guest->chosen && guest->previous;
        first_ms = guest->chosen ? MIN(first_ms, guest->asked_ms) : first_ms;
        shrink_only |= guest->chosen && guest->ask->requester->shrink_only && torchft->previous;
    }
    bool is_fast = previous && previous == torchft->previous;
    if (!asking)
        return;
    if (!is_fast && straggler &&
        (asking <= torchft->live / 2 ||
         job_now(&torchft->job) - first_ms < torchft->settings.join_timeout_ms)) {
        text_format(reason, TEXT_SIZE, "%s to ask for a quorum; %zu of %zu have", straggler->id, asking,
                    torchft->live);
    } else if (!is_fast && asking < torchft->settings.min_replicas) {
        text_format(reason, TEXT_SIZE, "%" PRIu64 " replicas; %zu %s here", torchft->settings.min_replicas,
                    asking, asking == 1 ? "is" : "are");
    } else {
        /* If none of the last quorum is left to shrink, waiting for them would never end. */
        FOR_EACH_GUEST(torchft, guest)
            guest->chosen &= guest->previous || !shrink_only || !previous;
        issue(torchft);
    }
}

void torchft_decide(struct torchft *torchft, bool tick) {
    struct job *job = &torchft->job;
    if (tick)
        watch_guests(torchft);
    /* Between ticks only a count is looked at, so that a round takes time in proportion to the replicas. */
    if (!tick && (!job->dirty ||
                  torchft->asking < MIN(torchft->live, torchft->previous ? torchft->previous : SIZE_MAX)))
        return;
    char reason[TEXT_SIZE] = "";
    job->dirty = false;
    try_to_issue(torchft, reason);
    job_explain_wait(job, reason);
    history_sample(&job->history, job_now(job), job->newest.steps);
}

bool torchft_has(const struct torchft *torchft, const char *name) {
    const struct guest *guest = torchft ? find(torchft, name) : NULL;
    return guest && guest->live;
}

/* Only the port is taken from what the guest says, so it cannot aim the lighthouse at another host. */
void torchft_kill(struct torchft *torchft, const char *name, char problem[TEXT_SIZE]) {
    const struct guest *guest = find(torchft, name);
    const char *colon = guest->ask ? strrchr(guest->ask->requester->address, ':') : NULL;
    uint64_t port = 0;
    if (!colon || !text_to_number(colon + 1, &port) || port > UINT16_MAX || !guest->connection) {
        text_format(problem, TEXT_SIZE, "%s has not said where it listens", name);
        return;
    }
    Torchft__Text text = {PROTOBUF_C_MESSAGE_INIT(&torchft__text__descriptor),
                          "an operator killed this replica"};
    add_action(torchft->job.core, (struct quorum_action){ACTION_KILL, .packet = wire_pack(&text.base),
                                                         .connection = guest->connection, (uint16_t)port});
}

json_t *torchft_describe(const struct torchft *torchft) {
    const struct job *job = &torchft->job;
    json_t *replicas = json_array();
    FOR_EACH_GUEST(torchft, guest) {
        const Torchft__Member *member = guest->ask ? guest->ask->requester : NULL;
        uint64_t step = member ? (uint64_t)MAX(member->step, 0) : 0;
        const char *state = !guest->live               ? "gone"
                            : !guest->previous         ? "joining"
                            : step < job->newest.steps ? "healing"
                                                       : "training";
        json_array_append_new(replicas, replica_describe(guest->id, state, step,
                                                         member ? MIN(member->world_size, INT32_MAX) : 0,
                                                         job_now(job) - guest->heard_ms,
                                                         guest->live ? guest->step_ms : 0));
    }
    const char *state = !torchft->live                            ? "empty"
                        : job->waiting_told || !torchft->previous ? "waiting"
                                                                  : "training";
    return job_describe(job, state, torchft->settings.min_replicas, replicas);
}

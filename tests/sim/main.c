/* Usage: simulate FIRST_SEED COUNT. With a COUNT of 1 it prints what happens. */
#include "tests/sim/sim.h"

enum { FAULTY_MS = 1200, PATIENCE_MS = 20000 };

void trace(const struct world *world, const char *format, ...) {
    va_list arguments;
    char text[TEXT_SIZE];
    if (!world->verbose)
        return;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    printf("%5" PRIu64 " %s\n", world->now, text);
}

void violation(const struct world *world, const char *format, ...) {
    va_list arguments;
    char text[TEXT_SIZE];
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    printf("seed %" PRIu64 ", at %" PRIu64 " ms: violation: %s\n", world->seed, world->now, text);
    fflush(stdout);
    _Exit(1);
}

static void cut(struct world *world, int a, int b, uint64_t until) {
    if (a != b)
        world->cut_until[a][b] = world->cut_until[b][a] = until;
}

static void split(struct world *world, uint64_t until) {
    uint64_t sides = below(world, 1U << (REPLICAS + 1));
    for (int a = 0; a <= REPLICAS; a++)
        for (int b = 0; b < a; b++)
            if ((sides >> a ^ sides >> b) & 1)
                cut(world, a, b, until);
}

static void inject_fault(struct world *world) {
    static const char *const names[] = {"kill",
                                        "freeze",
                                        "spin",
                                        "split",
                                        "cut",
                                        "leave",
                                        "link reset",
                                        "stream reset",
                                        "bit flip",
                                        "lighthouse crash",
                                        "lighthouse pause"};
    int replica = (int)below(world, (uint64_t)world->replica_count);
    struct process *process = world->processes[replica][below(world, world->settings.ranks)];
    uint64_t until = world->now + 1 + below(world, one_in(world, 3) ? 800 : 150);
    uint64_t kind = world->crashes_only || one_in(world, 6) ? 0 : below(world, LENGTH(names));
    if (!process || !process->alive)
        return;
    trace(world, "FAULT %s, %c%d, until %" PRIu64, names[kind], 'a' + replica, process->rank, until);
    world->tally->faults++;
    if (kind == 0)
        process_kill(process);
    if (kind == 1)
        process->frozen_until = until;
    if (kind == 2)
        process->spinning_until = until;
    if (kind == 3)
        split(world, until);
    if (kind == 4)
        cut(world, replica, (int)below(world, REPLICAS + 1), until);
    process->leaving |= kind == 5;
    process->engine.link_reset |= kind == 6;
    if (kind == 7 && process->stream)
        stream_reset(world, process->stream);
    process->model.flipped |= kind == 8;
    if (kind == 9)
        lighthouse_crash(world);
    if (kind >= 9)
        world->lighthouse_back_at = until;
}

/* Only its launcher can tell that a rank died before the lighthouse had heard of it. */
static void kill_if_never_met(struct process *process) {
    const struct world *world = process->world;
    for (uint32_t rank = 0; !process->core.family && rank < world->settings.ranks; rank++)
        if (!world->processes[process->replica][rank]->alive && world->now % 500 == 0)
            process_kill(process);
}

/* Like a launcher: once all ranks have exited, it starts them again unless the run is over for them. */
static void supervise(struct world *world, int replica) {
    struct process **ranks = world->processes[replica];
    /* To the lighthouse, a name that first turns up after the end would be the start of a new run. */
    uint32_t over = world->anyone_finished && !world->known[replica];
    for (uint32_t rank = 0; over && ranks[0] && rank < world->settings.ranks; rank++)
        process_kill(ranks[rank]);
    for (uint32_t rank = 0; ranks[0] && rank < world->settings.ranks; rank++) {
        convoy_status end = ranks[rank]->core.end;
        if (ranks[rank]->alive) {
            kill_if_never_met(ranks[rank]);
            return;
        }
        if (end == CONVOY_FINISHED && ranks[rank]->core.tag.steps != world->settings.steps)
            violation(world, "%c finished at the wrong step", 'a' + replica);
        world->anyone_finished |= end == CONVOY_FINISHED;
        world->tally->late += end == CONVOY_LATE;
        over += end == CONVOY_FINISHED || end == CONVOY_LATE;
    }
    if (ranks[0]) {
        world->done[replica] = over > 0;
        world->restart_at[replica] = world->now + 1 + below(world, 100);
    }
    for (uint32_t rank = 0; rank < world->settings.ranks; rank++) {
        if (ranks[rank])
            process_destroy(ranks[rank]);
        bool starts = !world->done[replica] && world->now >= world->restart_at[replica];
        ranks[rank] = starts ? process_create(world, replica, (int)rank) : NULL;
    }
}

static void choose_job(struct world *world) {
    Wire__Settings *settings = &world->settings;
    wire__settings__init(settings);
    world->replica_count = 2 + (int)below(world, REPLICAS - 1);
    world->crashes_only = one_in(world, 5);
    world->in_place = one_in(world, 5);
    world->reads = one_in(world, 2);
    settings->backend = "socket";
    settings->has_store = one_in(world, 2);
    settings->steps = 20 + below(world, 100);
    settings->ranks = one_in(world, 2) ? 1 : 1 + (uint32_t)below(world, RANKS);
    settings->batches_per_step = one_in(world, 4) ? 1 + (uint32_t)below(world, 8) : 0;
    settings->min_replicas =
        one_in(world, 2) ? 1 : 1 + (uint32_t)below(world, (uint64_t)world->replica_count);
    settings->max_replicas = one_in(world, 4) ? settings->min_replicas + (uint32_t)below(world, 2) : 0;
    settings->heartbeat_timeout_ms = HEARTBEAT_TIMEOUT;
    settings->stall_timeout_ms = STALL_TIMEOUT;
}

/* A lighthouse keeps nothing on disk, so one that never heard of the end cannot tell the stragglers. */
static bool end_went_unheard(const struct world *world) {
    json_t *described = quorum_status(world->lighthouse, "");
    char *status = json_dumps(described, 0);
    json_decref(described);
    bool heard = strstr(status, "\"protocol\": \"convoy\", \"state\": \"finished\"") != NULL;
    trace(world, "%s", status);
    free(status);
    return world->anyone_finished && !heard;
}

static bool all_done(const struct world *world) {
    return !memchr(world->done, false, (size_t)world->replica_count);
}

static void run(struct world *world) {
    choose_job(world);
    trace(world, "%d replicas of %u ranks, at least %u, %" PRIu64 " steps", world->replica_count,
          world->settings.ranks, world->settings.min_replicas, world->settings.steps);
    uint64_t calm = 10 + below(world, 150);
    for (world->now = 1; !all_done(world); world->now++) {
        world->faulty = world->now < FAULTY_MS;
        /* Faults come in clusters, so that they hit the regroups of earlier ones. */
        if (world->faulty && one_in(world, world->now < world->fault_ms + 10 ? 15 : calm)) {
            world->fault_ms = world->now;
            inject_fault(world);
        }
        for (int replica = 0; replica < world->replica_count; replica++)
            supervise(world, replica);
        FOR_EACH_PROCESS(world, process)
            process_tick(process);
        network_tick(world);
        if (world->now > 2 * FAULTY_MS && world->now % FAULTY_MS == 0 && end_went_unheard(world))
            break;
        if (world->now > PATIENCE_MS)
            violation(world, "the run did not finish once the faults had stopped");
    }
    FOR_EACH_PROCESS(world, process)
        process_destroy(process);
    network_free(world);
    promises_free(world);
}

int main(int count, char **arguments) {
    uint64_t first = 0, seeds = 0;
    if (count != 3 || !text_to_number(arguments[1], &first) || !text_to_number(arguments[2], &seeds)) {
        fputs("usage: simulate FIRST_SEED COUNT\n", stderr);
        return 2;
    }
    struct tally tally = {0};
    for (uint64_t seed = first; seed < first + seeds; seed++)
        run(&(struct world){.seed = seed, .random = mix(seed), .verbose = seeds == 1, .tally = &tally});
    printf("%" PRIu64 " seeds passed, with %" PRIu64 " faults and %" PRIu64 " fall backs.\n", seeds,
           tally.faults, tally.fall_backs);
    printf("Over all processes: %" PRIu64 " commits (%" PRIu64 " by verdict), %" PRIu64 " replays, %" PRIu64
           " discards, %" PRIu64 " heals, %" PRIu64 " restores, %" PRIu64 " audits failed, %" PRIu64
           " late.\n",
           tally.commits, tally.commits_by_verdict, tally.replays, tally.discards, tally.heals,
           tally.restores, tally.disowned, tally.late);
    return 0;
}

#include "base/team.h"

#include "base/alloc.h"
#include "base/thread.h"
#include <sched.h>
#include <stdatomic.h>

enum { THREAD_LIMIT = 8, BYTES_PER_THREAD = 8 * MIB };

struct team {
    const struct team_task *task;
    atomic_size_t next;
    atomic_bool failed;
    struct error *error; /* Written by the thread that sets `failed`. */
};

bool team_has_failed(const struct team *team) {
    return atomic_load(&team->failed);
}

bool team_take(struct team *team, size_t *first, size_t *end) {
    const struct team_task *task = team->task;
    *first = atomic_fetch_add(&team->next, task->pieces_per_turn);
    *end = MIN(task->pieces, *first + task->pieces_per_turn);
    return *first < *end && !team_has_failed(team);
}

static void *run_member(void *argument) {
    struct team *team = argument;
    struct error error;
    if (team->task->work(team, team->task->context, &error) && !atomic_exchange(&team->failed, true))
        *team->error = error;
    return NULL;
}

convoy_status team_run(const struct team_task *task, struct error *error) {
    struct team team = {task, .error = error};
    cpu_set_t allowed;
    size_t wanted = MIN(THREAD_LIMIT, task->bytes / BYTES_PER_THREAD);
    if (wanted > 1 && !sched_getaffinity(0, sizeof allowed, &allowed))
        wanted = MIN(wanted, (size_t)CPU_COUNT(&allowed));
    /* If a helper cannot start, the others take its turns. */
    pthread_t helpers[THREAD_LIMIT];
    size_t started = 0;
    for (struct error ignored; started + 1 < wanted &&
                               !thread_start(&helpers[started], "convoy-team", run_member, &team, &ignored);)
        started++;
    run_member(&team);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
    return team_has_failed(&team) ? error->status : CONVOY_OK;
}

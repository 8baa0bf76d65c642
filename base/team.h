/* Shares numbered pieces of work among threads, and keeps the first error. */
#ifndef BASE_TEAM_H
#define BASE_TEAM_H

#include "base/error.h"

struct team;

struct team_task {
    size_t pieces, pieces_per_turn;
    size_t bytes; /* That all pieces move, which decides how many threads are worth it. */
    /* Runs once on each thread, the caller's among them, and takes turns until there are none. */
    convoy_status (*work)(struct team *team, void *context, struct error *error);
    void *context;
};

convoy_status team_run(const struct team_task *task, struct error *error);

/* Hands out the pieces from `first` to before `end`. False once all are taken, or a thread has failed. */
bool team_take(struct team *team, size_t *first, size_t *end);
bool team_has_failed(const struct team *team);

#endif

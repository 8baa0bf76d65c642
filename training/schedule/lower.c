/* Lowers a schedule to exactly what PyTorch would, in time that grows with its length and not with the
 * square. */
#include "training/schedule/schedule.h"

#include "base/bounds.h"
#include <assert.h>
#include <stdlib.h>

enum { USUAL_ACTIVE_STAGES = 3 };

/* A rank's stages in the order of their next use. The first few of them are the ones to have unsharded. */
struct window {
    const struct row *row;
    uint32_t *following; /* By action: the next one of its stage, or the row's count. */
    uint32_t next_use[MAX_STAGES], backwards[MAX_STAGES];
    uint16_t order[MAX_STAGES], active[MAX_STAGES]; /* The active are in rising order. */
    uint32_t stage_count, active_count;
    bool wanted[MAX_STAGES];
};

static void open_window(struct window *window, const convoy_schedule *compute, const struct row *row) {
    window->row = row;
    window->stage_count = window->active_count = 0;
    for (uint32_t stage = 0; stage < compute->shape.stages; stage++)
        window->next_use[stage] = (uint32_t)row->count;
    for (uint32_t i = (uint32_t)row->count; i-- > 0;) {
        window->following[i] = window->next_use[row->actions[i].stage];
        window->next_use[row->actions[i].stage] = i;
    }
    for (uint32_t i = 0; i < row->count; i++)
        if (window->next_use[row->actions[i].stage] == i)
            window->order[window->stage_count++] = row->actions[i].stage;
}

/* The action is of the first stage in the order. */
static void pass_action(struct window *window, uint32_t index) {
    uint16_t stage = window->order[0];
    uint32_t next = window->next_use[stage] = window->following[index], place = 0;
    for (; place + 1 < window->stage_count && window->next_use[window->order[place + 1]] < next; place++)
        window->order[place] = window->order[place + 1];
    window->order[place] = stage;
    window->stage_count -= next == window->row->count;
}

static void adjust(struct window *window, uint32_t limit, convoy_schedule *lowered, struct row *out) {
    uint32_t size = MIN(limit, window->stage_count), kept = 0;
    if (size < window->stage_count) { /* A compound is taken whole. */
        uint32_t last = window->next_use[window->order[size - 1]];
        size += window->row->actions[last].with_next && window->next_use[window->order[size]] == last + 1;
    }
    for (uint32_t i = 0; i < size; i++)
        window->wanted[window->order[i]] = true;
    for (uint32_t i = 0; i < window->active_count; i++) {
        uint16_t stage = window->active[i];
        if (window->wanted[stage])
            window->active[kept++] = stage;
        else
            schedule_append(lowered, out, (struct action){DO_RESHARD, .stage = stage});
        window->wanted[stage] = false;
    }
    for (uint32_t i = 0; i < size; i++) {
        uint16_t stage = window->order[i];
        if (!window->wanted[stage])
            continue;
        window->wanted[stage] = false;
        schedule_append(lowered, out, (struct action){DO_UNSHARD, .stage = stage});
        uint32_t place = kept++;
        for (; place && window->active[place - 1] > stage; place--)
            window->active[place] = window->active[place - 1];
        window->active[place] = stage;
    }
    window->active_count = kept;
}

/* UNSHARD, RESHARD and REDUCE_GRAD. */
static void add_sharding(struct window *window, uint32_t limit, convoy_schedule *lowered, struct row *out) {
    const struct action *actions = window->row->actions;
    for (uint32_t first = 0, end = 0; first < window->row->count; first = end) {
        end = first + 1 + actions[first].with_next;
        adjust(window, limit, lowered, out);
        for (uint32_t i = first; i < end; i++) {
            schedule_append(lowered, out, actions[i]);
            pass_action(window, i);
        }
        for (uint32_t i = first; i < end; i++)
            if ((actions[i].deed == DO_B || actions[i].deed == DO_W) &&
                ++window->backwards[actions[i].stage] == lowered->shape.microbatches)
                schedule_append(lowered, out, (struct action){DO_REDUCE_GRAD, .stage = actions[i].stage});
    }
    adjust(window, limit, lowered, out);
}

/* `given` has two bits for each pair: its input is there, and its output's gradient is. */
static bool is_ready(const convoy_schedule *lowered, const uint8_t *given, struct action action) {
    return neighbour_of(lowered, action, false) < 0 ||
           given[pair_of(lowered, action.stage, action.microbatch)] >> (action.deed != DO_F) & 1;
}

static void hand_on(convoy_schedule *lowered, uint8_t *given, struct action action) {
    int taker = neighbour_of(lowered, action, true);
    if (taker < 0)
        return;
    bool forward = action.deed == DO_F;
    given[pair_of(lowered, (uint32_t)taker, action.microbatch)] |= forward ? 1 : 2;
    if (!is_remote(lowered, action, taker))
        return;
    schedule_append(lowered, &lowered->rows[lowered->rank_of[action.stage]],
                    (struct action){forward ? DO_SEND_F : DO_SEND_B, false, action.stage, action.microbatch});
    schedule_append(
        lowered, &lowered->rows[lowered->rank_of[taker]],
        (struct action){forward ? DO_RECV_F : DO_RECV_B, false, (uint16_t)taker, action.microbatch});
}

/* Sweeps over the ranks, taking one action from each that can go on. */
static void add_transfers(convoy_schedule *lowered, const struct row *pending, uint8_t *given) {
    size_t taken[MAX_RANKS] = {0};
    for (bool moved = true; moved;) {
        moved = false;
        for (uint32_t rank = 0; rank < lowered->shape.ranks; rank++) {
            const struct row *row = &pending[rank];
            const struct action *first = row->actions + taken[rank];
            if (taken[rank] == row->count || !is_ready(lowered, given, *first) ||
                !is_ready(lowered, given, first[first->with_next]))
                continue;
            for (int part = 0; part <= first->with_next; part++)
                schedule_append(lowered, &lowered->rows[rank], first[part]);
            for (int part = 0; part <= first->with_next; part++)
                hand_on(lowered, given, first[part]);
            taken[rank] += 1 + first->with_next;
            moved = true;
        }
    }
    for (uint32_t rank = 0; rank < lowered->shape.ranks; rank++)
        assert(taken[rank] == pending[rank].count); /* No schedule with a deadlock gets here. */
}

convoy_status convoy_schedule_lower(const convoy_schedule *compute, uint32_t max_active_stages,
                                    convoy_schedule **created) {
    if (schedule_create(created))
        return CONVOY_SYSTEM;
    convoy_schedule *lowered = *created;
    if (!compute || compute->error.status)
        return fail(&lowered->error, compute ? compute->error.status : CONVOY_SYSTEM, "%s",
                    convoy_schedule_error(compute));
    if (compute->shape.is_lowered)
        return fail(&lowered->error, CONVOY_INVALID,
                    "the schedule is lowered already: it has actions other than F, B, I and W");
    *lowered = (convoy_schedule){compute->shape, lowered->rows};
    lowered->shape.is_lowered = true;
    size_t longest = 1;
    for (uint32_t stage = 0; stage < compute->shape.stages; stage++)
        longest = MAX(longest, compute->rows[lowered->rank_of[stage] = compute->rank_of[stage]].count);
    struct window *window = calloc(1, sizeof *window);
    uint32_t *following = calloc(longest, sizeof *following);
    struct row *pending = calloc(compute->shape.ranks + 1, sizeof *pending);
    uint8_t *given = calloc(pair_of(compute, compute->shape.stages, 1), 1);
    lowered->out_of_memory = !window || !following || !pending || !given;
    for (uint32_t rank = 0; !lowered->out_of_memory && rank < compute->shape.ranks; rank++) {
        window->following = following;
        open_window(window, compute, &compute->rows[rank]);
        add_sharding(window, max_active_stages ? max_active_stages : USUAL_ACTIVE_STAGES, lowered,
                     &pending[rank]);
    }
    if (!lowered->out_of_memory)
        add_transfers(lowered, pending, given);
    for (uint32_t rank = 0; pending && rank < compute->shape.ranks; rank++)
        free(pending[rank].actions);
    free(window);
    free(following);
    free(pending);
    free(given);
    return schedule_status(lowered);
}

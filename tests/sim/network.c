/* Streams keep their order but are delayed, held up by partitions, and cut with letters still in them. */
#include "tests/sim/sim.h"

#include <utlist.h>

enum { GRACE = 50 };

static void post(struct letter **queue, struct packet packet) {
    struct letter *letter = calloc(1, sizeof *letter);
    letter->packet = packet;
    DL_APPEND(*queue, letter);
}

static struct packet take(struct letter **queue, struct letter *letter) {
    struct packet packet = letter->packet;
    DL_DELETE(*queue, letter);
    free(letter);
    return packet;
}

static void lose_tail(struct world *world, struct letter **queue) {
    while (*queue && one_in(world, 2))
        free(take(queue, (*queue)->prev).data);
}

void stream_open(struct process *process) {
    struct world *world = process->world;
    if (!world->lighthouse || is_cut(world, process->replica, REPLICAS))
        return;
    struct stream *stream = process->stream = calloc(1, sizeof *stream);
    *stream = (struct stream){process, process->replica, .at_lighthouse = true};
    DL_APPEND(world->streams, stream);
}

void stream_send(struct process *process, const Wire__Request *request) {
    post(&process->stream->up, wire_pack(&request->base));
}

bool stream_receive(struct process *process, struct packet *packet) {
    struct stream *stream = process->stream;
    if (!stream->down || is_cut(process->world, process->replica, REPLICAS) || one_in(process->world, 3))
        return false;
    *packet = take(&stream->down, stream->down);
    return true;
}

void stream_close(struct process *process, bool lose_some) {
    if (!process->stream)
        return;
    if (lose_some)
        lose_tail(process->world, &process->stream->up);
    post(&process->stream->up, (struct packet){0});
    process->stream->process = NULL;
    process->stream = NULL;
}

void stream_reset(struct world *world, struct stream *stream) {
    lose_tail(world, &stream->up);
    lose_tail(world, &stream->down);
    post(&stream->up, (struct packet){0});
    post(&stream->down, (struct packet){0});
}

void lighthouse_crash(struct world *world) {
    quorum_destroy(world->lighthouse);
    world->lighthouse = NULL;
    memset(world->known, 0, sizeof world->known);
    for (struct stream *stream = world->streams; stream; stream = stream->next) {
        stream->at_lighthouse = false;
        stream_reset(world, stream);
    }
}

static void take_actions(struct world *world) {
    for (struct quorum_action action; quorum_next_action(world->lighthouse, &action);) {
        struct stream *stream = action.stream;
        if (action.kind == ACTION_LOG) {
            trace(world, "lighthouse: %s", (const char *)action.packet.data);
            if (strstr((const char *)action.packet.data, "falling back")) {
                world->promised_batches = 0;
                world->tally->fall_backs++;
            }
            free(action.packet.data);
            continue;
        }
        if (stream->refused || !stream->at_lighthouse)
            violation(world, "the lighthouse used a stream that is closed");
        if (action.kind == ACTION_SEND)
            check_order(world, &action.packet);
        world->known[stream->replica] = true;
        stream->refused = action.kind == ACTION_CLOSE;
        post(&stream->down, action.packet);
    }
}

static void deliver(struct world *world, struct stream *stream) {
    while (stream->at_lighthouse && stream->up && !is_cut(world, stream->replica, REPLICAS) &&
           !one_in(world, 3)) {
        struct packet packet = take(&stream->up, stream->up);
        stream->at_lighthouse = packet.data != NULL;
        if (!packet.data)
            quorum_closed(world->lighthouse, world->lighthouse_clock, stream);
        else if (!stream->refused && (world->known[stream->replica] || !world->anyone_finished))
            quorum_receive(world->lighthouse, world->lighthouse_clock, stream, packet.data, packet.size);
        free(packet.data);
        take_actions(world);
    }
}

static void stream_free(struct world *world, struct stream *stream) {
    while (stream->up)
        free(take(&stream->up, stream->up).data);
    while (stream->down)
        free(take(&stream->down, stream->down).data);
    DL_DELETE(world->streams, stream);
    free(stream);
}

void network_tick(struct world *world) {
    if (world->now < world->lighthouse_back_at)
        return;
    if (!world->lighthouse) {
        char seed[32];
        text_format(seed, sizeof seed, "%" PRIu64, below(world, UINT64_MAX));
        world->lighthouse = quorum_create(seed, GRACE);
        world->lighthouse_clock = world->promised_batches = 0;
    }
    world->lighthouse_clock++;
    for (struct stream *stream = world->streams, *next = NULL; stream; stream = next) {
        next = stream->next;
        deliver(world, stream);
        if (!stream->process && !stream->at_lighthouse)
            stream_free(world, stream);
    }
    quorum_decide(world->lighthouse, world->lighthouse_clock);
    take_actions(world);
}

void network_free(struct world *world) {
    quorum_destroy(world->lighthouse);
    while (world->streams)
        stream_free(world, world->streams);
}

/* Any requests on a few streams, closings and passing time, through the lighthouse's rules. */
#include "lighthouse/quorum.h"
#include "tests/fuzz/fuzz.h"
#include "torchft.pb-c.h"

enum { STREAMS = 8 };

static Wire__Quorum *last_quorums[STREAMS];

/* Whatever it is told, what it sends must be readable. */
static void take_actions(struct quorum_core *core, bool *refused) {
    for (struct quorum_action action; quorum_next_action(core, &action); free(action.packet.data)) {
        const char *problem = NULL;
        if (action.kind == ACTION_SEND)
            wire_free(wire_read_order(action.packet.data, action.packet.size,
                                      &last_quorums[(bool *)action.stream - refused], &problem));
        if (problem || (action.kind < ACTION_LOG && refused[(bool *)action.stream - refused]))
            abort();
        if (action.kind == ACTION_CLOSE)
            *(bool *)action.stream = true;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct input input = {data, size};
    struct quorum_core *core = quorum_create("seed", 0);
    bool refused[STREAMS] = {0};
    quorum_serve_torchft(core, &(struct torchft_settings){2, 1000, 500});
    for (uint64_t now = 0; input.left;) {
        uint8_t byte = take_byte(&input);
        bool *stream = &refused[byte % STREAMS];
        if (byte >= 224) {
            now += UINT64_C(1) << (byte % 20);
        } else if (byte >= 160 && byte < 200) {
            bool beats = byte % 3 == 0;
            struct packet packet =
                take_message(&input, beats ? &torchft__text__descriptor : &torchft__ask__descriptor);
            quorum_torchft_call(core, now,
                                &(struct torchft_call){stream, beats, byte % 4, packet.data, packet.size, 1});
            quorum_torchft_hangup(core, byte % 7);
            free(packet.data);
        } else if (byte >= 200 || *stream) {
            quorum_closed(core, now, stream);
            *stream = false;
        } else {
            struct packet packet = take_message(&input, &wire__request__descriptor);
            quorum_receive(core, now, stream, packet.data, packet.size);
            free(packet.data);
        }
        take_actions(core, refused);
        if (byte / STREAMS % 4 != 1)
            quorum_decide(core, now);
        take_actions(core, refused);
    }
    json_decref(quorum_status(core, ""));
    for (size_t i = 0; i < STREAMS; i++)
        wire_free(last_quorums[i]);
    memset(last_quorums, 0, sizeof last_quorums);
    quorum_destroy(core);
    return 0;
}

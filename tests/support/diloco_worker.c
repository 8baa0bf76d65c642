/* DiLoCo in three fragments, with a line of JSON for each inner step. Usage: diloco-worker [cuda] */
#include "base/clock.h"
#include "collectives/device/memory.h"
#include <convoy/convoy.h>
#include <inttypes.h>
#include <stdio.h>

enum { COUNT = 30001, PERIOD = 5 };

int main(int count, char **arguments) {
    static float host[COUNT];
    (void)arguments;
    struct error error;
    if (count > 1 && device_open(NULL, &error))
        return 2;
    convoy_parameter weights = {"weights", {.count = COUNT, .memory = count > 1}};
    weights.tensor.data = memory_allocate(&weights.tensor, sizeof host);
    convoy_manager *manager = NULL;
    convoy_diloco *diloco = NULL;
    convoy_diloco_options options = {sizeof options,        3 * PERIOD,  3,
                                     .sync_delay = 2,       .mix = 0.5F, .compression = CONVOY_COMPRESS_INT8,
                                     .error_feedback = true};
    convoy_open(NULL, &manager);
    convoy_diloco_create(manager, &weights, 1, &options, &diloco);
    for (convoy_inner_step step; convoy_diloco_next(diloco, &step) == CONVOY_OK;) {
        convoy_progress progress = {.size = sizeof progress};
        uint64_t hash = 0, ahead = 0;
        memory_copy(&weights.tensor, host, weights.tensor.data, sizeof host);
        convoy_state_hash(manager, &hash); /* It drains the stream too. */
        convoy_get_progress(manager, &progress);
        convoy_diloco_look_ahead(diloco, &ahead, 1);
        printf("{\"event\": \"commit\", \"time\": %.6f, \"step\": %" PRIu64 ", \"batch\": %" PRIu64
               ", \"ahead\": %" PRIu64 ", \"tag\": \"%s\", \"hash\": \"%" PRIx64
               "\", \"contributors\": %u, \"discarded\": %" PRIu64 ", \"weight\": %g}\n",
               (double)clock_us() / 1e6, step.index, step.batches[0], ahead, progress.tag, hash,
               progress.contributors, progress.discarded, host[COUNT - 1]);
        fflush(stdout);
        for (size_t i = 0; i < COUNT; i++) /* Toward a value from 0 to 6, which depends on the batch. */
            host[i] += 0.1F * ((float)((step.batches[0] + i) % 7) - host[i]);
        memory_copy(&weights.tensor, weights.tensor.data, host, sizeof host);
        clock_sleep_ms(3);
    }
    int status = convoy_close(manager);
    convoy_diloco_destroy(diloco);
    memory_free(&weights.tensor, weights.tensor.data, sizeof host);
    return status;
}

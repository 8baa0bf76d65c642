/* The whole loop on one screen: it learns that y = 3x. */
#include <convoy/convoy.h>
#include <stdio.h>

int main(void) {
    float weight = 0, gradient = 0, mean = 0;
    convoy_manager *manager = NULL;
    convoy_open(&(convoy_options){.size = sizeof(convoy_options), .steps = 200}, &manager);
    convoy_track(manager, "weight", &(convoy_tensor){&weight, 1, CONVOY_F32});

    for (convoy_step step; convoy_next_step(manager, &step) == CONVOY_OK;) {
        gradient = 0;
        for (size_t i = 0; i < step.batch_count; i++) {
            float x = (float)(step.batches[i] % 10) / 10;
            gradient += (weight * x - 3 * x) * x;
        }
        convoy_allreduce(manager, &(convoy_tensor){&gradient, 1, CONVOY_F32},
                         &(convoy_tensor){&mean, 1, CONVOY_F32}, CONVOY_MEAN, NULL);
        if (convoy_commit(manager) == CONVOY_OK)
            weight -= 0.5F * mean;
    }
    if (convoy_outcome(manager) == CONVOY_FINISHED)
        printf("weight %.3f\n", weight);
    return convoy_close(manager);
}

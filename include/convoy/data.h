/* Turns batch numbers into samples. Nothing here needs a manager, keeps state, or grows with the data set. */
#ifndef CONVOY_DATA_H
#define CONVOY_DATA_H

#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Must be the same on every replica, and when a run is resumed. */
typedef struct convoy_sampler {
    uint64_t samples; /* In the data set. */
    uint64_t batch_size;
    uint64_t
        seed; /* Each epoch is shuffled anew. The order is the same on every host and in every release. */
    bool in_order; /* Do not shuffle. */
} convoy_sampler;

/* An epoch's last batch may be short. 0 if there are no samples or the batch size is 0. */
uint64_t convoy_batches_per_epoch(const convoy_sampler *sampler);

/* Writes the numbers of the batch's samples, at most `batch_size`, and returns how many they are. Batches are
 * numbered on through the epochs, and each epoch has every sample once. */
size_t convoy_batch_samples(const convoy_sampler *sampler, uint64_t batch, uint64_t *samples);

#ifdef __cplusplus
}
#endif
#endif

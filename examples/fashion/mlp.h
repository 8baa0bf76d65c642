/* A perceptron with one hidden layer. It knows nothing of Convoy. */
#ifndef FASHION_MLP_H
#define FASHION_MLP_H

#include "dataset.h"

enum { HIDDEN = 256, BATCH_SIZE = 100 };

/* The weights, or anything of their shape. */
struct parameters {
    float hidden_weights[HIDDEN * PIXELS], hidden_biases[HIDDEN];
    float output_weights[CLASSES * HIDDEN], output_biases[CLASSES];
};

enum { PARAMETER_COUNT = sizeof(struct parameters) / sizeof(float) };

void mlp_initialise(struct parameters *weights, long seed);

/* Adds the gradient of the batch's mean loss, and returns that loss. Batches are numbered on through the
 * epochs. */
float mlp_add_gradient(const struct parameters *weights, const struct dataset *data, uint64_t batch,
                       struct parameters *gradient);

/* One step of gradient descent with momentum. */
void mlp_update(struct parameters *weights, struct parameters *momentum, const struct parameters *gradient,
                float rate);

double mlp_accuracy(const struct parameters *weights, const struct dataset *data);

#endif

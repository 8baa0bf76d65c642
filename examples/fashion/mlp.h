/* A perceptron with one hidden layer. It knows nothing of Convoy. */
#ifndef FASHION_MLP_H
#define FASHION_MLP_H

#include "dataset.h"

enum { HIDDEN = 256, BATCH_SIZE = 128 };

/* The weights, or anything of their shape. */
struct parameters {
    float hidden_weights[HIDDEN * PIXELS], hidden_biases[HIDDEN];
    float output_weights[CLASSES * HIDDEN], output_biases[CLASSES];
};

enum { PARAMETER_COUNT = sizeof(struct parameters) / sizeof(float) };

void mlp_initialise(struct parameters *weights, long seed);

/* Returns the sum of the losses of up to BATCH_SIZE samples, and adds its gradient. */
float mlp_add_gradient(const struct parameters *weights, const struct dataset *data, const uint64_t *samples,
                       size_t count, struct parameters *gradient);

/* One step of gradient descent with momentum. */
void mlp_update(struct parameters *weights, struct parameters *momentum, const struct parameters *gradient,
                float rate);

double mlp_accuracy(const struct parameters *weights, const struct dataset *data);

/* Parts that serve any perceptron. */

/* Returns the cross entropy, and replaces the scores with its gradient. */
float cross_entropy(float *scores, size_t label);
void add_layer_gradient(int rows, const float *in, int inputs, const float *out, int outputs, float *weights,
                        float *biases);
void descend(float *weights, float *momentum, const float *gradient, size_t count, float rate);

#endif

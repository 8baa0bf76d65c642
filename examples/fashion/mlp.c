#include "mlp.h"

#include <cblas.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* One batch on its way through the network. The backward pass turns `scores` into their gradient. */
static struct {
    float input[BATCH_SIZE][PIXELS], hidden[BATCH_SIZE][HIDDEN], scores[BATCH_SIZE][CLASSES];
    float hidden_gradient[BATCH_SIZE][HIDDEN];
    int rows;
} pass;

static void fill_uniform(float *values, size_t count, int inputs) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)((2 * drand48() - 1) / sqrt(inputs));
}

void mlp_initialise(struct parameters *weights, long seed) {
    srand48(seed);
    memset(weights, 0, sizeof *weights);
    fill_uniform(weights->hidden_weights, (size_t)HIDDEN * PIXELS, PIXELS);
    fill_uniform(weights->output_weights, (size_t)CLASSES * HIDDEN, HIDDEN);
}

static void apply_layer(const float *in, int inputs, const float *weights, const float *biases, float *out,
                        int outputs) {
    for (int row = 0; row < pass.rows; row++)
        memcpy(out + row * outputs, biases, outputs * sizeof *out);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, pass.rows, outputs, inputs, 1, in, inputs, weights,
                inputs, 1, out, outputs);
}

void add_layer_gradient(int rows, const float *in, int inputs, const float *out, int outputs, float *weights,
                        float *biases) {
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, outputs, inputs, rows, 1, out, outputs, in, inputs,
                1, weights, inputs);
    for (int row = 0; row < rows; row++)
        cblas_saxpy(outputs, 1, out + row * outputs, 1, biases, 1);
}

static void forward(const struct parameters *weights, const struct dataset *data, const uint64_t *samples,
                    size_t count) {
    pass.rows = (int)count;
    for (int row = 0; row < pass.rows; row++)
        for (size_t i = 0; i < PIXELS; i++) /* To mean 0 and variance 1. */
            pass.input[row][i] = ((float)data->images[samples[row] * PIXELS + i] - 73) / 90;
    apply_layer(*pass.input, PIXELS, weights->hidden_weights, weights->hidden_biases, *pass.hidden, HIDDEN);
    for (int row = 0; row < pass.rows; row++)
        for (size_t i = 0; i < HIDDEN; i++)
            pass.hidden[row][i] = pass.hidden[row][i] > 0 ? pass.hidden[row][i] : 0;
    apply_layer(*pass.hidden, HIDDEN, weights->output_weights, weights->output_biases, *pass.scores, CLASSES);
}

static size_t best_class(const float *scores) {
    size_t best = 0;
    for (size_t i = 1; i < CLASSES; i++)
        best = scores[i] > scores[best] ? i : best;
    return best;
}

float cross_entropy(float *scores, size_t label) {
    float top = scores[best_class(scores)], sum = 0, own = scores[label] - top;
    for (size_t i = 0; i < CLASSES; i++)
        sum += scores[i] = expf(scores[i] - top);
    for (size_t i = 0; i < CLASSES; i++)
        scores[i] = scores[i] / sum - (float)(i == label);
    return logf(sum) - own;
}

float mlp_add_gradient(const struct parameters *weights, const struct dataset *data, const uint64_t *samples,
                       size_t count, struct parameters *gradient) {
    forward(weights, data, samples, count);
    float loss = 0;
    for (int row = 0; row < pass.rows; row++)
        loss += cross_entropy(pass.scores[row], data->labels[samples[row]]);
    add_layer_gradient(pass.rows, *pass.hidden, HIDDEN, *pass.scores, CLASSES, gradient->output_weights,
                       gradient->output_biases);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, pass.rows, HIDDEN, CLASSES, 1, *pass.scores,
                CLASSES, weights->output_weights, HIDDEN, 0, *pass.hidden_gradient, HIDDEN);
    for (int row = 0; row < pass.rows; row++)
        for (size_t i = 0; i < HIDDEN; i++)
            pass.hidden_gradient[row][i] = pass.hidden[row][i] > 0 ? pass.hidden_gradient[row][i] : 0;
    add_layer_gradient(pass.rows, *pass.input, PIXELS, *pass.hidden_gradient, HIDDEN,
                       gradient->hidden_weights, gradient->hidden_biases);
    return loss;
}

/* Not BLAS, whose rounding may differ from host to host: every replica must arrive at the same bits. */
void descend(float *weights, float *momentum, const float *gradient, size_t count, float rate) {
    for (size_t i = 0; i < count; i++) {
        momentum[i] = 0.9F * momentum[i] + gradient[i];
        weights[i] -= rate * momentum[i];
    }
}

void mlp_update(struct parameters *weights, struct parameters *momentum, const struct parameters *gradient,
                float rate) {
    descend((float *)weights, (float *)momentum, (const float *)gradient, PARAMETER_COUNT, rate);
}

double mlp_accuracy(const struct parameters *weights, const struct dataset *data) {
    size_t right = 0;
    for (uint64_t samples[BATCH_SIZE], next = 0; next < data->count;) {
        size_t count = 0;
        while (count < BATCH_SIZE && next < data->count)
            samples[count++] = next++;
        forward(weights, data, samples, count);
        for (size_t row = 0; row < count; row++)
            right += best_class(pass.scores[row]) == data->labels[samples[row]];
    }
    return (double)right / (double)data->count;
}

/* What the example and the benchmark use of cuBLAS. */
#include "tests/doubles/doubles.h"
#include <cblas.h>
#include <cublas_v2.h>

static struct cublasContext { CUstream stream; } only;

struct product {
    int turn_a, turn_b, m, n, k, a_step, b_step, c_step;
    float alpha, beta, *a, *b, *c;
};

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = &only;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

static void multiply(void *argument) {
    const struct product *p = argument;
    cblas_sgemm(CblasColMajor, p->turn_a ? CblasTrans : CblasNoTrans, p->turn_b ? CblasTrans : CblasNoTrans,
                p->m, p->n, p->k, p->alpha, p->a, p->a_step, p->b, p->b_step, p->beta, p->c, p->c_step);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t turn_a, cublasOperation_t turn_b, int m,
                           int n, int k, const float *alpha, const float *a, int a_step, const float *b,
                           int b_step, const float *beta, float *c, int c_step) {
    struct product product = {
        turn_a,           turn_b,          m, n, k, a_step, b_step, c_step, *alpha, *beta, device_memory(a),
        device_memory(b), device_memory(c)};
    double_enqueue(handle->stream, multiply, &product, sizeof product);
    return CUBLAS_STATUS_SUCCESS;
}

static void add_scaled(void *argument) {
    const struct product *p = argument;
    cblas_saxpy(p->n, p->alpha, p->a, p->a_step, p->c, p->c_step);
}

cublasStatus_t cublasSaxpy(cublasHandle_t handle, int n, const float *alpha, const float *x, int x_step,
                           float *y, int y_step) {
    struct product product = {.n = n,
                              .a_step = x_step,
                              .c_step = y_step,
                              .alpha = *alpha,
                              .a = device_memory(x),
                              .c = device_memory(y)};
    double_enqueue(handle->stream, add_scaled, &product, sizeof product);
    return CUBLAS_STATUS_SUCCESS;
}

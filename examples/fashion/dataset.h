/* Fashion-MNIST, by Zalando Research, as the Debian package dataset-fashion-mnist installs it. */
#ifndef FASHION_DATASET_H
#define FASHION_DATASET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PIXELS = 28 * 28, CLASSES = 10 };

struct dataset {
    size_t count;
    uint8_t *images, *labels;
};

/* `part` is "train" or "t10k". On failure it says why on standard error. */
bool dataset_load(struct dataset *dataset, const char *folder, const char *part);
void dataset_free(struct dataset *dataset);

#endif

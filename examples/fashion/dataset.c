#include "dataset.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { IDX_BYTES = 0x800, ITEM_LIMIT = 1000000 };

/* An IDX file is a type, its dimensions as big-endian words, and the data. */
static uint8_t *read_items(gzFile file, unsigned dimensions, size_t item_size, size_t *count) {
    uint32_t header[4] = {0};
    if (gzfread(header, sizeof *header, 1 + dimensions, file) != 1 + dimensions ||
        ntohl(header[0]) != IDX_BYTES + dimensions)
        return NULL;
    *count = ntohl(header[1]);
    if (!*count || *count > ITEM_LIMIT ||
        (dimensions == 3 && (size_t)ntohl(header[2]) * ntohl(header[3]) != item_size))
        return NULL;
    uint8_t *items = malloc(*count * item_size);
    if (items && gzfread(items, item_size, *count, file) == *count)
        return items;
    free(items);
    return NULL;
}

static uint8_t *load(const char *folder, const char *part, const char *kind, unsigned dimensions,
                     size_t *count) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s-%s-idx%u-ubyte.gz", folder, part, kind, dimensions);
    gzFile file = gzopen(path, "rb");
    if (!file) {
        fprintf(stderr, "cannot open %s: %s; install dataset-fashion-mnist, or give --data\n", path,
                strerror(errno));
        return NULL;
    }
    uint8_t *items = read_items(file, dimensions, dimensions == 3 ? PIXELS : 1, count);
    gzclose(file);
    if (!items)
        fprintf(stderr, "%s is cut short, or does not hold Fashion-MNIST %s\n", path, kind);
    return items;
}

bool dataset_load(struct dataset *dataset, const char *folder, const char *part) {
    size_t label_count = 0;
    dataset->images = load(folder, part, "images", 3, &dataset->count);
    dataset->labels = dataset->images ? load(folder, part, "labels", 1, &label_count) : NULL;
    if (!dataset->labels)
        return false;
    bool fits = label_count == dataset->count;
    for (size_t i = 0; i < label_count; i++)
        fits &= dataset->labels[i] < CLASSES;
    if (!fits)
        fprintf(stderr, "the %s labels in %s are not one class for each image\n", part, folder);
    return fits;
}

void dataset_free(struct dataset *dataset) {
    free(dataset->images);
    free(dataset->labels);
}

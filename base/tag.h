/* A tag names a training state: equal tags mean bit-equal state. */
#ifndef BASE_TAG_H
#define BASE_TAG_H

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

struct tag {
    uint64_t run;     /* 0: a process that has no state of any run yet. */
    uint64_t steps;   /* Committed. */
    uint64_t quorum;  /* The one that computed the last step. */
    uint64_t batches; /* Committed. Follows from the rest; it ranks tags. */
};

enum { TAG_TEXT_SIZE = 64 };

static inline bool tag_equal(struct tag a, struct tag b) {
    return a.run == b.run && a.steps == b.steps && a.quorum == b.quorum;
}

static inline void tag_format(struct tag tag, char out[TAG_TEXT_SIZE]) {
    snprintf(out, TAG_TEXT_SIZE, "%016" PRIx64 "-%" PRIu64 "-%016" PRIx64, tag.run, tag.steps, tag.quorum);
}

/* Accepts only what tag_format writes. It leaves `batches` at 0. */
bool tag_parse(const char *text, struct tag *tag);

#endif

/* A deliberate bug, built into a copy of the lighthouse to show that the simulator can fail. */
#include "base/tag.h"

static inline bool steps_equal(struct tag a, struct tag b) {
    return a.run == b.run && a.steps == b.steps;
}

#define tag_equal steps_equal

#include "base/tag.h"

#include <stdlib.h>
#include <string.h>

bool tag_parse(const char *text, struct tag *tag) {
    char *end = NULL, again[TAG_TEXT_SIZE];
    *tag = (struct tag){.run = strtoull(text, &end, 16)};
    tag->steps = *end ? strtoull(end + 1, &end, 10) : 0;
    tag->quorum = *end ? strtoull(end + 1, &end, 16) : 0;
    tag_format(*tag, again);
    return tag->run && !strcmp(text, again);
}

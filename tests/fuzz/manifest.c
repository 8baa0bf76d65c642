/* Any bytes as a manifest, and as a checkpoint's name. What is accepted must come back the same once written.
 */
#include "checkpoint/store.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct manifest first, second;
    struct checkpoint checkpoint;
    struct error error;
    char *name = strndup((const char *)data, size);
    checkpoint_parse(name, &checkpoint);
    free(name);
    if (manifest_parse((const char *)data, size, &first, &error))
        return 0;
    char *text = manifest_format(&first);
    if (manifest_parse(text, strlen(text), &second, &error) || !tag_equal(first.tag, second.tag) ||
        first.ranks != second.ranks ||
        memcmp(first.shards, second.shards, first.ranks * sizeof *first.shards) != 0)
        abort();
    free(text);
    return 0;
}

#ifndef BASE_HASH_H
#define BASE_HASH_H

#include <stdint.h>
#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h> /* Redirects the call below to the widest vectors that the processor has. */
#endif

/* XXH3. It guards against accidents, not against attackers. */
static inline uint64_t hash_bytes(const void *bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

#endif

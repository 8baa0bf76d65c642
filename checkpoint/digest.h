#ifndef CHECKPOINT_DIGEST_H
#define CHECKPOINT_DIGEST_H

#include "base/error.h"

/* Hashes the names and bytes of tensors, whose streams must have been drained. The result depends neither on
 * their order nor on the number of threads. */
convoy_status tensors_digest(const convoy_parameter *tensors, size_t count, uint64_t *digest,
                             struct error *error);

#endif

#ifndef TRAINING_REFUSE_H
#define TRAINING_REFUSE_H

#include "base/error.h"
#include <convoy/convoy.h>

/* Makes a failure the manager's, unless that has one already. So users check for errors in one place. */
static inline convoy_status refuse_if(convoy_manager *manager, convoy_status status,
                                      const struct error *error) {
    return status ? convoy_fail(manager, status, error->text) : CONVOY_OK;
}

#endif

/* Modules hold what needs a library that a host may lack. They lie in the folder of libconvoy. */
#ifndef COLLECTIVES_MODULE_H
#define COLLECTIVES_MODULE_H

#include "base/error.h"

/* All that a module exports. The tables are no stable interface, so it must be of the same version. */
struct module {
    const char *version;
    const void *table;
};

#define MODULE(table)                                                                                        \
    __attribute__((visibility("default"))) const struct module convoy_module = {CONVOY_VERSION, table}

/* Loads libconvoy-NAME.so for good. An `isolated` one prefers its own libraries' symbols to the process's. */
convoy_status module_load(const char *name, bool isolated, const void **table, struct error *error);

#endif

#include "collectives/module.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The sanitizers refuse deep binding. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define ISOLATION 0
#else
#define ISOLATION RTLD_DEEPBIND
#endif

convoy_status module_load(const char *name, bool isolated, const void **table, struct error *error) {
    static const char anchor;
    char own[PATH_MAX], path[PATH_MAX + 32];
    Dl_info info;
    struct link_map *map = NULL;
    if (!dladdr1(&anchor, &info, (void **)&map, RTLD_DL_LINKMAP) ||
        !realpath(*map->l_name ? map->l_name : "/proc/self/exe", own))
        return fail(error, CONVOY_SYSTEM, "cannot find the folder of libconvoy");
    snprintf(path, sizeof path, "%s/libconvoy-%s.so", dirname(own), name);
    if (access(path, F_OK) != 0)
        return fail(error, CONVOY_SYSTEM, "this Convoy was built without %s: there is no %s", name, path);
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | (isolated ? ISOLATION : 0));
    const struct module *module = handle ? dlsym(handle, "convoy_module") : NULL;
    if (!module)
        return fail(error, CONVOY_SYSTEM, "%s", dlerror());
    if (strcmp(module->version, CONVOY_VERSION) != 0)
        return fail(error, CONVOY_SYSTEM, "%s is of Convoy %s, not " CONVOY_VERSION, path, module->version);
    *table = module->table;
    return CONVOY_OK;
}

#include "cli/sweep.h"

#include "base/text.h"
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PASSES = 3 }; /* One may fork while the list is read. */

static bool bears_mark(uint64_t pid, const char *mark) {
    char path[64], *entry = NULL;
    size_t capacity = 0;
    bool found = false;
    snprintf(path, sizeof path, "/proc/%d/environ", (int)pid);
    FILE *file = fopen(path, "re");
    while (file && !found && getdelim(&entry, &capacity, '\0', file) > 0)
        found = !strncmp(entry, mark, strlen(mark));
    if (file)
        fclose(file);
    free(entry);
    return found;
}

void sweep(const char *mark) {
    bool any = true;
    for (int pass = 0; any && pass < PASSES; pass++) {
        DIR *processes = opendir("/proc");
        uint64_t pid = 0;
        any = false;
        for (const struct dirent *entry; processes && (entry = readdir(processes));)
            if (text_to_number(entry->d_name, &pid) && bears_mark(pid, mark))
                any |= !kill((pid_t)pid, SIGKILL);
        if (processes)
            closedir(processes);
    }
}

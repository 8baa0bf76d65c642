/* Writes checkpoints, and removes old ones. */
#include "base/file.h"
#include "checkpoint/format.h"
#include "checkpoint/store.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PIECE_BYTES = 8 * MIB };

static int open_folder(int within, const char *name) {
    return openat(within, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

convoy_status store_prepare(const char *store, struct error *error) {
    int folder = folder_make(store, 0777) ? open_folder(AT_FDCWD, store) : -1;
    bool usable = folder >= 0 && !faccessat(folder, ".", W_OK | X_OK, AT_EACCESS);
    int cause = errno, parent = usable ? open_folder(folder, "..") : -1;
    if (parent >= 0) {
        fsync(parent);
        close(parent);
    }
    if (folder >= 0)
        close(folder);
    return usable ? CONVOY_OK
                  : fail(error, CONVOY_SYSTEM, "cannot write to the checkpoint folder %s: %s", store,
                         strerror(cause));
}

bool store_has(const char *store, struct tag tag) {
    struct checkpoint checkpoint = checkpoint_named(tag, NULL);
    struct manifest manifest;
    struct error ignored;
    return !store_read_manifest(store, &checkpoint, &manifest, &ignored);
}

/* Only files that we write go. Anything else keeps the folder in place, and so does a link to it. */
static void remove_partial(int store, const char *name) {
    int folder = openat(store, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
    DIR *entries = folder < 0 ? NULL : fdopendir(folder);
    for (const struct dirent *entry; entries && (entry = readdir(entries));)
        if (!strncmp(entry->d_name, "rank-", 5) ||
            !strncmp(entry->d_name, MANIFEST_NAME, strlen(MANIFEST_NAME)))
            unlinkat(folder, entry->d_name, 0);
    if (entries)
        closedir(entries);
    else if (folder >= 0)
        close(folder);
    unlinkat(store, name, AT_REMOVEDIR);
}

/* Touches only what is older than `tag`, so a damaged checkpoint of a later step never pushes out a whole
 * one. With no `keep`, it removes only what is partial. */
static void prune(const struct save *save, int store, struct tag tag, uint32_t keep) {
    struct checkpoints list;
    struct error ignored;
    store_list(save->store, &list, &ignored);
    for (size_t i = 0, kept = 1; i < list.count; i++) {
        const struct checkpoint *old = &list.items[i];
        struct checkpoint going = checkpoint_named(old->tag, &save->writer);
        if (old->tag.steps >= tag.steps)
            continue;
        if (old->partial)
            remove_partial(store, old->name);
        else if (keep && old->tag.run == tag.run && ++kept > keep &&
                 !renameat(store, old->name, store, going.name))
            remove_partial(store, going.name);
    }
    free(list.items);
}

/* The file has its name only once it is whole and on disk. */
static bool put_file(const struct save *save, int folder, const char *name, uint32_t rank, const void *bytes,
                     size_t size) {
    char draft[2 * SHARD_NAME_SIZE];
    snprintf(draft, sizeof draft, "%s.draft-%u", name, rank);
    int file = openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool whole = file >= 0;
    for (size_t done = 0; whole && done < size; done += PIECE_BYTES) {
        size_t piece = MIN(size - done, PIECE_BYTES);
        errno = ECANCELED;
        whole = save->watch(save->context, piece) && file_write(file, (const char *)bytes + done, piece);
        /* Starts the piece on its way to the disk, so that the sync at the end is short. */
        if (whole && size > PIECE_BYTES)
            sync_file_range(file, (off_t)done, (off_t)piece, SYNC_FILE_RANGE_WRITE);
    }
    whole = whole && !fsync(file);
    int cause = errno;
    if (file >= 0 && close(file) && whole)
        return false;
    errno = cause;
    return whole && !renameat(folder, draft, folder, name) && !fsync(folder);
}

static bool describe_shard(int folder, uint32_t rank, struct shard *shard) {
    char name[SHARD_NAME_SIZE];
    uint8_t opening[HEADER_CHECKED_FROM];
    size_t size = 0;
    int file = file_open(folder, shard_name(rank, name), &size);
    if (file < 0)
        return false;
    bool found = file_read_at(file, opening, sizeof opening, 0);
    close(file);
    *shard = (struct shard){size, found ? snapshot_header_checksum(opening, sizeof opening) : 0};
    return found;
}

/* Two ranks may get here at once, and a second replica may have saved the same tag. Either way one wins. */
static bool complete(const struct save *save, int store, int folder, const struct position *position,
                     bool *completed) {
    struct manifest manifest = {position->tag, position->ranks};
    for (uint32_t rank = 0; rank < position->ranks; rank++)
        if (!describe_shard(folder, rank, &manifest.shards[rank]))
            return errno == ENOENT && rank != position->rank;
    char *text = manifest_format(&manifest);
    bool written = text && put_file(save, folder, MANIFEST_NAME, position->rank, text, strlen(text));
    free(text);
    struct checkpoint partial = checkpoint_named(position->tag, &save->writer),
                      whole = checkpoint_named(position->tag, NULL);
    *completed = written && !renameat(store, partial.name, store, whole.name);
    return *completed && !fsync(store);
}

convoy_status store_save(const struct save *save, const struct snapshot *snapshot, bool *completed,
                         struct error *error) {
    const struct position *position = &snapshot->position;
    struct checkpoint partial = checkpoint_named(position->tag, &save->writer);
    char name[SHARD_NAME_SIZE];
    int store = folder_make(save->store, 0777) ? open_folder(AT_FDCWD, save->store) : -1;
    if (store >= 0)
        prune(save, store, position->tag, 0);
    int folder = store >= 0 && (!mkdirat(store, partial.name, 0777) || errno == EEXIST)
                     ? open_folder(store, partial.name)
                     : -1;
    *completed = false;
    bool saved = folder >= 0 &&
                 put_file(save, folder, shard_name(position->rank, name), position->rank, snapshot->bytes,
                          snapshot->size) &&
                 complete(save, store, folder, position, completed);
    int cause = errno;
    if (saved && *completed)
        prune(save, store, position->tag, save->keep);
    if (!saved && store >= 0)
        remove_partial(store, partial.name);
    if (folder >= 0)
        close(folder);
    if (store >= 0)
        close(store);
    if (saved || (!*completed && store_has(save->store, position->tag)))
        return CONVOY_OK;
    return fail(error, cause == ECANCELED ? CONVOY_CANCELLED : CONVOY_SYSTEM,
                "cannot write the checkpoint of step %" PRIu64 " to %s: %s", position->tag.steps, save->store,
                strerror(cause));
}

#include "checkpoint/load.h"

#include "base/file.h"
#include "base/team.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CHUNKS_PER_TURN = 16 };

struct reading {
    const struct load *load;
    int file;
    struct snapshot *snapshot;
};

convoy_status snapshot_unreadable(struct error *error) {
    if (errno == ENODATA)
        return fail(error, CONVOY_CORRUPT, "it is cut short");
    bool our_fault = errno == EMFILE || errno == ENFILE || errno == ENOMEM;
    return fail(error, our_fault ? CONVOY_SYSTEM : CONVOY_CORRUPT, "%s", strerror(errno));
}

static convoy_status read_chunk(const struct reading *reading, size_t chunk, struct error *error) {
    const struct load *load = reading->load;
    const struct snapshot *snapshot = reading->snapshot;
    size_t start = snapshot_chunk_start(snapshot, chunk),
           size = snapshot_chunk_start(snapshot, chunk + 1) - start;
    if (!file_read_at(reading->file, snapshot->bytes + start, size, start))
        return snapshot_unreadable(error);
    if (load->watch && !load->watch(load->context, size))
        return fail(error, CONVOY_CANCELLED, "the read was called off");
    return snapshot_verify_chunk(snapshot, chunk, error);
}

/* So that a checkpoint can be verified on a host that could not hold it. */
static void drop_pages(const struct snapshot *snapshot, size_t first_chunk, size_t end_chunk) {
    size_t page = (size_t)getpagesize(), start = roundup(snapshot_chunk_start(snapshot, first_chunk), page);
    size_t end = snapshot_chunk_start(snapshot, end_chunk) / page * page;
    if (start < end)
        madvise(snapshot->bytes + start, end - start, MADV_DONTNEED);
}

static convoy_status read_chunks(struct team *team, void *context, struct error *error) {
    const struct reading *reading = context;
    for (size_t first, end; team_take(team, &first, &end);) {
        for (size_t chunk = first; chunk < end; chunk++)
            if (read_chunk(reading, chunk, error))
                return error->status;
        if (reading->load->extent == LOAD_TO_VERIFY)
            drop_pages(reading->snapshot, first, end);
    }
    return CONVOY_OK;
}

static convoy_status read_head(struct reading *reading, size_t file_size, struct error *error) {
    uint8_t prefix[SNAPSHOT_PREFIX_BYTES];
    struct snapshot_head head = {.file_size = file_size, .may_be_foreign = reading->load->may_be_foreign};
    if (!file_read_at(reading->file, prefix, sizeof prefix, 0))
        return snapshot_unreadable(error);
    convoy_status status = snapshot_head_size(prefix, &head.size, error);
    if (status)
        return status;
    if (head.size > file_size)
        return fail(error, CONVOY_CORRUPT, "it is cut short");
    uint8_t *bytes = malloc(head.size);
    head.bytes = bytes;
    status = !bytes ? fail_memory(error)
             : !file_read_at(reading->file, bytes, head.size, 0)
                 ? snapshot_unreadable(error)
                 : snapshot_from_head(&head, &reading->snapshot, error);
    free(bytes);
    return status;
}

convoy_status snapshot_load(const struct load *load, struct snapshot **loaded, struct error *error) {
    size_t file_size = 0;
    struct reading reading = {load, file_open(AT_FDCWD, load->path, &file_size)};
    if (reading.file < 0)
        return snapshot_unreadable(error);
    convoy_status status = read_head(&reading, file_size, error);
    if (!status && load->inspect)
        status = load->inspect(load->context, reading.snapshot, error);
    if (!status && load->extent != LOAD_HEAD) {
        size_t chunks = snapshot_chunk_count(reading.snapshot);
        status =
            team_run(&(struct team_task){chunks, CHUNKS_PER_TURN, file_size, read_chunks, &reading}, error);
    }
    close(reading.file);
    if (status)
        snapshot_release(reading.snapshot);
    else
        *loaded = reading.snapshot;
    return status;
}

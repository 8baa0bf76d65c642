/* `convoy checkpoint list | verify | show | export`. */
#include "cli/cli.h"

#include "checkpoint/export.h"
#include <getopt.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* The checkpoints that a path means: all of a store's, or the one that it is itself. */
struct selection {
    char store[PATH_MAX];
    struct checkpoints list;
};

static convoy_status select_checkpoints(const char *path, struct selection *selection, struct error *error) {
    char real[PATH_MAX];
    struct checkpoint one;
    if (!realpath(path, real) || !checkpoint_parse(strrchr(real, '/') + 1, &one)) {
        snprintf(selection->store, sizeof selection->store, "%s", path);
        return store_list(path, &selection->list, error);
    }
    snprintf(selection->store, sizeof selection->store, "%s", dirname(real));
    selection->list = (struct checkpoints){malloc(sizeof one), 1};
    if (!selection->list.items)
        return fail_memory(error);
    *selection->list.items = one;
    return CONVOY_OK;
}

static json_t *describe_tensors(const struct snapshot *snapshot) {
    json_t *tensors = json_array();
    for (size_t i = 0; i < snapshot->tensor_count; i++) {
        const convoy_tensor *tensor = &snapshot->tensors[i].tensor;
        json_array_append_new(tensors,
                              json_pack("{s:s, s:s, s:o, s:I}", "name", snapshot->tensors[i].name, "dtype",
                                        dtype_name(tensor->dtype), "shape", shape_as_json(tensor), "rank",
                                        (json_int_t)snapshot->position.rank));
    }
    return tensors;
}

enum depth { DEPTH_MANIFEST, DEPTH_TENSORS, DEPTH_DATA };

static convoy_status examine(const char *store, const struct checkpoint *checkpoint, enum depth depth,
                             json_t *out, struct error *error) {
    struct manifest manifest;
    if (store_read_manifest(store, checkpoint, &manifest, error))
        return error->status;
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < manifest.ranks; rank++)
        bytes += manifest.shards[rank].bytes;
    json_object_update_new(out, json_pack("{s:I, s:I, s:I}", "batches", (json_int_t)manifest.tag.batches,
                                          "ranks", (json_int_t)manifest.ranks, "bytes", (json_int_t)bytes));
    if (depth == DEPTH_TENSORS)
        json_object_set_new(out, "tensors", json_array());
    for (uint32_t rank = 0; depth != DEPTH_MANIFEST && rank < manifest.ranks; rank++) {
        struct snapshot *shard = NULL;
        if (store_read_shard(store, checkpoint, &manifest, rank,
                             (struct load){.extent = depth == DEPTH_DATA ? LOAD_TO_VERIFY : LOAD_HEAD},
                             &shard, error))
            return error->status;
        json_t *tensors = depth == DEPTH_TENSORS ? describe_tensors(shard) : NULL;
        json_array_extend(json_object_get(out, "tensors"), tensors);
        json_decref(tensors);
        snapshot_release(shard);
    }
    return CONVOY_OK;
}

static json_t *describe(const char *store, const struct checkpoint *checkpoint, enum depth depth) {
    char tag[TAG_TEXT_SIZE];
    tag_format(checkpoint->tag, tag);
    json_t *out = json_pack("{s:s, s:I, s:s}", "name", checkpoint->name, "step",
                            (json_int_t)checkpoint->tag.steps, "tag", tag);
    struct error error;
    bool damaged = !checkpoint->partial && examine(store, checkpoint, depth, out, &error);
    const char *state = checkpoint->partial   ? "partial"
                        : damaged             ? "damaged"
                        : depth == DEPTH_DATA ? "verified"
                                              : "complete";
    json_object_set_new(out, "state", json_string(state));
    if (damaged)
        json_object_set_new(out, "problem", json_string(error.text));
    return out;
}

static void print_tensors(const json_t *tensors, bool with_rank) {
    size_t index = 0;
    const json_t *tensor = NULL;
    json_array_foreach(tensors, index, tensor) {
        char name[TENSOR_NAME_SIZE], *shape = json_dumps(json_object_get(tensor, "shape"), 0);
        TEXT_COPY(name, text_at(tensor, "name"));
        if (with_rank)
            printf("  rank %lld", number_at(tensor, "rank"));
        printf("  %-40s %s%s\n", name, text_at(tensor, "dtype"), shape ? shape : "");
        free(shape);
    }
}

static void print_checkpoint(const json_t *checkpoint) {
    printf("%s  %-8s", text_at(checkpoint, "name"), text_at(checkpoint, "state"));
    if (number_at(checkpoint, "ranks"))
        printf("  %lld batches  %.1f MiB", number_at(checkpoint, "batches"),
               (double)number_at(checkpoint, "bytes") / MIB);
    putchar('\n');
    if (*text_at(checkpoint, "problem"))
        printf("  %s\n", text_at(checkpoint, "problem"));
    print_tensors(json_object_get(checkpoint, "tensors"), number_at(checkpoint, "ranks") > 1);
}

static int show_file(const char *path, bool json) {
    struct snapshot *file = NULL;
    struct error error;
    if (snapshot_load(&(struct load){path, .may_be_foreign = true, LOAD_HEAD}, &file, &error)) {
        error_set(&error, error.status, "%s: %s", path, error.text);
        return report_error(&error);
    }
    json_t *out = json_pack("{s:o}", "tensors", describe_tensors(file));
    if (json)
        print_json(out);
    else
        print_tensors(json_object_get(out, "tensors"), false);
    json_decref(out);
    snapshot_release(file);
    return EXIT_SUCCESS;
}

/* `show` stops at the first checkpoint that it can read. */
static int go_through(const struct selection *selection, enum depth depth, bool json) {
    json_t *all = json_array();
    size_t whole = 0, damaged = 0;
    for (size_t i = 0; i < selection->list.count && !(depth == DEPTH_TENSORS && whole); i++) {
        const struct checkpoint *checkpoint = &selection->list.items[i];
        json_t *described = describe(selection->store, checkpoint, depth);
        bool is_damaged = !strcmp(text_at(described, "state"), "damaged");
        damaged += is_damaged;
        whole += !is_damaged && !checkpoint->partial;
        if (!json)
            print_checkpoint(described);
        json_array_append_new(all, described);
    }
    json_t *out = json_pack("{s:o}", "checkpoints", all);
    if (json)
        print_json(out);
    json_decref(out);
    if (!whole)
        fprintf(stderr, "convoy: there is no whole checkpoint in %s\n", selection->store);
    return depth != DEPTH_MANIFEST && (!whole || (depth == DEPTH_DATA && damaged));
}

static int export_newest(const char *folder, const char *path) {
    struct selection selection;
    struct error error;
    if (select_checkpoints(folder, &selection, &error))
        return report_error(&error);
    const struct checkpoint *newest = selection.list.items, *end = newest + selection.list.count;
    while (newest < end && newest->partial)
        newest++;
    size_t tensors = 0;
    convoy_status status =
        newest < end ? checkpoint_export(selection.store, newest, path, &tensors, &error)
                     : fail(&error, CONVOY_INVALID, "there is no whole checkpoint in %s", selection.store);
    if (!status)
        printf("Wrote %zu tensors of %s.\n", tensors, newest->name);
    free(selection.list.items);
    return status ? report_error(&error) : EXIT_SUCCESS;
}

static int run(int count, char **arguments) {
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'}, {"help", no_argument, NULL, 'h'}, {0}};
    static const char *const verbs[] = {
        [DEPTH_MANIFEST] = "list", [DEPTH_TENSORS] = "show", [DEPTH_DATA] = "verify"};
    bool json = false;
    while (next_option(count, arguments, options, false) != -1)
        json = true;
    if (optind + 3 == count && !strcmp(arguments[optind], "export"))
        return export_newest(arguments[optind + 1], arguments[optind + 2]);
    size_t depth = 0;
    while (optind < count && depth < LENGTH(verbs) && strcmp(arguments[optind], verbs[depth]) != 0)
        depth++;
    const char *path =
        optind + 1 < count ? arguments[optind + 1] : environment_or("CONVOY_CHECKPOINT_DIR", NULL);
    if (optind == count || depth == LENGTH(verbs) || optind + 2 < count || !path)
        return usage_error(
            "checkpoint takes list, verify or show, and a folder; or export, a folder and a file");
    struct stat about;
    if (depth == DEPTH_TENSORS && !stat(path, &about) && !S_ISDIR(about.st_mode))
        return show_file(path, json);
    struct selection selection;
    struct error error;
    if (select_checkpoints(path, &selection, &error))
        return report_error(&error);
    int status = go_through(&selection, (enum depth)depth, json);
    free(selection.list.items);
    return status;
}

const struct command checkpoint_command = {
    "checkpoint", "List, verify, show or export durable checkpoints",
    "Usage: convoy checkpoint list | verify | show [--json] [FOLDER]\n"
    "       convoy checkpoint export FOLDER FILE\n\n"
    "FOLDER is a job's checkpoint folder (CONVOY_CHECKPOINT_DIR), or one checkpoint in it.\n\n"
    "  list    The checkpoints, newest first, by their manifests\n"
    "  verify  Read every byte. Fails if any checkpoint is damaged, or if there is none.\n"
    "  show    The tensors of the newest checkpoint, or of any safetensors file\n"
    "  export  Join the ranks' shards of the newest into one new safetensors file\n",
    run};

/* Reads CSV as editors and spreadsheets save it. */
#include "training/schedule/schedule.h"

#include "base/bounds.h"
#include "base/file.h"
#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FILE_LIMIT = 256 * MIB, CELL_SIZE = 96 };

static const char *read_number(const char *text, uint32_t *number) {
    size_t digits = strspn(text, "0123456789");
    *number = (uint32_t)strtoul(text, NULL, 10);
    return digits && digits < 10 ? text + digits : NULL;
}

/* Returns what follows the action, or NULL. */
static const char *read_action(const char *text, struct action *action) {
    uint32_t stage = 0;
    if (!(text = read_number(text, &stage)))
        return NULL;
    size_t length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_");
    action->stage = (uint16_t)MIN(stage, MAX_STAGES);
    for (action->deed = 0; action->deed < DEEDS; action->deed++)
        if (strlen(deed_names[action->deed]) == length && !strncmp(text, deed_names[action->deed], length))
            return action->deed <= DO_RECV_B ? read_number(text + length, &action->microbatch)
                                             : text + length;
    return NULL;
}

/* `cell` is in upper case. */
static bool read_cell(convoy_schedule *schedule, struct row *row, const char *cell, uint32_t column) {
    struct action first = {.with_next = *cell == '(', .column = column}, second = {.column = column};
    const char *rest = read_number(cell, &(uint32_t){0});
    if (rest && !strcmp(rest, "WAIT_REDUCE_GRAD")) /* The runtime waits when it has to. */
        return true;
    rest = read_action(cell + first.with_next, &first);
    if (rest && first.with_next) {
        rest = *rest == ';' ? read_action(rest + 1, &second) : NULL;
        rest = rest && !strcmp(rest, ")OVERLAP_F_B") && computes(first) && computes(second) ? "" : NULL;
    }
    if (!rest || *rest)
        return false;
    schedule_append(schedule, row, first);
    if (first.with_next)
        schedule_append(schedule, row, second);
    return true;
}

/* Any of the usual separators ends a cell, outside of a compound. Quotes and spaces go, but a space never
 * joins two numbers or words. Returns the end of the cell. */
static const char *cut_cell(const char *text, char cell[CELL_SIZE]) {
    size_t length = 0;
    for (bool inside = false, spaced = false; *text && !strchr(inside ? ",\t\r\n" : ",;\t\r\n", *text);
         text++) {
        bool is_space = *text == ' ' || *text == '"' || *text == '\xa0' || !strncmp(text, "\xc2\xa0", 2);
        if (!is_space && length + 2 < CELL_SIZE) {
            if (spaced && length && isalnum((unsigned char)*text) && isalnum((unsigned char)cell[length - 1]))
                cell[length++] = ' ';
            cell[length++] = (char)(*text >= 'a' && *text <= 'z' ? *text - 'a' + 'A' : *text);
        }
        spaced = is_space;
        inside = *text == '(' || (inside && *text != ')');
    }
    cell[length] = '\0';
    return text;
}

static convoy_status read_rows(convoy_schedule *schedule, const char *text) {
    char cell[CELL_SIZE];
    struct row *row = NULL;
    for (uint32_t line = 1, column = 1;; text++, column++) {
        const char *start = text;
        text = cut_cell(text, cell);
        bool counts = *cell && !(line == 1 && !strncmp(cell, "SEP=", 4)); /* Excel's note of its separator. */
        if (counts && !row && schedule->shape.ranks == MAX_RANKS)
            return fail(&schedule->error, CONVOY_INVALID, "row %u is past the limit of %d ranks", line,
                        MAX_RANKS);
        if (counts && !row)
            (row = &schedule->rows[schedule->shape.ranks++])->line = line;
        if (counts && !read_cell(schedule, row, cell, column))
            return fail(
                &schedule->error, CONVOY_INVALID,
                "\"%.*s\" in row %u, column %u is no action, such as 0F1, 3B0 or (0F1;3B0)OVERLAP_F_B%s",
                (int)MIN(text - start, 60), start, line, column,
                schedule->shape.ranks == 1 && !row->count ? "; a schedule has no headings" : "");
        if (!*text)
            return schedule_status(schedule);
        if (*text == '\r' || *text == '\n') {
            text += text[0] == '\r' && text[1] == '\n';
            row = NULL;
            line++;
            column = 0;
        }
    }
}

/* Returns NULL if it is not UTF-16 after all. */
static char *from_utf16(char *bytes, size_t *size) {
    size_t room = 2 * *size, left = *size;
    char *text = malloc(room + 1), *end = text;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool whole =
        text && (intptr_t)converter != -1 && iconv(converter, &bytes, &left, &end, &room) != (size_t)-1;
    if ((intptr_t)converter != -1)
        iconv_close(converter);
    if (!whole) {
        free(text);
        return NULL;
    }
    *size = (size_t)(end - text);
    *end = '\0';
    return text;
}

static convoy_status read_text(convoy_schedule *schedule, char *bytes, size_t size) {
    char *converted =
        !strncmp(bytes, "\xff\xfe", 2) || !strncmp(bytes, "\xfe\xff", 2) ? from_utf16(bytes, &size) : NULL;
    const char *text = converted ? converted : bytes;
    if (strlen(text) != size)
        error_set(&schedule->error, CONVOY_INVALID, "it is not text; save it as CSV");
    else if (!read_rows(schedule, text + (strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3)))
        schedule_check(schedule);
    free(converted);
    return schedule->error.status;
}

convoy_status convoy_schedule_read(const char *path, convoy_schedule **created) {
    if (schedule_create(created))
        return CONVOY_SYSTEM;
    struct error *error = &(*created)->error;
    size_t size = 0;
    char *bytes = file_read_all(path, FILE_LIMIT, &size);
    if (!bytes)
        error_set(error, CONVOY_INVALID, "%s",
                  errno == EFBIG ? "it is larger than the limit of 256 MiB" : strerror(errno));
    else
        read_text(*created, bytes, size);
    free(bytes);
    return error->status ? fail(error, error->status, "%s: %s", path, error->text) : CONVOY_OK;
}

/* `convoy schedule lower | show`. */
#include "cli/cli.h"

#include "base/bounds.h"
#include "training/schedule/schedule.h"
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

enum { LINE_WIDTH = 96, DRAWN_CELLS = 1 << 16 };

struct chart {
    uint32_t length, unit; /* Time, and the characters for each unit of it. */
    char *lines;           /* NULL while it is only measured. */
    struct {
        uint32_t busy, unsharded, peak;
    } ranks[MAX_RANKS];
};

static void measure(void *context, uint32_t rank, struct action action, uint32_t start) {
    struct chart *chart = context;
    char text[ACTION_TEXT_SIZE];
    chart->length = MAX(chart->length, start + duration_of(action));
    if (computes(action))
        chart->unit = MAX(chart->unit, (uint32_t)(action_format(action, text) - text) + 1);
    chart->ranks[rank].busy += duration_of(action);
    chart->ranks[rank].unsharded += (uint32_t)((action.deed == DO_UNSHARD) - (action.deed == DO_RESHARD));
    chart->ranks[rank].peak = MAX(chart->ranks[rank].peak, chart->ranks[rank].unsharded);
}

static void draw(void *context, uint32_t rank, struct action action, uint32_t start) {
    const struct chart *chart = context;
    char text[ACTION_TEXT_SIZE], *cell = chart->lines + ((size_t)rank * chart->length + start) * chart->unit;
    if (!computes(action))
        return;
    memset(cell, action.deed == DO_B ? '=' : ' ', duration_of(action) * chart->unit - 1);
    memcpy(cell, text, (size_t)(action_format(action, text) - text));
}

static void print_timeline(const convoy_schedule *schedule, struct chart *chart) {
    size_t width = (size_t)chart->length * chart->unit, fold = LINE_WIDTH / chart->unit * chart->unit;
    chart->lines = (size_t)chart->length * schedule->shape.ranks <= DRAWN_CELLS
                       ? malloc(width * schedule->shape.ranks + 1)
                       : NULL;
    if (!chart->lines) {
        puts("The timeline is too long to draw.\n");
        return;
    }
    for (size_t i = 0; i < width * schedule->shape.ranks; i++)
        chart->lines[i] = i % chart->unit ? ' ' : '.';
    schedule_simulate(schedule, draw, chart, &(struct error){0});
    for (size_t at = 0; at < width; at += fold) {
        for (uint32_t rank = 0; rank < schedule->shape.ranks; rank++)
            printf("rank %-3u %.*s\n", rank, (int)MIN(fold, width - at) - 1,
                   chart->lines + rank * width + at);
        putchar('\n');
    }
    free(chart->lines);
}

static int show(const convoy_schedule *schedule) {
    static struct chart chart = {.length = 1, .unit = 1};
    struct error error;
    if (schedule_simulate(schedule, measure, &chart, &error))
        return report_error(&error);
    print_timeline(schedule, &chart);
    double busy = 0;
    uint32_t peak = 0;
    for (uint32_t rank = 0; rank < schedule->shape.ranks; rank++) {
        busy += (double)chart.ranks[rank].busy / chart.length / schedule->shape.ranks;
        peak = MAX(peak, chart.ranks[rank].peak);
    }
    printf(
        "Ranks: %u. Stages: %u. Microbatches: %u.\nLength: %u forward passes, if a backward pass takes two.\n"
        "Idle share: %.1f%%\nPeak unsharded stages on a rank: %u\n",
        schedule->shape.ranks, schedule->shape.stages, schedule->shape.microbatches, chart.length,
        100 * MAX(1 - busy, 0), peak);
    return EXIT_SUCCESS;
}

static int print_csv(const convoy_schedule *schedule) {
    char *text = convoy_schedule_csv(schedule);
    bool written = text && fputs(text, stdout) >= 0 && !fflush(stdout);
    free(text);
    if (!written)
        perror("convoy: cannot write the schedule");
    return !written;
}

static int run(int count, char **arguments) {
    enum { ACTIVE = 1, RANKS, PER_RANK, MICROBATCHES, NUMBERS };
    static const struct option options[] = {{"help", no_argument, NULL, 'h'},
                                            {"max-active-stages", required_argument, NULL, ACTIVE},
                                            {"ranks", required_argument, NULL, RANKS},
                                            {"stages-per-rank", required_argument, NULL, PER_RANK},
                                            {"microbatches", required_argument, NULL, MICROBATCHES},
                                            {0}};
    uint32_t numbers[NUMBERS] = {0};
    for (int option; (option = next_option(count, arguments, options, false)) != -1;) {
        char name[32];
        text_format(name, sizeof name, "--%s", options[option].name);
        numbers[option] = (uint32_t)parse_number(name, 1, UINT32_MAX);
    }
    const char *verb = optind + 2 == count ? arguments[optind] : "", *source = arguments[count - 1];
    bool shows = !strcmp(verb, "show"),
         generates = numbers[RANKS] || numbers[PER_RANK] || numbers[MICROBATCHES];
    if ((!shows && strcmp(verb, "lower") != 0) || (generates && (!numbers[RANKS] || !numbers[MICROBATCHES])))
        return usage_error(
            "schedule takes lower or show, and a file; or a name with --ranks and --microbatches");
    convoy_schedule *given = NULL, *lowered = NULL;
    if (generates)
        convoy_schedule_generate(source, numbers[RANKS], MAX(numbers[PER_RANK], 1), numbers[MICROBATCHES],
                                 &given);
    else
        convoy_schedule_read(source, &given);
    bool as_it_is = shows && !numbers[ACTIVE] && convoy_schedule_get_shape(given).is_lowered;
    int status = EXIT_FAILURE;
    if (!as_it_is && convoy_schedule_lower(given, numbers[ACTIVE], &lowered))
        fprintf(stderr, "convoy: %s\n", convoy_schedule_error(lowered));
    else
        status = (shows ? show : print_csv)(as_it_is ? given : lowered);
    convoy_schedule_destroy(given);
    convoy_schedule_destroy(lowered);
    return status;
}

const struct command schedule_command = {
    "schedule", "Lower or draw a pipeline schedule",
    "Usage: convoy schedule lower | show FILE.csv [--max-active-stages N]\n"
    "       convoy schedule lower | show NAME --ranks P --microbatches M [--stages-per-rank V] [...]\n\n"
    "The file is in PyTorch's form. NAME is GPipe, 1F1B, Interleaved1F1B or LoopedBFS.\n\n"
    "  lower  Print it with UNSHARD, RESHARD, REDUCE_GRAD, SEND and RECV, a row for each rank\n"
    "  show   Draw its timeline, with the idle share and the peak of unsharded stages\n\n"
    "  --max-active-stages N  How many stages a rank keeps unsharded (3)\n",
    run};

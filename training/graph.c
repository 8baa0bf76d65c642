/* Node a is linked to b if b is its only user and a is the only input of b. The cuts follow such links. */
#include "base/alloc.h"
#include "base/hash.h"
#include <convoy/graph.h>
#include <stdlib.h>

#define NONE UINT32_MAX
#define SEVERAL (UINT32_MAX - 1)

struct facts {
    uint32_t input, user; /* The only one, NONE or SEVERAL. An output is a user too. */
    uint32_t parameter;   /* The one that it is computed from alone, or NONE. */
    uint32_t users;
    uint8_t cut_for; /* The piece that is given it, and need not compute it. */
};

struct splitter {
    convoy_graph *graph;
    convoy_node *nodes;
    struct facts *facts;
    uint32_t *table; /* Open addressing, with 1 + a node in each used place. */
    size_t table_size;
};

static convoy_status fault(convoy_graph *graph, uint32_t node, const char *text) {
    graph->faulty_node = node;
    graph->fault = text;
    return CONVOY_INVALID;
}

static convoy_status check(convoy_graph *graph) {
    if (graph->node_count >= SEVERAL || graph->parameter_count > graph->node_count ||
        graph->gradient_count > graph->output_count)
        return fault(graph, 0,
                     "is in a graph with more parameters than nodes, or more gradients than outputs");
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const convoy_node *node = &graph->nodes[i];
        if ((i < graph->parameter_count && node->kind != CONVOY_NODE_INPUT) ||
            (node->kind == CONVOY_NODE_INPUT && node->input_count))
            return fault(graph, i, "is a parameter but no input, or an input that has inputs");
        for (uint32_t k = 0; k < node->input_count; k++)
            if (node->inputs[k] >= i)
                return fault(graph, i, "comes before one of its inputs");
    }
    for (uint32_t i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= graph->node_count)
            return fault(graph, 0, "is in a graph with an output that is no node");
    return CONVOY_OK;
}

static uint32_t input_of(const struct splitter *s, uint32_t node, uint32_t k) {
    return s->nodes[s->nodes[node].inputs[k]].same_as;
}

static bool are_twins(const struct splitter *s, uint32_t a, uint32_t b) {
    bool same =
        s->nodes[a].operation == s->nodes[b].operation && s->nodes[a].input_count == s->nodes[b].input_count;
    for (uint32_t k = 0; same && k < s->nodes[a].input_count; k++)
        same = input_of(s, a, k) == input_of(s, b, k);
    return same;
}

static uint32_t find_twin(const struct splitter *s, uint32_t node) {
    uint64_t hash = s->nodes[node].operation;
    for (uint32_t k = 0; k < s->nodes[node].input_count; k++)
        hash = hash_bytes(&(uint32_t){input_of(s, node, k)}, sizeof(uint32_t), hash);
    size_t place = hash % s->table_size;
    while (s->table[place] && !are_twins(s, s->table[place] - 1, node))
        place = (place + 1) % s->table_size;
    s->table[place] = s->table[place] ? s->table[place] : node + 1;
    return s->table[place] - 1;
}

static void note(uint32_t *only, uint32_t node) {
    *only = *only == NONE || *only == node ? node : SEVERAL;
}

/* Merges only what is computed from one parameter alone: recomputing anything else may be meant to save
 * memory. */
static void merge(const struct splitter *s) {
    for (uint32_t i = 0; i < s->graph->node_count; i++) {
        convoy_node *node = &s->nodes[i];
        struct facts *facts = &s->facts[i];
        uint32_t parameter = i < s->graph->parameter_count ? i : NONE;
        *facts = (struct facts){NONE, NONE};
        for (uint32_t k = 0; k < node->input_count; k++) {
            note(&facts->input, input_of(s, i, k));
            note(&parameter, MIN(s->facts[input_of(s, i, k)].parameter, SEVERAL));
        }
        facts->parameter = parameter < SEVERAL ? parameter : NONE;
        bool may_merge = node->operation && node->input_count && node->kind != CONVOY_NODE_EFFECT &&
                         facts->parameter != NONE;
        node->same_as = may_merge ? find_twin(s, i) : i;
        node->pieces = 0;
    }
}

/* Those that nothing needs do not count as users. */
static void find_users(const struct splitter *s) {
    for (uint32_t i = 0; i < s->graph->output_count; i++) {
        struct facts *output = &s->facts[s->nodes[s->graph->outputs[i]].same_as];
        output->user = SEVERAL;
        output->users++;
    }
    for (uint32_t i = s->graph->node_count; i-- > 0;)
        for (uint32_t k = 0;
             (s->facts[i].users || s->nodes[i].kind == CONVOY_NODE_EFFECT) && k < s->nodes[i].input_count;
             k++) {
            struct facts *input = &s->facts[input_of(s, i, k)];
            input->users += input->user != i;
            note(&input->user, i);
        }
}

static bool is_linked(const struct splitter *s, uint32_t a, uint32_t b) {
    return a < SEVERAL && b < SEVERAL && s->facts[a].user == b && s->facts[b].input == a &&
           s->nodes[b].kind != CONVOY_NODE_EFFECT;
}

/* A gather along another dimension than the first ends in a split, its items, and their concatenation. Notes
 * that as a link. */
static void bridge_splits(const struct splitter *s) {
    for (uint32_t i = 0; i < s->graph->node_count; i++) {
        const convoy_node *node = &s->nodes[i];
        uint32_t split = node->kind == CONVOY_NODE_CONCATENATE && node->input_count
                             ? s->facts[input_of(s, i, 0)].input
                             : NONE;
        bool whole = split < SEVERAL && s->nodes[split].kind == CONVOY_NODE_SPLIT &&
                     s->facts[split].users == node->input_count;
        for (uint32_t k = 0; whole && k < node->input_count; k++) {
            uint32_t item = input_of(s, i, k);
            whole = s->nodes[item].kind == CONVOY_NODE_GETITEM && s->facts[item].input == split &&
                    s->facts[item].user == i;
        }
        if (whole) {
            s->facts[split].user = i;
            s->facts[i].input = split;
        }
    }
}

static uint32_t cut_parameter(const struct splitter *s, uint32_t parameter) {
    uint32_t cut = parameter;
    bool gathered = false;
    for (uint32_t at = parameter; is_linked(s, at, s->facts[at].user);) {
        convoy_node_kind kind = s->nodes[at = s->facts[at].user].kind;
        if (kind == CONVOY_NODE_REDUCE_SCATTER)
            break;
        gathered |= kind == CONVOY_NODE_ALL_GATHER;
        cut = gathered && kind != CONVOY_NODE_VIEW && kind != CONVOY_NODE_SPLIT ? at : cut;
    }
    return cut;
}

static uint32_t cut_gradient(const struct splitter *s, uint32_t gradient) {
    uint32_t cut = gradient;
    for (uint32_t at = gradient; s->facts[at].input < SEVERAL; at = s->facts[at].input) {
        cut = s->nodes[at].kind == CONVOY_NODE_REDUCE_SCATTER ? s->facts[at].input : cut;
        if (!is_linked(s, s->facts[at].input, at))
            break;
    }
    return cut;
}

static void need(const struct splitter *s, uint32_t node, uint32_t pieces) {
    s->nodes[node].pieces |= s->nodes[node].kind == CONVOY_NODE_INPUT ? 0 : pieces & ~s->facts[node].cut_for;
}

static void mark_pieces(const struct splitter *s) {
    const convoy_graph *graph = s->graph;
    for (uint32_t i = 0; i < graph->parameter_count; i++) {
        s->facts[graph->parameter_cuts[i] = cut_parameter(s, i)].cut_for |= CONVOY_MAIN;
        need(s, graph->parameter_cuts[i], CONVOY_PROLOGUE);
    }
    for (uint32_t i = 0; i < graph->gradient_count; i++)
        s->facts[graph->gradient_cuts[i] = cut_gradient(s, s->nodes[graph->outputs[i]].same_as)].cut_for |=
            CONVOY_EPILOGUE;
    for (uint32_t i = 0; i < graph->output_count; i++) {
        uint32_t output = s->nodes[graph->outputs[i]].same_as;
        need(s, i < graph->gradient_count ? graph->gradient_cuts[i] : output, CONVOY_MAIN);
        need(s, output, i < graph->gradient_count ? CONVOY_EPILOGUE : 0);
    }
    for (uint32_t i = graph->node_count; i-- > 0;) {
        need(s, i, s->nodes[i].kind == CONVOY_NODE_EFFECT ? CONVOY_MAIN : 0);
        for (uint32_t k = 0; k < s->nodes[i].input_count; k++)
            need(s, input_of(s, i, k), s->nodes[i].pieces);
    }
}

/* A reduce-scatter is a gradient's if only links and additions lead from it to one. The table serves as
 * marks. */
static convoy_status find_leftovers(const struct splitter *s) {
    for (uint32_t i = 0; i < s->graph->node_count; i++)
        s->table[i] = 0;
    for (uint32_t i = 0; i < s->graph->gradient_count; i++)
        s->table[s->graph->gradient_cuts[i]] = 1;
    for (uint32_t i = s->graph->node_count; i-- > 0;) {
        const convoy_node *node = &s->nodes[i];
        if (!(node->pieces & CONVOY_MAIN))
            continue;
        if (node->kind == CONVOY_NODE_ALL_GATHER && s->facts[i].parameter != NONE)
            return fault(
                s->graph, i,
                "gathers a parameter that is also used in another way, so it cannot leave the main piece");
        if (node->kind == CONVOY_NODE_REDUCE_SCATTER && s->table[i])
            return fault(
                s->graph, i,
                "scatters a gradient that is added to or used afterwards, so it cannot leave the main piece");
        for (uint32_t k = 0; s->table[i] && k < node->input_count; k++)
            s->table[input_of(s, i, k)] |= node->kind == CONVOY_NODE_ADD || s->facts[i].input < SEVERAL;
    }
    return CONVOY_OK;
}

convoy_status convoy_graph_split(convoy_graph *graph) {
    if (check(graph))
        return CONVOY_INVALID;
    size_t table_size = 2 * (size_t)graph->node_count + 1;
    struct splitter s = {graph, graph->nodes, calloc(graph->node_count + 1, sizeof *s.facts),
                         calloc(table_size, sizeof *s.table), table_size};
    convoy_status status = CONVOY_SYSTEM;
    if (s.facts && s.table) {
        merge(&s);
        find_users(&s);
        bridge_splits(&s);
        mark_pieces(&s);
        status = find_leftovers(&s);
    }
    free(s.facts);
    free(s.table);
    return status;
}

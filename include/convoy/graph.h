/* Cuts the gathering of parameters and the scattering of gradients out of a stage's graph, so that each can
 * run once for the stage and not once for each microbatch. Nothing here needs a manager. */
#ifndef CONVOY_GRAPH_H
#define CONVOY_GRAPH_H

#include <convoy/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum convoy_node_kind {
    CONVOY_NODE_OTHER = 0,
    CONVOY_NODE_INPUT,
    CONVOY_NODE_ALL_GATHER,
    CONVOY_NODE_REDUCE_SCATTER,
    CONVOY_NODE_WAIT,
    CONVOY_NODE_VIEW,
    CONVOY_NODE_SPLIT,
    CONVOY_NODE_GETITEM,
    CONVOY_NODE_CONCATENATE,
    CONVOY_NODE_ADD,
    CONVOY_NODE_EFFECT, /* It is random, or changes something. It stays in the main piece, and is never
                           merged. */
} convoy_node_kind;

enum { CONVOY_PROLOGUE = 1, CONVOY_MAIN = 2, CONVOY_EPILOGUE = 4 };

typedef struct convoy_node {
    convoy_node_kind kind;
    uint32_t operation;     /* Equal for nodes that make the same of the same inputs; or 0. */
    const uint32_t *inputs; /* Earlier nodes. */
    uint32_t input_count;

    /* Results. */
    uint32_t same_as; /* Itself, or the earlier node that replaces it. */
    uint32_t pieces;  /* Those that compute it: none, if nothing needs it. */
} convoy_node;

typedef struct convoy_graph {
    convoy_node *nodes; /* The first `parameter_count` are the parameters. */
    uint32_t node_count, parameter_count;
    const uint32_t *outputs; /* The first `gradient_count` are the gradients. */
    uint32_t output_count, gradient_count;

    /* Results, into the caller's arrays. The prologue maps the parameters to their cuts. The main piece takes
     * those and the other inputs, and returns the gradients' cuts and the other outputs. The epilogue maps
     * those cuts to the gradients. */
    uint32_t *parameter_cuts, *gradient_cuts;

    /* After CONVOY_INVALID. The text is static, and goes after the node's name. */
    uint32_t faulty_node;
    const char *fault;
} convoy_graph;

/* Equal gathers of one parameter are merged. It fails if a parameter's collective would be left in the main
 * piece. */
convoy_status convoy_graph_split(convoy_graph *graph);

#ifdef __cplusplus
}
#endif
#endif

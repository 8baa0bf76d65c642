"""Splits a torch.fx graph into its gathers, its compute and its scatters, as convoy/graph.h describes."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from convoy._native import ffi, lib
from convoy.errors import ConvoyError

_KINDS = {
    "all_gather_into_tensor": lib.CONVOY_NODE_ALL_GATHER,
    "reduce_scatter_tensor": lib.CONVOY_NODE_REDUCE_SCATTER,
    "wait_tensor": lib.CONVOY_NODE_WAIT,
    "split": lib.CONVOY_NODE_SPLIT,
    "split_with_sizes": lib.CONVOY_NODE_SPLIT,
    "chunk": lib.CONVOY_NODE_SPLIT,
    "cat": lib.CONVOY_NODE_CONCATENATE,
    "add": lib.CONVOY_NODE_ADD,
    "_unsafe_view": lib.CONVOY_NODE_VIEW,
}


class Pieces(NamedTuple):
    """Each takes its inputs one by one, and returns a tuple."""

    prologue: fx.GraphModule
    """From the parameters to their gathered forms."""
    main: fx.GraphModule
    """From those and the other inputs, to the unreduced gradients and the other outputs."""
    epilogue: fx.GraphModule
    """From the unreduced gradients to the gradients."""


def _kind(node: fx.Node) -> int:
    target: Any = node.target
    if node.op in ("placeholder", "get_attr") or target is operator.getitem:
        return int(
            {"placeholder": lib.CONVOY_NODE_INPUT, "get_attr": lib.CONVOY_NODE_OTHER}.get(
                node.op, lib.CONVOY_NODE_GETITEM
            )
        )
    if not isinstance(target, torch._ops.OpOverload):
        if (
            getattr(target, "__module__", None) in ("_operator", "math", "torch")
            and "sym" in str(type(node.meta.get("val"))).lower()
        ):
            return int(lib.CONVOY_NODE_OTHER)  # Arithmetic on symbolic sizes.
        raise ConvoyError(
            f"{node.name} is no ATen operator; trace the graph with make_fx, AOTAutograd or torch.export"
        )
    name = target._schema.name.partition("::")[2]
    if "coalesced" in name:
        raise ConvoyError(f"{node.name} is a coalesced collective; split the graph before it is bucketed")
    if name in _KINDS:
        return int(_KINDS[name])
    if node.is_impure() or target._schema.is_mutable or torch.Tag.nondeterministic_seeded in target.tags:
        return int(lib.CONVOY_NODE_EFFECT)
    return int(lib.CONVOY_NODE_VIEW if target.is_view else lib.CONVOY_NODE_OTHER)


def _operation(node: fx.Node) -> str:
    places = {each: f"<{place}>" for place, each in enumerate(node.all_input_nodes)}
    return repr((node.target, fx.map_arg((node.args, node.kwargs), places.__getitem__)))


def _build(
    module: fx.GraphModule,
    stand_ins: dict[fx.Node, fx.Node],
    inputs: Sequence[Any],
    body: Sequence[fx.Node],
    outputs: Sequence[Any],
) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[Any, fx.Node] = {}
    for node in inputs:
        known = isinstance(node, fx.Node)
        copies[node] = graph.create_node(
            "placeholder", f"{node.name if known else 'unused'}_{len(graph.nodes)}"
        )
        copies[node].meta = dict(node.meta) if known else {}
    for node in body:
        copies[node] = graph.node_copy(node, lambda each: copies[stand_ins[each]])
    graph.output(fx.map_arg(tuple(outputs), lambda each: copies[stand_ins[each]]))
    return fx.GraphModule(module, graph)


def split(module: fx.GraphModule, num_params: int, num_grads: int) -> Pieces:
    """The first `num_params` inputs are sharded parameters; the first `num_grads` outputs, gradients."""
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    nodes = inputs + [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    outputs: list[Any] = torch.utils._pytree.tree_leaves(module.graph.output_node().args)
    if not (0 <= num_params <= len(inputs) and 0 <= num_grads <= len(outputs)):
        raise ValueError(
            f"the graph has {len(inputs)} inputs and {len(outputs)} outputs, not {num_params} and {num_grads}"
        )
    numbers = {node: number for number, node in enumerate(nodes)}
    operations: dict[str, int] = {}
    described = [
        (
            _kind(node),
            operations.setdefault(_operation(node), len(operations) + 1),
            ffi.new("uint32_t[]", [numbers[each] for each in node.all_input_nodes]),
            len(node.all_input_nodes),
        )
        for node in nodes
    ]
    gradients = [
        node for node in outputs[:num_grads] if isinstance(node, fx.Node)
    ]  # A frozen parameter's is None.
    results = [numbers[node] for node in outputs if isinstance(node, fx.Node)]
    arrays = [
        ffi.new("convoy_node[]", described),
        ffi.new("uint32_t[]", results),
        ffi.new("uint32_t[]", num_params),
        ffi.new("uint32_t[]", len(gradients)),
    ]
    native, native_outputs, parameter_cuts, gradient_cuts = arrays
    graph = ffi.new(
        "convoy_graph *",
        (
            native,
            len(nodes),
            num_params,
            native_outputs,
            len(results),
            len(gradients),
            parameter_cuts,
            gradient_cuts,
        ),
    )
    if lib.convoy_graph_split(graph):
        raise ConvoyError(
            f"{nodes[graph.faulty_node].name} {ffi.string(graph.fault).decode()}"
            if graph.fault
            else "out of memory"
        )

    def piece(bit: int, takes: Sequence[Any], gives: Sequence[Any]) -> fx.GraphModule:
        return _build(
            module, stand_ins, takes, [node for node in nodes if native[numbers[node]].pieces & bit], gives
        )

    stand_ins = {node: nodes[each.same_as] for node, each in zip(nodes, native, strict=True)}
    gathered, cuts = [nodes[cut] for cut in parameter_cuts], iter(gradient_cuts)
    unreduced = [nodes[next(cuts)] if isinstance(node, fx.Node) else node for node in outputs[:num_grads]]
    return Pieces(
        piece(lib.CONVOY_PROLOGUE, inputs[:num_params], gathered),
        piece(lib.CONVOY_MAIN, gathered + inputs[num_params:], unreduced + outputs[num_grads:]),
        piece(lib.CONVOY_EPILOGUE, unreduced, outputs[:num_grads]),
    )

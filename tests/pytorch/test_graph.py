import sys
from pathlib import Path

import pytest
import torch
from torch import fx

from convoy import ConvoyError
from convoy.torch.graph import split

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def test_the_pieces_of_a_real_sharded_model_give_its_outputs(cluster):
    command = [sys.executable, Path(__file__).with_name("traced.py"), cluster.folder / "store"]
    ranks = [
        cluster.spawn("traced", [*command, rank], OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
        for rank in (0, 1)
    ]
    assert [rank.popen.wait(150) for rank in ranks] == [0, 0], ranks[0].log


class Builder:
    def __init__(self, *inputs):
        self.graph = fx.Graph()
        self.inputs = [self.graph.placeholder(name) for name in inputs]

    def __call__(self, operator, *arguments):
        return self.graph.call_function(
            operator.default if hasattr(operator, "default") else operator, arguments
        )

    def gather(self, node):
        return self(c10d.wait_tensor, self(c10d.all_gather_into_tensor, node, 2, "0"))

    def scatter(self, node):
        return self(c10d.wait_tensor, self(c10d.reduce_scatter_tensor, node, "avg", 2, "0"))

    def split(self, *outputs, parameters=1, gradients=1):
        self.graph.output(outputs)
        pieces = split(fx.GraphModule({}, self.graph), parameters, gradients)
        return [
            " ".join(
                str(node.target).split(".")[1] for node in piece.graph.nodes if node.op == "call_function"
            )
            for piece in pieces
        ]


def test_the_cuts_are_at_the_wait_and_before_the_scatter_and_views_of_inputs_stay():
    make = Builder("weight", "plain", "incoming")
    weight, plain, incoming = make.inputs
    turned = make(aten.t, make.gather(make(aten._to_copy, weight)))
    product = make(aten.mm, make(aten.mm, make(aten.t, incoming), turned), make(aten.neg, plain))
    reduced = make(c10d.wait_tensor, make(c10d.all_reduce, product, "avg", "0"))
    assert make.split(
        make(aten._to_copy, make.scatter(make(aten.t, product))), reduced, None, parameters=2, gradients=3
    ) == [
        "_to_copy all_gather_into_tensor wait_tensor",
        "t t mm neg mm all_reduce wait_tensor t",
        "reduce_scatter_tensor wait_tensor _to_copy",
    ]


def test_equal_gathers_are_merged_but_random_operators_stay_apart():
    make = Builder("weight", "x")
    first, second = (make(aten.bernoulli, make.gather(make(aten._to_copy, make.inputs[0]))) for _ in range(2))
    assert make.split(make(aten.mm, first, second))[:2] == [
        "_to_copy all_gather_into_tensor wait_tensor",
        "bernoulli bernoulli mm",
    ]


def test_gathers_that_differ_are_reported():
    make = Builder("weight")
    with pytest.raises(
        ConvoyError, match="all_gather_into_tensor.* gathers a parameter that is also used in another way"
    ):
        make.split(
            make(aten.mm, make.gather(make.inputs[0]), make.gather(make(aten._to_copy, make.inputs[0])))
        )


def test_a_gradient_that_is_scattered_twice_is_reported():
    make = Builder("weight", "x", "y")
    with pytest.raises(ConvoyError, match="scatters a gradient that is added to"):
        make.split(make(aten.add.Tensor, *map(make.scatter, make.inputs[1:])))

"""Fault-tolerant data parallelism for PyTorch. See docs/pytorch.md."""

from convoy.torch.job import Job, join
from convoy.torch.loader import Loader
from convoy.torch.local import DiLoCo, InnerStep, diloco, local_sgd
from convoy.torch.step import Mean, Step

__all__ = ["DiLoCo", "InnerStep", "Job", "Loader", "Mean", "Step", "diloco", "join", "local_sgd"]

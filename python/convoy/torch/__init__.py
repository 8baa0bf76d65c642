"""Fault-tolerant data parallelism for PyTorch. See docs/pytorch.md."""

from convoy.torch.job import Job, join
from convoy.torch.loader import Loader
from convoy.torch.step import Mean, Step

__all__ = ["Job", "Loader", "Mean", "Step", "join"]

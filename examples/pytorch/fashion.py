"""Fashion-MNIST (Zalando Research), as the Debian package dataset-fashion-mnist installs it."""

import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def _read(name: str, header_bytes: int) -> torch.Tensor:
    content = bytearray(gzip.decompress((FOLDER / name).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


def load(part: str) -> TensorDataset:
    """`part` is "train" or "t10k"."""
    images = _read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 28 * 28)
    return TensorDataset((images.float() - 73) / 90, _read(f"{part}-labels-idx1-ubyte.gz", 8).long())


def make_model() -> nn.Sequential:
    return nn.Sequential(nn.Linear(28 * 28, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10))


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    images, labels = load("t10k").tensors
    return float((model.eval()(images).argmax(1) == labels).float().mean())

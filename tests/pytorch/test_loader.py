import contextlib
import os
import time

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import convoy.torch
from tests.support.cluster import wait_until


class Numbers(Dataset):
    """Leaves a file for each sample that is read."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 23

    def __getitem__(self, index):
        (self.folder / f"{index}-{os.getpid()}-{time.monotonic_ns()}").touch()
        return index


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(23))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("streamed", [False, True])
def test_each_epoch_has_each_sample_once_through_a_new_deal_and_a_discard(
    replicas, tmp_path, streamed, workers
):
    def train(place, **options):
        loaded = {}
        with contextlib.suppress(convoy.Departure), convoy.torch.join(nn.Linear(1, 1), **options) as job:
            loader = job.loader(
                Stream() if streamed else Numbers(tmp_path), batch_size=2, num_workers=workers
            )
            for step in job.steps(30):
                data = {batch: loader[batch].tolist() for batch in step.batches}
                if step.index == 2 and place == 0:
                    job.leave()
                if step.index == 5 and not step.retries:
                    step.veto("once")
                if step.commit():
                    loaded |= data
        return loaded

    first, second = replicas(2, train)
    assert (len(first), len(second)) == (3, 30)
    epochs = [
        [sample for batch in range(start, start + 12) for sample in (first | second)[batch]]
        for start in (0, 12)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23))
    assert (epochs[0] == epochs[1]) == streamed


def test_workers_read_ahead_and_read_nothing_twice(tmp_path):
    with convoy.torch.join(nn.Linear(1, 1)) as job:
        loader = job.loader(Numbers(tmp_path), batch_size=1, num_workers=2, shuffle=False)
        assert loader.batches_per_epoch == 23
        for step in job.steps(10):
            assert loader[step.batches[0]] == step.index
            wait_until(
                lambda index=step.index: any(tmp_path.glob(f"{min(index + 3, 9)}-*")), "a later sample"
            )
            step.commit()
    assert sorted(int(path.name.split("-")[0]) for path in tmp_path.iterdir()) == list(range(10))


def test_a_stream_can_go_back_further_than_it_remembers():
    loader = convoy.torch.join(nn.Linear(1, 1)).loader(Stream(), batch_size=1)
    assert torch.cat([loader[batch] for batch in (100, 99, 1, 2)]).tolist() == [100 % 23, 99 % 23, 1, 2]

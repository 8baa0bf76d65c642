"""What `.grad` holds after a commit. Replicas are threads, and plain PyTorch is the reference."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import convoy.torch
from convoy._native import lib
from tests.support.cluster import wait_until

SMALL_BUCKETS = {"bucket_bytes": 512}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.sometimes = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.last, self.never = nn.Linear(16, 1), nn.Linear(16, 16)

    def forward(self, batch, reentrant=None):
        hidden = self.first(torch.randn(4, 8, generator=torch.Generator().manual_seed(batch)))
        for _ in range(2):
            hidden = (
                self.tied(hidden)
                if reentrant is None
                else checkpoint(self.tied, hidden, use_reentrant=reentrant)
            )
        return self.last(self.sometimes(hidden) if batch % 3 == 1 else hidden).square().mean()


def plain(step, model, batch):
    model(batch).backward()


def twice(step, model, batch):
    (model(batch) / 2).backward()
    step.backward(model(batch) / 2)


HABITS = {
    "plain": plain,
    "overlapped": lambda step, model, batch: step.backward(model(batch)),
    "two plain passes": lambda step, model, batch: [(model(batch) / 2).backward() for _ in range(2)],
    "a plain pass first": twice,
    "reentrant checkpoints": lambda step, model, batch: step.backward(model(batch, reentrant=True)),
    "other checkpoints": lambda step, model, batch: step.backward(model(batch, reentrant=False)),
    "zero_grad of its own": lambda step, model, batch: [
        batch == step.batches[0] and model.zero_grad(),
        plain(step, model, batch),
    ],
}


def assert_gradients_are_the_mean(model, batches, weights=None):
    reference, weights = copy.deepcopy(model), weights or [1] * len(batches)
    reference.zero_grad()
    for batch, weight in zip(batches, weights, strict=True):
        (reference(batch) * weight / sum(weights)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("batches_per_step", [1, 5])
@pytest.mark.parametrize("habit", HABITS)
def test_every_replica_gets_the_mean_and_unused_parameters_get_none(
    replicas, habit, batches_per_step, in_place
):
    """With one batch per step, two of the three replicas run no backward pass at all."""

    def train(_place, **options):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        with convoy.torch.join(
            model, optimizer, batches_per_step=batches_per_step, in_place=in_place, **SMALL_BUCKETS, **options
        ) as job:
            for step in job.steps(4):
                untouched = model.never.weight.clone()
                for batch in step.batches:
                    HABITS[habit](step, model, batch)
                assert step.commit()
                assert_gradients_are_the_mean(model, job.progress["batches"])
                optimizer.step()
                assert torch.equal(model.never.weight, untouched)
        return model.state_dict()

    first, *others = replicas(3, train)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_weights_make_the_mean_one_over_tokens_and_metrics_are_averaged(replicas):
    def train(_place, **options):
        model, leads = Net(), []
        with convoy.torch.join(model, batches_per_step=3, **SMALL_BUCKETS, **options) as job:
            for step in job.steps(2):
                for batch in step.batches:
                    step.backward(model(batch), weight=torch.tensor(1 + batch))
                mean = step.mean(sum(step.batches))
                with pytest.raises(convoy.ConvoyError, match="only after"):
                    float(mean)
                assert step.commit()
                batches = job.progress["batches"]
                assert_gradients_are_the_mean(model, batches, [1 + batch for batch in batches])
                assert f"{mean:.1f}" == f"{batches[1]}.0"
                leads.append(step.is_leader)
        return leads

    assert replicas(2, train) == [[True, True], [False, False]]


def test_an_unused_parameter_does_not_end_the_overlap():
    """The unused layer's bucket is the first to leave. A later one must arrive before the pass ends."""
    model = Net()
    with convoy.torch.join(model, **SMALL_BUCKETS) as job:
        for step in job.steps(1):
            assert lib.convoy_buckets_count(job._gradients._buckets) > 3
            mean = job._gradients._means[2]

            def await_mean(_gradient, mean=mean):
                wait_until(lambda: bool(mean.any()), "the tied layer's mean", 10)

            model.first.weight.register_hook(await_mean)
            step.backward(model(0))
            assert step.commit()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("late", ["step.backward", "loss.backward", "another parameter", "clipping"])
def test_a_gradient_that_changes_after_its_bucket_left_raises(late, in_place):
    model = Net()
    with (
        pytest.raises(convoy.ConvoyError, match="after its bucket had left"),
        convoy.torch.join(model, in_place=in_place, **SMALL_BUCKETS) as job,
    ):
        for step in job.steps(1):
            step.backward(model(0))
            if late == "step.backward":
                step.backward(model(0))
            elif late == "clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            else:
                (model(0) if late == "loss.backward" else model.never.weight.sum()).backward()
            step.commit()


def test_a_replica_without_batches_can_step_its_scaler(replicas):
    def train(_place, **options):
        model, scaler = Net(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with convoy.torch.join(model, optimizer, scaler=scaler, max_replicas=1, **options) as job:
            for step in job.steps(5):
                for batch in step.batches:
                    step.backward(scaler.scale(model(batch) * (float("inf") if batch == 2 else 1)))
                assert step.commit()
                scaler.step(optimizer)
                scaler.update()
        return model.state_dict(), scaler.get_scale()

    active, spare = replicas(2, train)
    torch.testing.assert_close(spare, active, rtol=0, atol=0)
    assert active[1] == 2.0**17  # Grown twice, and backed off once.


def test_a_discarded_step_leaves_no_gradient_and_no_trace_in_the_buffers():
    model = nn.BatchNorm1d(3)
    with convoy.torch.join(model) as job:
        for step in job.steps(1):
            step.backward(model(torch.randn(4, 3)).sum())
            if not step.retries:
                step.veto("once")
            assert step.commit() == bool(step.retries) == (model.weight.grad is not None)
            assert model.num_batches_tracked == step.retries


def test_the_plain_collectives(replicas):
    def train(place, **options):
        with convoy.torch.join(nn.Linear(1, 1), **options) as job:
            for step in job.steps(1):
                own, seen = torch.tensor([1.0, 2.0]) * (place + 1), []
                mean, most, gathered = torch.empty(2), torch.empty(2), torch.empty(4)
                part, swapped, received, shared = torch.empty(1), torch.empty(2), torch.empty(2), own.clone()
                future = step.allreduce(own, out=mean)
                future.then(lambda ok, seen=seen, mean=mean: seen.append((ok, mean.tolist())))
                assert future.wait(30) and future.done()
                step.allreduce(own, "max", out=most)
                step.allgather(own, gathered)
                step.reduce_scatter(own, part, "sum")
                step.alltoall(own, swapped)
                step.broadcast(shared, 1)
                step.send(own, 1 - place)
                last = step.receive(received, 1 - place)
                with pytest.raises(TypeError, match="contiguous"):
                    step.allreduce(torch.zeros(2, 2).t()[0])
                assert step.commit()
        assert last.wait() and seen == [(True, [1.5, 3])]
        return [tensor.tolist() for tensor in (most, gathered, part, swapped, shared, received)]

    assert replicas(2, train) == [
        [[2, 4], [1, 2, 2, 4], [3], [1, 2], [2, 4], [2, 4]],
        [[2, 4], [1, 2, 2, 4], [6], [2, 4], [2, 4], [1, 2]],
    ]


def test_gradients_outlive_the_job():
    model = Net()
    with convoy.torch.join(model) as job:
        for step in job.steps(1):
            step.backward(model(0))
            step.commit()
    del job, step
    gc.collect()
    assert_gradients_are_the_mean(model, [0])


def test_misuse_is_named():
    model = Net()
    with pytest.raises(TypeError, match="there is no option 'min_replica'"):
        convoy.torch.join(model, min_replica=2)
    with (
        pytest.raises(convoy.ConvoyError, match="must be 1 without a lighthouse"),
        convoy.torch.join(model, min_replicas=2) as job,
    ):
        next(job.steps(1))
    with (
        pytest.raises(convoy.ConvoyError, match=r"commit\(\) was not called"),
        convoy.torch.join(model) as job,
    ):
        list(job.steps(2))
    with pytest.raises(convoy.ConvoyError, match="frozen"), convoy.torch.join(model) as job:
        model.first.requires_grad_(False)
        next(job.steps(1))
    sparse = nn.Embedding(3, 3, sparse=True)
    with pytest.raises(TypeError, match="gradient of weight must be dense"), convoy.torch.join(sparse) as job:
        step = next(job.steps(1))
        sparse(torch.tensor(1)).sum().backward()
        step.commit()

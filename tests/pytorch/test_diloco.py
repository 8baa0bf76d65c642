"""DiLoCo and LocalSGD, with replicas as threads."""

import copy
import json
import threading
import time

import pytest
import torch
from torch import nn

import convoy.torch
from tests.support.cluster import ROOT

REFERENCES = ROOT.parent / "shared/data/diloco"
needs_references = pytest.mark.skipif(not REFERENCES.exists(), reason="torchft's reference runs are not here")


def two_ones(delay=0, mix=0, **options):
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    settings = dict(sync_every=6, fragments=2, outer_lr=2, outer_momentum=0, sync_delay=delay, mix=mix)
    return model, convoy.torch.diloco(model, **settings, **options)


def record(model, job, first, last, each=lambda step: None):
    """The local and the global weights before each inner step from `first` to `last`. Every gradient is 2."""
    local, shared = [], {}
    for step in job.steps():
        if step.index < first:
            continue
        if step.index % 3 == 0:
            shared[len(local)] = [weight.item() for weight in job.global_weights().values()]
        local.append([weight.item() for weight in model])
        if step.index == last:
            return local, shared
        each(step)
        for weight in model:
            weight.detach().sub_(2)


def reference(name, replica):
    (tables,) = json.loads((REFERENCES / f"{name}.json").read_text())[replica]
    return [
        {int(t): [row[f"layers.{i}.weight"][0][0] for i in (0, 1)] for t, row in tables[table].items()}
        for table in ("history", "global_parameter_history")
    ]


@needs_references
@pytest.mark.parametrize("case", range(6))
def test_the_reference_runs_are_reproduced(replicas, case):
    def train(_place, **options):
        model, job = two_ones(case // 3, case % 3 / 2, **options)
        with job:
            return record(model, job, 6, 21)

    for place, (local, shared) in enumerate(replicas(2, train)):
        history, global_history = reference(f"updates_{case}", place)
        assert dict(enumerate(local)) == history
        assert shared.items() >= global_history.items()


@needs_references
def test_the_reference_recovery_is_reproduced(replicas):
    both_there = threading.Barrier(2, timeout=60)  # Once one has gone, the other could not enter the step.

    def train(place, **options):
        def meet_at_six(step):
            if step.index == 6 and not place:
                both_there.wait()

        for last in (6, 21) if place else (21,):
            model, job = two_ones(min_replicas=2, **options)
            with job:
                tables = record(model, job, 0, last, meet_at_six)
                both_there.wait()
        return tables

    for place, (local, shared) in enumerate(replicas(2, train)):
        history, global_history = reference("failure_recovery_0", place)
        # torchft's newcomer first takes three steps on weights that it then drops. Ours heals without them.
        skipped = 3 * place
        assert list(history.values())[skipped:] == local
        assert all(shared[t - skipped] == row for t, row in global_history.items() if t >= skipped)


@pytest.mark.parametrize("count", [1, 3])
def test_a_failed_commit_resets_the_fragment_and_is_tried_again(replicas, count):
    def train(place, **options):
        (model, job), indices = two_ones(1, 0.5, **options), []

        def veto_the_second(step):
            indices.append(step.index)
            if len(indices) == 4 and place == 0:
                job.veto("told to")

        with job:
            return record(model, job, 0, 9, veto_the_second)[0], indices

    for local, indices in replicas(count, train):
        assert local[3::3] == [[-6, -5], [-12, 1], [-18, -6], [-30.5, -12]]
        assert indices == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8]


def odd_model(dtype=torch.float32):
    model = nn.ModuleList([nn.Linear(7, 301), nn.Conv2d(3, 5, 3), nn.Linear(1, 1), nn.Linear(13, 3)])
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(noise(parameter, number))
    return model.to(dtype, memory_format=torch.channels_last)


def noise(like, seed):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


def inner_step(model, batch):
    for parameter in model.parameters():
        parameter.detach().add_(noise(parameter, batch).to(parameter.dtype), alpha=0.1)


def plain_diloco(count, syncs, period, delay, mix, groups, **outer):
    """With PyTorch's own optimizer as the outer one. Returns the global model."""
    shared = odd_model()
    models = [copy.deepcopy(shared) for _ in range(count)]
    optimizer = torch.optim.SGD(shared.parameters(), **outer)
    for sync in range(syncs):
        fragment = [[*groups(model)[sync % len(groups(model))].parameters()] for model in (shared, *models)]
        for inner in range(period):
            for place, model in enumerate(models):
                inner_step(model, (sync * count + place) * period + inner)
            for weight, *locals_ in zip(*fragment, strict=True) if inner == period - delay - 1 else ():
                weight.grad = sum(weight.detach() - local.detach() for local in locals_) / count
        optimizer.step()
        optimizer.zero_grad()
        for weight, *locals_ in zip(*fragment, strict=True):
            for local in locals_:
                local.detach().copy_(weight.detach().lerp(local.detach(), mix))
    return shared


def run_odd(replicas, make_job, steps, dtype=torch.float32):
    def train(_place, **options):
        model = odd_model(dtype)
        with make_job(model, **options) as job:
            for step in job.steps(steps):
                inner_step(model, *step.batches)
        return model.state_dict()

    first, *others = replicas(3, train)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return first


def halves(model):
    return [model[::2], model[1::2]]


@pytest.mark.parametrize(
    "extra, dtype, tolerance",
    [
        ({"bucket_bytes": 333}, torch.float32, 1e-5),
        ({}, torch.bfloat16, 0.2),
        ({"compression": "int8", "error_feedback": True, "bucket_bytes": 3000}, torch.float32, 0.02),
    ],
)
def test_unequal_changes_in_several_buckets_match_plain_pytorch(replicas, extra, dtype, tolerance):
    def make_job(model, **options):
        return convoy.torch.diloco(
            model, sync_every=8, fragments=halves(model), sync_delay=1, mix=0.25, **extra, **options
        )

    expected = plain_diloco(3, 7, 4, 1, 0.25, halves, lr=0.7, momentum=0.9, nesterov=True)
    result = run_odd(replicas, make_job, 28, dtype)
    torch.testing.assert_close(result, expected.state_dict(), rtol=0, atol=tolerance, check_dtype=False)


def test_local_sgd_averages_the_weights(replicas):
    result = run_odd(
        replicas, lambda model, **options: convoy.torch.local_sgd(model, sync_every=3, **options), 9
    )
    torch.testing.assert_close(result, plain_diloco(3, 3, 3, 0, 0, lambda model: [model], lr=1).state_dict())


def test_local_sgd_keeps_its_weights_when_a_sync_fails():
    model, seen = nn.ParameterList([torch.zeros(1)]), []
    with convoy.torch.local_sgd(model, sync_every=2) as job:
        for step in job.steps(2):
            if not seen:
                job.veto("told to")
            seen.append((step.index, model[0].item()))
            model[0].detach().add_(1)
    assert seen == [(0, 0), (1, 1), (0, 2), (1, 3)]


@pytest.mark.parametrize("backend", ["socket", "gloo"])
def test_inner_steps_go_on_while_a_peer_is_stalled(replicas, backend):
    got_to_the_end = threading.Event()

    def train(place, **options):
        model = nn.Linear(500, 500)
        with convoy.torch.diloco(model, sync_every=6, sync_delay=4, backend=backend, **options) as job:
            for step in job.steps(12):
                if (place, step.index) == (0, 11):  # Four steps after its prepare.
                    got_to_the_end.set()
                if (place, step.index) == (1, 6):
                    assert got_to_the_end.wait(40)
        return model.weight

    assert torch.equal(*replicas(2, train))


def test_a_slow_replica_is_waited_for_beyond_the_stall_timeout(replicas):
    def train(place, **options):
        with convoy.torch.diloco(
            nn.Linear(2, 2), sync_every=50, heartbeat_timeout_ms=1000, stall_timeout_ms=1000, **options
        ) as job:
            for _ in job.steps(50):
                time.sleep(0.05 * place)
            return job.progress["contributors"]

    assert replicas(2, train) == [2, 2]


def test_a_checkpoint_resumes_to_the_same_bits_with_scheduler_and_loader(tmp_path):
    def train(stop, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Linear(9, 1).requires_grad_(False))
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: 1 / (1 + index))
        with convoy.torch.diloco(
            model, optimizer, scheduler, sync_every=6, fragments=3, mix=0.5, **options
        ) as job:
            loader = job.loader(torch.randn(64, 4), 8)
            for step in job.steps(24):
                assert scheduler.last_epoch == step.index
                if step.index == stop:
                    job.leave()
                model(loader[step.batches[0]]).square().mean().backward()
                optimizer.step()
        return model.state_dict()

    with pytest.raises(convoy.Departure):
        train(9, checkpoint_dir=tmp_path)
    torch.testing.assert_close(train(9, checkpoint_dir=tmp_path), train(None), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"fragments": 4}, "multiple of fragments"),
        ({"sync_delay": 6}, "sync_delay .6. must be below"),
        ({"sync_delay": -1}, "not negative"),
        ({"mix": 1.5}, "mix .1.5. must be from 0 to 1"),
        ({"fragments": [[]]}, "weight must be in one fragment"),
        ({"fragments": 3}, "fragment 0 of 3 is empty"),
        ({"sync_every": 5}, "must be a multiple of 5"),
        ({"compression": "int4"}, "no compression 'int4'"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with (
        pytest.raises((ValueError, convoy.ConvoyError), match=message),
        convoy.torch.diloco(nn.Linear(1, 1), **{"sync_every": 6} | settings) as job,
    ):
        next(job.steps(12))

import pytest
import torch
from torch import nn

import convoy.torch


def uniform(place, count, scale):
    return torch.rand(count, generator=torch.Generator().manual_seed(place + count)) * scale


@pytest.mark.parametrize("compression, tolerance", [("int8", 0.02), ("fp8", 0.04), ("bf16", 0.004)])
def test_the_error_is_within_that_of_torchft(replicas, compression, tolerance):
    """Its measure and its cases. It allows 0.04."""
    cases = [(count, scale) for count in (256, 1024, 2048) for scale in (1, 100, 1000)]

    def train(place, **options):
        results = [uniform(place, *case) for case in cases]
        with convoy.torch.join(nn.Linear(1, 1), **options) as job:
            for step in job.steps(1):
                for result in results:
                    step.allreduce(result, compression=compression)
                assert step.commit()
        return results

    errors = []
    for case, ours, theirs in zip(cases, *replicas(2, train), strict=True):
        expected = (uniform(0, *case) + uniform(1, *case)) / 2
        errors.append(((expected - ours).abs() / (expected + 1e-7)).mean().item())
        assert torch.equal(ours, theirs)
    print(f"{compression}: at most {max(errors):.4f}")
    assert 0 < max(errors) <= tolerance


def test_fp8_is_e4m3_and_extreme_values_stay_finite():
    codes = torch.arange(0x7E, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = torch.cat([torch.tensor([416.0]), torch.rand(127).pow(8) * 416])
    extremes = torch.tensor([torch.finfo().max, -torch.finfo().max, 0, 1e-45])
    with convoy.torch.join(nn.Linear(1, 1)) as job:
        for step in job.steps(1):
            results = [-codes, between.clone(), extremes.clone(), extremes[2:].clone()]
            for result in results:
                step.allreduce(result, compression="fp8")
            step.commit()
    assert torch.equal(results[0], -codes) and torch.equal(
        results[1], between.to(torch.float8_e4m3fn).float()
    )
    torch.testing.assert_close(results[2:], [extremes, extremes[2:]], rtol=1e-4, atol=1e-38)


def test_error_feedback_loses_nothing_and_counts_only_committed_steps(replicas):
    def train(place, **options):
        gradient, residual, mean, total = uniform(place, 1000, 1).pow(9), *torch.zeros(3, 1000)
        with convoy.torch.join(nn.Linear(1, 1), **options) as job:
            for step in job.steps(20):
                before = residual.clone()
                step.allreduce(gradient, out=mean, compression="int8", residual=residual).wait()
                if place and step.index % 3 == 0 and not step.retries:
                    step.veto("told to")
                if step.commit():
                    total += mean
                else:
                    assert torch.equal(residual, before)
        return gradient, residual, total

    gradients, residuals, totals = zip(*replicas(2, train), strict=True)
    assert sum(residuals).abs().max() > 1e-3
    torch.testing.assert_close(2 * totals[0] + sum(residuals), 20 * sum(gradients), rtol=0, atol=1e-4)


def test_gradients_are_compressed_only_on_request(replicas):
    def train(place, compression, **options):
        model = nn.Linear(999, 1, bias=False)
        with convoy.torch.join(
            model, compression=compression, error_feedback=bool(compression), **options
        ) as job:
            for step in job.steps(1):
                step.backward(model(uniform(place, 999, 1)).sum())
                step.commit()
        return model.weight.grad[0]

    expected = (uniform(0, 999, 1) + uniform(1, 999, 1)) / 2
    assert torch.equal(replicas(2, lambda place, **options: train(place, None, **options))[0], expected)
    assert (
        0
        < (replicas(2, lambda place, **options: train(place, "int8", **options))[0] - expected).abs().max()
        < 0.01
    )


def test_members_that_disagree_about_compression_get_an_error(replicas):
    def train(place, **options):
        try:
            with convoy.torch.join(
                nn.Linear(9, 9), compression="fp8" if place == 1 else None, **options
            ) as job:
                for step in job.steps(1):
                    step.commit()
        except convoy.ConvoyError as error:
            return str(error)

    first, odd, last = replicas(3, train)
    assert first is last is None and "all-reduce (mean, as fp8)" in odd

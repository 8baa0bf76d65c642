"""State on its way to a joiner or through a checkpoint."""

import math
import shutil
import threading
from collections import Counter, OrderedDict, defaultdict

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import convoy.torch
from convoy.torch import tagged
from tests.support.cluster import ROOT


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
        assert torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs or (math.isnan(ours) and math.isnan(theirs))


def test_every_type_comes_back_as_it_was_and_in_memory_of_its_own():
    state = {
        3: (1, [2.5, None], "ü\0", b"\xff", 10**30),
        (1, "a"): Counter({30: 1, 80: 2}),
        "numbers": [math.inf, -math.inf, math.nan, 0.1, True],
        "tensor": OrderedDict(
            float=1, set={1, 2}, size=torch.Size([2]), nested=defaultdict(list, a=[torch.float16])
        ),
        "tensors": [
            torch.tensor(3.0),
            torch.tensor(True),
            torch.empty(0, 3, dtype=torch.int8),
            torch.randn(3, dtype=torch.complex64),
            torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            torch.randn(3, 2).t(),
        ],
        1: torch.ones(1),
        "1": torch.zeros(1),
    }
    staged = {name: tensor.clone().flatten() for name, tensor in tagged.encode(state, "state", []).items()}
    loaded = tagged.decode(staged.__getitem__, [])
    for tensor in staged.values():
        tensor.fill_(7)
    assert_same(loaded, state)


def test_a_subclass_is_described_as_the_plain_tensor_that_a_joiner_gets():
    """Or the audit would find that the two differ."""

    class Marked(torch.Tensor):
        pass

    plain = [torch.ones(2), torch.ones(2)]
    marked = [tensor.as_subclass(Marked) for tensor in plain]
    assert_same(*(tagged.encode(state, "state", [])[tagged.DESCRIPTION] for state in (plain, marked)))


def test_an_unknown_type_is_refused_by_name_at_join():
    with pytest.raises(TypeError, match=r"extra/settings/lock is a _thread\.lock"):
        convoy.torch.join(nn.Linear(1, 1), extra={"settings": {"lock": threading.Lock()}})


class WideMoments(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault(
                "moment", torch.zeros_like(parameter, dtype=torch.float32)
            )
            parameter.data -= self.param_groups[0]["lr"] * moment.lerp_(parameter.grad.float(), 0.123)


def warm_up_then_decay(optimizer):
    parts = [schedules.LinearLR(optimizer, 0.1, total_iters=2), schedules.CosineAnnealingLR(optimizer, 9)]
    return schedules.SequentialLR(optimizer, parts, [2])


RECIPES = {
    "fused Adam, MultiStepLR": (
        lambda p: optim.Adam(p, fused=True),
        lambda o: schedules.MultiStepLR(o, [2, 5]),
    ),
    "AdamW, SequentialLR": (optim.AdamW, warm_up_then_decay),
    "SGD, OneCycleLR": (lambda p: optim.SGD(p, momentum=0.9), lambda o: schedules.OneCycleLR(o, 0.1, 9)),
    "Adafactor, LambdaLR": (optim.Adafactor, lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step))),
    "f32 moments of bf16 weights": (WideMoments, lambda o: schedules.StepLR(o, 2)),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_is_bit_equal_to_an_unbroken_one(tmp_path, recipe):
    def train(steps, seed, **options):
        torch.manual_seed(seed)
        dtype = torch.bfloat16 if "bf16" in recipe else torch.float32
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(
            dtype, memory_format=torch.channels_last
        )
        temperature = nn.Parameter(torch.rand((), dtype=dtype))
        optimizer = RECIPES[recipe][0]([*model.parameters(), temperature])
        scheduler, seen = RECIPES[recipe][1](optimizer), []
        extra = {"seen": seen, "count": 0, "average": optim.swa_utils.AveragedModel(model)}
        with convoy.torch.join(model, optimizer, scheduler, extra=extra, **options) as job:
            for step in job.steps(steps):
                images = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(step.batches[0]))
                step.backward((model(images.to(dtype)) * temperature).exp().mean())
                assert step.commit()
                optimizer.step()
                scheduler.step()
                extra["average"].update_parameters(model)
                extra["count"] += 1
                seen += step.batches
        return (
            [thing.state_dict() for thing in (model, optimizer, scheduler, extra["average"])],
            temperature,
            seen,
            extra["count"],
        )

    train(3, seed=0, checkpoint_dir=tmp_path)
    assert_same(train(8, seed=1, checkpoint_dir=tmp_path), train(8, seed=0))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: nn.Conv2d(2, 4, 2),
            r'"weight" of the model as \S+32\[4, 2, 2, 2\], but the job has \S+32\[3, 2, 2, 2\]',
        ),
        (lambda: nn.Conv2d(2, 3, 2, bias=False), '"bias" of the model as no such tensor'),
        (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), "with strides"),
    ],
)
def test_another_model_is_refused_and_the_job_goes_on(replicas, other, message):
    def train(place, **options):
        with convoy.torch.join(other() if place else nn.Conv2d(2, 3, 2), **options) as job:
            if place:
                with pytest.raises(convoy.ConvoyError, match=message):
                    next(job.steps(2))
                return None
            return [step.commit() for step in job.steps(2)]

    assert replicas(2, train) == [[True, True], None]


def test_weights_that_are_mapped_from_a_file_need_not_be_aligned(replicas):
    def train(place, **options):
        model = nn.Linear(5, 1, bias=False)
        model.weight.data = (
            torch.frombuffer(bytearray(21), dtype=torch.float32, offset=1).fill_(place + 1).view(1, 5)
        )
        with convoy.torch.join(model, **options) as job:
            assert all(step.commit() for step in job.steps(2))
        return model.weight.tolist()

    assert replicas(2, train) == [[[1] * 5]] * 2


def test_parameters_that_move_or_are_replaced_between_steps_are_saved_as_they_are_now(tmp_path):
    def train(steps, **options):
        torch.manual_seed(steps)
        model = nn.ParameterList([torch.rand(3), torch.rand(2, 2), nn.Parameter(torch.rand(5), False)])
        with convoy.torch.join(model, checkpoint_dir=tmp_path, **options) as job:
            for step in job.steps(steps):
                if step.index == 3:
                    return [parameter.detach().clone() for parameter in model], model[0]._version
                assert step.commit()
                model[0].data = model[0].data + 1
                model[1].data = model[1].data.t().contiguous()
                model[2] = nn.Parameter(model[2] * 2, False)
        return list(map(torch.detach, model))

    saved = train(3, checkpoint_every=1)
    loaded, version = train(4)
    assert_same(loaded, saved)
    assert version > 0  # Or a cache that is keyed on it would go stale.


@pytest.mark.parametrize("hook", ["pre", "post", "override"])
def test_a_model_that_takes_part_in_its_load_sees_its_whole_state(tmp_path, hook):
    seen = []

    class Watching(nn.Linear):
        def _load_from_state_dict(self, state, *rest):
            seen.append(state["0.weight"].item())
            super()._load_from_state_dict(state, *rest)

    for steps in (1, 2):
        model = nn.Sequential((Watching if hook == "override" else nn.Linear)(1, 1))
        nn.init.constant_(model[0].weight, steps)
        if hook == "pre":
            model[0].register_load_state_dict_pre_hook(
                lambda _, state, *rest: seen.append(state["0.weight"].item())
            )
        if hook == "post":
            model[0].register_load_state_dict_post_hook(lambda module, _: seen.append(module.weight.item()))
        with convoy.torch.join(model, checkpoint_dir=tmp_path) as job:
            assert all(step.commit() for step in job.steps(steps))
    assert seen == [1]


def train_the_sample(steps, folder):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).to(memory_format=torch.channels_last)
    optimizer = optim.SGD(model.parameters(), 0.5, momentum=0.5)
    extra = {"seen": {0: (b"a", 0.5)}, "flags": torch.zeros(2, dtype=torch.bool)}
    with convoy.torch.join(model, optimizer, extra=extra, checkpoint_dir=folder) as job:
        for step in job.steps(steps):
            if step.index == 1:
                assert job.progress["committed"] == 0
                return model, optimizer, extra
            model[0].weight.data.copy_(torch.arange(16).view(2, 2, 2, 2))
            step.backward(model[0].weight.sum())
            assert step.commit()
            optimizer.step()
            model[1].running_mean += 3
            extra["seen"][1], extra["flags"][1] = None, True


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The sample is from `train_the_sample(1, folder)`."""
    shutil.copytree(ROOT / "tests/data/format-1-pytorch", tmp_path / "store")
    model, optimizer, extra = train_the_sample(2, tmp_path / "store")
    assert model[0].weight.flatten().tolist() == [number - 0.5 for number in range(16)]
    assert_same(optimizer.state[model[0].weight]["momentum_buffer"], torch.ones_like(model[0].weight))
    assert model[1].running_mean.tolist() == [3, 3]
    assert_same(extra, {"seen": {0: (b"a", 0.5), 1: None}, "flags": torch.tensor([False, True])})

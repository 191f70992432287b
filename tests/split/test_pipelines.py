"""A pipeline of 2 stages by 2 replicas trains as one process does, and has one checkpoint."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

import distopt
from tests.old_torch import IS_OLD
from tests.places import own_device
from tests.ranks import on_devices, rank
from tests.runtime.oracle import FAST, OPTIMIZERS, build, everyones, possible_here
from tests.split.layouts import Block, mesh, whole

two_by_two = on_devices(4)
CLIP = {"clip": {"max_norm": 0.05}}
ZERO3 = {"sharded": {"stage": 3}}
# For each of the two ranks of a replica, the numbers of its stages.
SCHEDULES = {
    "ScheduleGPipe": [[0], [1]],
    "Schedule1F1B": [[0], [1]],
    "ScheduleInterleaved1F1B": [[0, 2], [1, 3]],
    "ScheduleInterleavedZeroBubble": [[0, 2], [1, 3]],
    "ScheduleZBVZeroBubble": [[0, 3], [1, 2]],
}
in_a_v = pytest.mark.skipif(IS_OLD, reason="this torch sends from a rank to itself, which Gloo cannot")
V_SHAPED = pytest.param("ScheduleZBVZeroBubble", marks=in_a_v)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({str(number): Block() for number in range(4)})

    def forward(self, x):
        return functools.reduce(lambda x, layer: layer(x), self.layers.values(), x)

    def part(self, stage, count):
        for name in [name for name in self.layers if int(name) * count // 4 != stage]:
            del self.layers[name]
        return self


def batch(step, replica):
    x = torch.randn(8, 9, generator=torch.Generator().manual_seed(10 * step + replica), dtype=torch.float64)
    return x.to(own_device()), x.flip(1).to(own_device())


def mse(output, target):
    return (output - target).square().mean()


def two_groups(rule, params):
    params = list(params)
    groups = [
        {"params": [p for p in params if p.ndim > 1]},
        {"params": [p for p in params if p.ndim == 1], "lr": 0.1},
    ]
    return OPTIMIZERS[rule](groups)


class Run:
    def __init__(self, kind="Schedule1F1B", strategy=(), rule="sgd", change=lambda module: module):
        self.replica, self.place = divmod(rank(), 2)
        numbers, self.strategy = (
            SCHEDULES[kind][self.place],
            {"timeout_s": 30} | possible_here(dict(strategy)),
        )
        count, group = 2 * len(numbers), mesh(2, 2)["inner"].get_group()
        self.modules = [change(build(Model, seed=self.replica).part(number, count)) for number in numbers]
        pairs = zip(self.modules, numbers, strict=True)
        stages = [
            pipelining.PipelineStage(one, number, count, own_device(), group=group) for one, number in pairs
        ]
        self.first, self.last = 0 in numbers, count - 1 in numbers
        self.schedule = getattr(pipelining, kind)(stages if count > 2 else stages[0], 4, loss_fn=mse)
        self.reference = build(Model)
        self.plain = two_groups(rule, self.reference.parameters())
        optimizer = two_groups(rule, (param for one in self.modules for param in one.parameters()))
        self.model = self.modules if count > 2 else self.modules[0]
        self.optimizer = distopt.wrap(self.model, optimizer, self.strategy, pipeline=self.schedule)

    def run(self, step, call="step"):
        x, target = batch(step, self.replica)
        getattr(self.schedule, call)(*[x] * self.first, **({"target": target} if self.last else {}))

    def train(self, steps=3, start=0, passes=1):
        for step in range(start, start + steps):
            for part in range(100 * step, 100 * step + passes):
                self.run(part)
                pairs = (batch(part, replica) for replica in range(2))
                (sum(mse(self.reference(x), target) for x, target in pairs) / 2).backward()
            limit = self.strategy.get("clip", {}).get("max_norm")
            norm = limit and nn.utils.clip_grad_norm_(self.reference.parameters(), limit)
            for optimizer in (self.optimizer, self.plain):
                optimizer.step()
                optimizer.zero_grad()
            assert not limit or (
                self.optimizer.last_step.grad_norm == pytest.approx(norm.item()) and norm > limit
            )
        return self.check()

    def check(self):
        self.optimizer.check_replicas()
        for name, param in (pair for module in self.modules for pair in module.named_parameters()):
            torch.testing.assert_close(
                whole(param), self.reference.get_parameter(name), rtol=1e-9, atol=1e-11
            )
        return self


@two_by_two
@pytest.mark.parametrize("inside", [{}, FAST, ZERO3], ids=["plain", "fast", "zero3"])
@pytest.mark.parametrize("kind", [V_SHAPED if kind in V_SHAPED.values else kind for kind in SCHEDULES])
def test_it_clips_by_the_norm_of_all_stages(kind, inside):
    Run(kind, inside | CLIP).train()


@two_by_two
@pytest.mark.parametrize("inside", [{}, FAST, ZERO3], ids=["plain", "fast", "zero3"])
def test_steps_of_the_schedule_add_up_and_each_has_one_reduction(inside):
    run, reductions = Run(strategy=inside), []
    coordinator = distopt.optimizer.engine_of(run.optimizer)._coordinator
    coordinator.end_reduction = lambda one, end=coordinator.end_reduction: (reductions.append(1), end(one))
    run.train(2, passes=2)
    with torch.no_grad():
        run.run(0, "eval")
    run.train(1, 2)
    assert len(reductions) == 5


@two_by_two
@pytest.mark.parametrize("inside", [FAST, ZERO3], ids=["fast", "zero3"])
@pytest.mark.parametrize("kind", ["Schedule1F1B", V_SHAPED])
def test_all_stages_have_one_loss_scale_and_skip_together(kind, inside):
    run = Run(kind, inside | CLIP | {"precision": {"loss_scale": {"init": 1024}}}).train(1)

    def spoil(module, inputs, output):
        if run.first and run.replica:
            output.register_hook(lambda grad: grad * torch.inf)

    spoiled = run.modules[0].register_forward_hook(spoil)
    run.run(7)
    spoiled.remove()
    run.optimizer.step()
    run.optimizer.zero_grad()
    assert not run.optimizer.last_step.applied
    assert run.check().train(1, 1).optimizer.last_step.loss_scale == 512


@two_by_two
def test_a_request_to_stop_and_a_call_to_clip_reach_all_stages():
    run = Run(strategy=FAST)
    if rank() == 3:
        run.optimizer.request_stop()
    for step in range(2):
        run.run(step)
        assert len(set(everyones(run.optimizer.clip_grad_norm_(0.1).item()))) == 1
        run.optimizer.step()
        run.optimizer.zero_grad()
        assert run.optimizer.last_step.stop_requested == (step == 0)


@in_a_v
@two_by_two
def test_a_checkpoint_resumes_under_another_split_or_none(tmp_path):
    root, first = everyones(tmp_path)[0], Run("ScheduleGPipe", FAST, "adamw").train(2)
    path = distopt.save(root, first.model, first.optimizer, extra=7, rank_extra=rank())
    second = Run("ScheduleZBVZeroBubble", ZERO3, "adamw")
    loaded = distopt.load(path, second.model, second.optimizer)
    assert (loaded.extra, loaded.rank_extra) == (7, rank())
    second.reference, second.plain = first.reference, first.plain
    path = distopt.save(root, second.train(1, 2).model, second.optimizer, blocking=False).wait()

    model = build(Model, seed=5)
    optimizer = distopt.wrap(model, two_groups("adamw", model.parameters()), possible_here(FAST))
    distopt.load(path, model, optimizer)
    torch.testing.assert_close(model.state_dict(), first.reference.state_dict())
    torch.testing.assert_close(
        *(one.state_dict()["state"] for one in (optimizer, first.plain)), check_dtype=False
    )

    distopt.load(distopt.save(root, model, optimizer), first.model, first.optimizer)
    first.train(1, 3)
    distopt.export(root / "weights", first.model)
    for target in (model, second.model):
        distopt.load(root / "weights", target)
    torch.testing.assert_close(model.state_dict(), first.reference.state_dict())
    second.check()


def renumbered(module):
    return nn.Sequential(*module.layers.values())


def tied(module):
    module.config = SimpleNamespace(tie_word_embeddings=True)
    return module


@two_by_two
def test_what_cannot_be_served_is_refused_on_all_stages():
    for arguments, message in [
        ({"change": renumbered}, "Two stages have 0.norm.weight.*keep the names"),
        ({"change": tied}, "cannot tie weights between stages"),
        ({"strategy": {"overlap": True}}, "complete only at its end"),
        ({"strategy": {"lars": {"exclude": "layers.0.*"}, "unshared": "*.bias"}}, "one copy of each stage"),
        (
            {"change": lambda m: DistributedDataParallel(m, process_group=mesh(2, 2)["outer"].get_group())},
            "plain",
        ),
    ]:
        with pytest.raises(distopt.StrategyError, match=message):
            Run(**arguments)


@two_by_two
def test_a_selector_need_only_match_on_some_stage():
    run = Run(strategy={"lars": {"exclude": ["layers.0.*", "layers.[123].*"]}}, rule="sgd")
    run.run(0)
    run.optimizer.step()
    assert run.optimizer.last_step.applied

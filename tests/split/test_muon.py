"""Muon, and optimizers that distopt does not know, give one process's result in every layout."""

import copy
from functools import partial
from unittest import mock

import pytest
import pytorch_optimizer
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import distopt
from distopt.kernels import orthogonal
from distopt.optim import Muon
from tests.optim.muon_formula import EXTENSIONS, Formula
from tests.places import own_device
from tests.ranks import on_devices, rank, world
from tests.runtime.oracle import OPTIMIZERS, STAGE_2, Both, everyones
from tests.runtime.test_state_edits import saved
from tests.split.layouts import LAYOUTS, Split, mesh
from tests.split.test_experts import Experts
from tests.split.test_saving import going_on

exact = partial(Muon, lr=0.02, ns_dtype=torch.float64)
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def beside_adamw(make):
    def both(params):
        params = list(params)
        matrices, others = ([p for p in params if (p.ndim > 1) == wanted] for wanted in (True, False))
        return Both([make(matrices), OPTIMIZERS["adamw"](others)])

    return both


def start(layout, make, stages=None, seed=0):
    return Split(
        layout, (stages or {}) | (STAGE_2 if layout in ("data", "sequence") else {}), make, seed=seed
    )


@on_devices(4)
@layouts
def test_muon_equals_one_process_and_no_rank_repeats_an_iteration(layout):
    pair = start(layout, beside_adamw(partial(exact, row_beta=0.9)), {"clip": {"max_norm": 0.5}})
    pair.train(2)
    with mock.patch.object(orthogonal, "orthogonalize", side_effect=orthogonal.orthogonalize) as calls:
        pair.model(torch.ones(3, 4, 7, dtype=torch.float64).to(own_device())).sum().backward()
        pair.optimizer.step()
        pair.optimizer.synchronize()
    shapes = [tuple(x.shape) for call in calls.call_args_list for x in call.args[0]]
    assert sum(everyones(shapes.count((9, 37)))) == 4
    work = sum(orthogonal.operations(*shape, 5) for shape in shapes)
    assert tuple(everyones(work)) == pair.optimizer.plan.operations


class Tensors(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.own = nn.ParameterList(tensors)

    def forward(self, step):
        waves = (torch.arange(p.numel()).view(p.shape).mul(step + 1.5).sin().to(p) for p in self.own)
        return sum((p.tanh() * wave).sum() for p, wave in zip(self.own, waves, strict=True))


CUTS = {
    "zero": lambda model: None,
    "rows": lambda model: fully_shard(model, mesh=mesh(world())),
    "columns": lambda model: fully_shard(
        model,
        mesh=mesh(world()),
        shard_placement_fn=lambda p: Shard(p.ndim - 1) if p.shape[-1] % 3 == 0 else None,
    ),
}


@on_devices(3)
@pytest.mark.parametrize("name", EXTENSIONS)
@pytest.mark.parametrize("cut", CUTS)
def test_each_extension_follows_the_formula_and_resumes_in_another_cut(name, cut, tmp_path):
    options, shapes = EXTENSIONS[name]

    def make(how):
        torch.manual_seed(0)
        model = Tensors(torch.randn(shape, dtype=torch.float64) for shape in shapes).to(own_device())
        if how is None:
            return model, Formula(model.parameters(), **options)
        CUTS[how](model)
        strategy = {"bucket_mb": 0.002} | (STAGE_2 if how == "zero" else {})
        return model, distopt.wrap(model, exact(model.parameters(), **options), strategy)

    ours, theirs, other = make(cut), make(None), make(list(CUTS)[list(CUTS).index(cut) - 1])
    for step in range(4):
        for (model, optimizer), ranks in ((ours, [rank()]), (theirs, range(3))):
            (sum(model(3 * step + one) for one in ranks) / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step == 1:
            distopt.load(distopt.save(tmp_path, *ours), *other)
            ours, other = other, ours
        elif step == 2:
            distopt.load(distopt.export(tmp_path / "weights", ours[0]), other[0])
            other[1].load_state_dict(copy.deepcopy(ours[1].state_dict()))
            ours = other
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in ours[0].parameters()]
    torch.testing.assert_close(weights, list(theirs[0].parameters()), rtol=1e-9, atol=1e-10)


@on_devices(4)
@pytest.mark.parametrize("strategy", [{}, STAGE_2], ids=["plain", "stage2"])
def test_experts(strategy):
    Experts(strategy, beside_adamw(exact)).train()


class Mine(torch.optim.AdamW):
    pass


UNKNOWN = {
    "subclass": partial(Mine, lr=0.01, eps=1e-4),
    "adafactor": torch.optim.Adafactor,
    "lion": partial(pytorch_optimizer.Lion, lr=0.01),
}


@on_devices(4)
@layouts
@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_optimizer_equals_one_process(name, layout):
    pair = start(layout, UNKNOWN[name], {"clip": {"max_norm": 0.5}, "ema": True}).train()
    on_parts = name != "adafactor" and layout not in ("data", "sequence")
    assert ("on each rank's part" in str(pair.optimizer.plan)) == on_parts


class BySize(torch.optim.Optimizer):
    """All of its operators are element-wise."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            param.data.sub_(param.grad, alpha=0.1 / len(param) if len(param) > 20 else 0.01)


@on_devices(2)
def test_one_that_goes_by_a_tensors_shape_gets_it_whole():
    assert "on whole tensors" in str(start("fsdp", BySize).train().optimizer.plan)


@on_devices(2)
def test_on_parts_the_state_can_be_edited_and_own_methods_move_the_weights():
    pair = start("fsdp", partial(schedulefree.AdamWScheduleFree, lr=0.01, eps=1e-4))
    for step in (0, 2):
        pair.optimizer.train(), pair.plain.train()
        pair.train(2, step)
        for model, optimizer in pair.sides():
            optimizer.state[model.first.weight]["exp_avg_sq"][3:6] = 1
            optimizer.state[model.first.bias]["exp_avg_sq"] = torch.ones(9).to(own_device(), torch.float64)
            optimizer.eval()
        pair.check()


class Stacking(torch.optim.Optimizer):
    """Like nanochat's, it keeps one momentum for each group of equal shapes, with its first tensor."""

    def __init__(self, params):
        params = [param for param in params if param.requires_grad]
        shapes = dict.fromkeys(param.shape for param in params)
        super().__init__([{"params": [p for p in params if p.shape == shape]} for shape in shapes], {})

    @torch.no_grad()
    def step(self):
        for params in (group["params"] for group in self.param_groups):
            grads = torch.stack([param.grad for param in params])
            state = self.state[params[0]]
            momentum = state.setdefault("momentum", torch.zeros_like(grads)).lerp_(grads, 0.3)
            state["step"] = state.get("step", 0) + 1
            torch._foreach_sub_(params, [one / (one.norm() + state["step"]) for one in momentum], alpha=0.1)


class Mixed(torch.optim.Optimizer):
    """Many plain groups, and among them one that is stacked, and cannot be empty."""

    def __init__(self, params, dims):
        params = [param for param in params if param.requires_grad]
        groups = [{"params": [param]} for param in params if param.shape != (37, 9)]
        groups.insert(3, {"params": [param for param in params if param.shape == (37, 9)], "stack": True})
        super().__init__(groups, {"stack": False})
        self.dims = dims

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            grads = [param.grad for param in group["params"]]
            if group["stack"]:
                grads = (stack := torch.stack(grads)) / stack.square().sum(self.dims, keepdim=True).sqrt()
            for param, grad in zip(group["params"], grads, strict=True):
                param.sub_(grad, alpha=0.1)


@on_devices(2)
def test_every_kind_of_group_is_probed():
    start("data", partial(Mixed, dims=(1, 2))).train()
    with pytest.raises(distopt.StrategyError, match="depends on the other tensors"):
        start("data", partial(Mixed, dims=(0, 1, 2)))


class Late(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        super().step()
        for param in self.param_groups[0]["params"] if self.param_groups[0].get("limit") else ():
            if param.grad is not None:
                param.div_(param.norm().clamp(min=1))


@on_devices(2)
@pytest.mark.parametrize("asks", [True, False])
def test_a_norm_that_comes_only_later_is_never_that_of_a_part(asks):
    pair = start("fsdp", type("Late", (Late,), {"distopt_whole_tensors": asks})).train(1)
    for _, optimizer in pair.sides():
        optimizer.param_groups[0]["limit"] = True
    if asks:
        pair.train(2, 1)
    else:
        with pytest.raises(distopt.DistoptError, match=r"norm\(\), which needs.*distopt_whole_tensors"):
            pair.train(1, 1)


@on_devices(4)
def test_copies_of_a_part_save_its_state_once(tmp_path):
    pair = Split("tensor", {}, UNKNOWN["subclass"]).train(2)
    distopt.save(tmp_path, pair.model, pair.optimizer)
    ours = {key: entry for key, entry in saved(pair.optimizer.state_dict())["state"].items() if entry}
    torch.testing.assert_close(ours, saved(pair.plain.state_dict())["state"])


@on_devices(4)
@pytest.mark.parametrize("layout", ["data", "fsdp", "sequence"])
def test_state_that_is_stacked_by_group_is_sharded_and_saved_as_the_optimizer_has_it(layout):
    pair = start(layout, Stacking).train()
    ours = {key: entry for key, entry in saved(pair.optimizer.state_dict())["state"].items() if entry}
    torch.testing.assert_close(ours, saved(pair.plain.state_dict())["state"])


@on_devices(4)
@pytest.mark.parametrize(
    "make",
    [beside_adamw(exact), UNKNOWN["adafactor"], UNKNOWN["subclass"], Stacking],
    ids=["muon", "adafactor", "subclass", "stacking"],
)
@pytest.mark.parametrize(
    "saving", ["sequence", pytest.param("hybrid", marks=pytest.mark.slow), "fsdp over tensor"]
)
def test_the_state_moves_between_layouts_in_every_way(saving, make, tmp_path):
    first = start(saving, make).train(2)
    path, whole = (
        distopt.save(tmp_path, first.model, first.optimizer),
        copy.deepcopy(first.optimizer.state_dict()),
    )
    dcp.save(get_optimizer_state_dict(first.model, first.optimizer), checkpoint_id=tmp_path / "dcp")

    def through_dcp(pair):
        dcp.load(
            state := get_optimizer_state_dict(pair.model, pair.optimizer), checkpoint_id=tmp_path / "dcp"
        )
        set_optimizer_state_dict(pair.model, pair.optimizer, state)

    ways = [
        ("data", lambda pair: distopt.load(path, pair.model, pair.optimizer)),
        ("fsdp", lambda pair: distopt.load(path, pair.model, pair.optimizer)),
        ("tensor", lambda pair: pair.optimizer.load_state_dict(whole)),
        ("fsdp", through_dcp),
        (saving, lambda pair: pair.optimizer.load_state_dict(first.optimizer.local_state_dict())),
    ]
    for layout, load in ways:
        distopt.load(path, (second := start(layout, make, seed=1)).model)
        load(second)
        going_on(second, first)


@on_devices(4)
def test_one_that_needs_all_tensors_at_once_is_refused_for_dtensors():
    with pytest.raises(distopt.StrategyError, match=r"other tensors.*Keep its parameters whole"):
        Split("fsdp", None, pytorch_optimizer.Prodigy)

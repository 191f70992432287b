"""Every optimizer under every subset of the stages equals one process, from step 1, on identical replicas."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.optim

import distopt
from distopt.kernels import available
from tests import torchscript
from tests.accelerators import backend
from tests.places import own_device
from tests.ranks import each_device, on_devices, run, world
from tests.runtime.oracle import MODES, OPTIMIZERS, Pair, build, loss_of
from tests.timm_oracle import timm_optimizer

SUBSETS = [
    {"lars": lars, "sharded": stage and {"stage": stage}, "overlap": overlap}
    for lars, stage, overlap in itertools.product((False, {"coeff": 0.02}), (False, 1, 2), (False, True))
]


def name_of(strategy):
    parts = [
        f"stage{value['stage']}" if key == "sharded" else key for key, value in strategy.items() if value
    ]
    return "+".join(parts) or "none"


@on_devices(1, 2, 3)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
@pytest.mark.parametrize("strategy", SUBSETS, ids=name_of)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_matrix(optimizer, strategy, ddp):
    needs_group = ddp is not None and world() == 1
    if needs_group:
        dist.init_process_group(
            "gloo" if own_device().type == "cpu" else backend(), store=dist.HashStore(), rank=0, world_size=1
        )
    pair = Pair(strategy, optimizer, build(dtype=torch.float32), ddp)
    pair.train(4)
    pair.optimizer.check_replicas()
    pair.optimizer.close()
    if needs_group:
        dist.destroy_process_group()


def functional_cases():
    """Each class under every subset. The world size and DDP take turns, in place of multiplying the cases."""
    classes = itertools.product(OPTIMIZERS, ("distopt", "torch"))
    for (row, (optimizer, home)), (column, strategy) in itertools.product(
        enumerate(classes), enumerate(SUBSETS)
    ):
        turn = (row + column + column // 4) % 4
        size, ddp = (2, 3)[turn // 2], (None, {})[turn % 2]
        label = f"{home}-{optimizer}-{name_of(strategy)}-{'module' if ddp is None else 'ddp'}-{size}ranks"
        yield pytest.param(home, optimizer, strategy, ddp, size, id=label)


@pytest.mark.parametrize(("home", "optimizer", "strategy", "ddp", "size"), list(functional_cases()))
@each_device
def test_matrix_of_functional_optimizers(on, home, optimizer, strategy, ddp, size):
    def functional(params):
        params = list(params)
        plain = OPTIMIZERS[optimizer](params)
        classes = distopt.functional if home == "distopt" else torch.distributed.optim
        keys = plain.defaults.keys() & {"lr", "lr_decay", "momentum", "eps", "weight_decay"}
        cls = getattr(classes, f"_Functional{type(plain).__name__}")
        return cls(params, **{key: plain.defaults[key] for key in keys})

    def body():
        pair = Pair(strategy, optimizer, build(dtype=torch.float32), ddp, wrapped=functional)
        pair.train(4)
        pair.optimizer.check_replicas()
        pair.optimizer.close()

    run(size, body, on=on)


@on_devices(2, 3)
@pytest.mark.parametrize("share", [1, 2.5])
@pytest.mark.parametrize("lars", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_collective_transport(mode, lars, share):
    strategy = MODES[mode] | {"transport": "collective", "lars": lars}
    if "sharded" in strategy:
        strategy["ranks"] = {0: {"sharded": {"share": share}}}
    Pair(strategy).train()


@on_devices(2)
@pytest.mark.parametrize("kernel", ["native", "fused", "foreach", "reference", torchscript.case("script")])
@pytest.mark.parametrize("lars", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_kernel(optimizer, lars, kernel):
    if kernel == "native" and own_device().type != "cpu":  # The device's own takes its place.
        kernel = available(own_device(), torch.float32)[0]
    strategy = MODES["stage2"] | {"kernel": kernel, "lars": lars, "clip": {"max_norm": 0.5}}
    pair = Pair(strategy, optimizer, build(dtype=torch.float32))
    assert f"Kernel: {kernel}" in str(pair.optimizer.plan)
    pair.train()


@on_devices(1, 2, 3)
@pytest.mark.parametrize("mode", ["stage1", "overlap"])
@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_trust_ratios_match_timm_across_shard_edges(name, mode):
    model = build()
    with torch.no_grad():
        model.first.weight.mul_(100)
        model.head.weight.mul_(0.001)
    lars = {"always_adapt": False}
    if name == "lars":
        lars |= {"eps": 1e-8, "lr_in_momentum": False}
    pair = Pair(MODES[mode] | {"lars": lars, "bucket_mb": 1}, "sgd" if name == "lars" else "adamw", model)
    params, module = pair.reference.parameters(), timm_optimizer(name)
    if name == "lars":
        pair.plain = module.Lars(params, lr=0.05, momentum=0.9, weight_decay=0.01)
    else:
        pair.plain = module.Lamb(params, lr=0.01, weight_decay=0.1, eps=1e-4, max_grad_norm=None)
    pair.train()


@on_devices(2)
def test_lars_without_decay_still_adapts():
    pair = Pair({"lars": True, "sharded": True}, lambda params: torch.optim.SGD(params, lr=0.5))
    before = pair.module.second.weight.detach().clone()
    pair.step(lambda model, other: loss_of(model, other))
    moved = (pair.module.second.weight - before).norm() / before.norm()
    assert moved.item() == pytest.approx(0.5 * 0.001)


@on_devices(2, 3)
@pytest.mark.parametrize("mode", ["stage1", "overlap"])
def test_lars_exclusions_and_own_decay(mode):
    lars = {"exclude": [{"ndim": 1}, "head.*"], "weight_decay": 0.2, "coeff": 0.1}
    Pair(MODES[mode] | {"lars": lars}).train()


@on_devices(3)
@pytest.mark.parametrize("mode", ["stage1", "overlap"])
@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.Adam(params, lr=0.01, amsgrad=True, maximize=True),
        lambda params: torch.optim.Adam(params, lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
        lambda params: torch.optim.AdamW(params, lr=torch.tensor(0.01, dtype=torch.float64), fused=False),
        lambda params: torch.optim.AdamW(params, lr=0.01, fused=True),
        lambda params: torch.optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.3, maximize=True),
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.8, dampening=0.3, foreach=True),
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.8, nesterov=True),
        lambda params: torch.optim.SGD(params, lr=0.1),
    ],
)
def test_options_of_torchs_optimizers(make, mode):
    Pair(MODES[mode], make).train()

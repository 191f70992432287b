"""Fabric's `DistoptStrategy` against one process of torch.optim on all the data."""

import gc
import logging
import pickle
import weakref
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distopt
from distopt.integrations.fabric import DistoptStrategy
from tests.docs.examples import runs
from tests.integrations.lightning_runs import Started, hardware
from tests.ranks import on_ranks, on_real_devices, rank, world
from tests.runtime.oracle import (
    FAST,
    FORWARD,
    MODES,
    OPTIMIZERS,
    OVERLAP,
    SMALL_BUCKETS,
    STAGE_2,
    assert_replicas_identical,
    assert_same_weights,
    batch,
    build,
    loss_of,
)

SCALED = {"precision": {"loss_scale": "dynamic"}}
SGD, ADAM = OPTIMIZERS["sgd"], OPTIMIZERS["adam"]


def launched(strategy, *plugins):
    """`strategy` is distopt's, as a dict, or None for Fabric's DDP."""
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    chosen = DDPStrategy() if strategy is None else DistoptStrategy(SMALL_BUCKETS | strategy)
    fabric = Fabric(**hardware(stock=strategy is None), strategy=chosen, plugins=[Started(), *plugins])
    fabric.launch()
    return fabric


def train(fabric, model, optimizers, steps=range(3), scheduler=None, **clipping):
    """Two micro-batches for each update. Returns what clipping returned."""
    norms = []
    for step in steps:
        for micro in range(2):
            with fabric.no_backward_sync(model, enabled=micro == 0):
                fabric.backward(loss_of(model, step, micro, rank()) / 2)
        for optimizer in optimizers:
            if clipping:
                norms.append(fabric.clip_gradients(model, optimizer, **clipping))
            optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
    return norms


def train_alone(model, optimizers, steps=range(3), scheduler=None, clip=None):
    """The same in plain torch."""
    norms = []
    for step in steps:
        losses = [loss_of(model, step, micro, each) for micro in range(2) for each in range(world())]
        torch.stack(losses).mean().backward()
        for optimizer in optimizers:
            if clip:
                norms.append(clip(optimizer.param_groups[0]["params"]))
            optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
    return norms


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


@on_real_devices(2)
@pytest.mark.parametrize("name", ["sgd", pytest.param("adamw", marks=pytest.mark.slow)])
def test_it_accumulates_and_schedules_as_one_process_does(name):
    expected = build()
    plain = OPTIMIZERS[name](expected.parameters())
    train_alone(expected, [plain], scheduler=halving(plain))
    for index, strategy in enumerate((*MODES.values(), STAGE_2 | SCALED)):
        fabric, module = launched(strategy), build(seed=rank())
        original = OPTIMIZERS[name](module.parameters())
        if index % 2:
            model, optimizer, scheduler = fabric.setup(module, original, scheduler=halving(original))
        else:
            model, optimizer = fabric.setup_module(module), fabric.setup_optimizers(original)
            scheduler = halving(optimizer)
        train(fabric, model, [optimizer], scheduler=scheduler)
        assert optimizer.last_step.update_count == 3
        assert_same_weights(module, expected)
        assert_replicas_identical(module)


@on_ranks(2)
@pytest.mark.parametrize("strategy", [FAST, OVERLAP], ids=["fast", "into backward"])
def test_accumulation_may_begin_late(strategy):
    fabric, module, expected = launched(strategy), build(), build()
    (model, optimizer), plain = fabric.setup(module, SGD(module.parameters())), SGD(expected.parameters())
    for step in range(3):
        fabric.backward(loss_of(model, step, rank()))
        torch.stack([loss_of(expected, step, each) for each in range(world())]).mean().backward()
        for one in (optimizer, plain):
            one.step()
            one.zero_grad()
    train(fabric, model, [optimizer])
    train_alone(expected, [plain])
    assert_same_weights(module, expected)


@pytest.mark.slow
@on_real_devices(2)
def test_clipping():
    for options, clip in [
        ({"max_norm": 0.1}, partial(nn.utils.clip_grad_norm_, max_norm=0.1)),
        ({"max_norm": 0.1, "norm_type": 1}, partial(nn.utils.clip_grad_norm_, max_norm=0.1, norm_type=1)),
        ({"clip_val": 0.01}, partial(nn.utils.clip_grad_value_, clip_value=0.01)),
    ]:
        expected = build()
        norms = train_alone(expected, [SGD(expected.parameters())], clip=clip)
        for strategy in ({}, FAST, FORWARD | SCALED):
            fabric, module = launched(strategy), build()
            model, optimizer = fabric.setup(module, SGD(module.parameters()))
            torch.testing.assert_close(train(fabric, model, [optimizer], **options), norms)
            assert_same_weights(module, expected)
    fabric.backward(loss_of(model, 0) * torch.inf)
    with pytest.raises(distopt.DistoptError, match="error_if_nonfinite=False"):
        fabric.clip_gradients(model, optimizer, max_norm=1)
    assert not fabric.clip_gradients(model, optimizer, max_norm=1, error_if_nonfinite=False).isfinite()
    optimizer.step()
    assert_same_weights(module, expected)


@pytest.mark.slow
@on_ranks(2)
def test_fp16_with_fabrics_scaler_or_the_strategys_scale():
    scale = 2.0**20  # It overflows at first.

    def run(strategy):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        fabric, module = (
            launched(strategy, MixedPrecision("16-mixed", "cpu", scaler)),
            build(dtype=torch.float32),
        )
        model, optimizer = fabric.setup(module, SGD(module.parameters()))
        train(fabric, model, [optimizer], range(8), max_norm=0.5, error_if_nonfinite=False)
        return module.state_dict(), scaler.get_scale(), optimizer

    expected, final, _ = run(None)
    assert scale / 2**7 < final < scale
    for strategy in ({}, FAST):
        torch.testing.assert_close(run(strategy)[:2], (expected, final), atol=1e-3, rtol=0)
    weights, untouched, optimizer = run(FORWARD | {"precision": {"loss_scale": {"init": scale}}})
    torch.testing.assert_close(weights, expected, atol=1e-3, rtol=0)
    assert (untouched, optimizer.last_step.loss_scale) == (scale, final)
    with pytest.raises(distopt.StrategyError, match=r"GradScaler.*into: auto"):
        run(OVERLAP)


@pytest.mark.slow
@on_ranks(2)
def test_checkpoints_pass_to_and_from_ddp(tmp_path):
    expected = build()
    train_alone(expected, [ADAM(expected.parameters())], range(4))
    for writer, reader in [(FORWARD, None), (None, FAST), ({}, OVERLAP)]:
        for strategy, steps in [(writer, range(2)), (reader, range(2, 4))]:
            fabric, module = launched(strategy), build(seed=steps.start)
            model, optimizer = fabric.setup(module, ADAM(module.parameters()))
            state = {"model": model, "optimizer": optimizer}
            if steps.start:
                fabric.load(tmp_path / "saved.ckpt", state)
            train(fabric, model, [optimizer], steps)
            fabric.save(tmp_path / "saved.ckpt", state)
        assert_same_weights(module, expected)


@pytest.mark.slow
@on_ranks(2)
def test_several_optimizers_and_parameters_of_none():
    def two(module):
        return SGD(module.first.parameters()), ADAM(module.head.parameters())

    expected = build()
    norms = train_alone(expected, two(expected), clip=partial(nn.utils.clip_grad_norm_, max_norm=0.1))
    for together in (True, False):
        fabric, module = launched(FAST), build(seed=rank())
        if together:
            model, *optimizers = fabric.setup(module, *two(module))
        else:
            model = fabric.setup_module(module)
            optimizers = fabric.setup_optimizers(*two(module))
            module.second.requires_grad_(False), module.extra.requires_grad_(False)
        torch.testing.assert_close(train(fabric, model, optimizers, max_norm=0.1), norms)
        assert_same_weights(module, expected)


@on_ranks(2)
def test_one_optimizer_over_two_modules_and_a_module_without_one():
    fabric = launched(STAGE_2)
    torch.manual_seed(rank())
    modules = [nn.Linear(2, 2) for _ in range(3)]
    teacher, first = fabric.setup(modules[0]), fabric.setup(modules[1])
    second, optimizer = fabric.setup(modules[2], SGD(nn.ModuleList(modules[1:]).parameters()))
    second(first(torch.randn(2))).sum().backward()  # As under DDP, fp32 does not need fabric.backward().
    optimizer.step()
    assert_replicas_identical(nn.ModuleList(modules))
    with pytest.raises(distopt.DistoptError, match=r"not averaged.*setup_optimizers"):
        fabric.backward(teacher(torch.ones(2)).sum())


@pytest.mark.slow
@on_ranks(2)
def test_the_strategy_can_be_spawned_and_keeps_no_model_alive():
    assert isinstance(pickle.loads(pickle.dumps(DistoptStrategy("fast"))), DDPStrategy)
    fabric, module = launched(STAGE_2), build()
    model, optimizer = fabric.setup(module, SGD(module.parameters()))
    train(fabric, model, [optimizer])
    optimizer.close()
    gone = weakref.ref(module)
    del module, model, optimizer
    gc.collect()
    assert gone() is None


@on_ranks(2)
def test_refusals_name_the_remedy():
    for strategy, message in [
        ({"accumulate": {"steps": 4}}, r"once in 4 batches.*no_backward_sync"),
        ({"optimizer": {"name": "sgd"}}, "Remove this block"),
        ({"local_sgd": {"steps": 2}}, r"distopt\.wrap"),
    ]:
        module = build()
        with pytest.raises(distopt.StrategyError, match=message):
            launched(strategy).setup(module, SGD(module.parameters()))
    with pytest.raises(distopt.StrategyError, match=r"head\.weight is in several"):
        launched({}).setup(module, SGD(module.parameters()), SGD(module.head.parameters()))
    with pytest.raises(distopt.StrategyError, match=r"Pass its module to fabric\.setup"):
        launched({}).setup_optimizers(SGD(module.parameters()))
    fabric = launched(SCALED)
    model, *_optimizers = fabric.setup(module, SGD(module.first.parameters()), SGD(module.head.parameters()))
    with pytest.raises(distopt.StrategyError, match="16-mixed"):
        fabric.backward(loss_of(model, 0))
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        loss_of(model, 0).backward()


@on_ranks(2)
@runs("docs/frameworks.md", code="fabric.launch()")
def test_the_example(code, tmp_path):
    inputs, targets = batch(0, items=16)
    expected, module = build(), build(seed=rank())
    plain = SGD(expected.parameters())
    for window in torch.arange(16).split(8):
        nn.functional.mse_loss(expected(inputs[window]), targets[window]).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        plain.step()
        plain.zero_grad()
    code.replaced({"devices=2": "devices=2, **options"}).python(
        tmp_path,
        model=module,
        optimizer=SGD(module.parameters()),
        loader=DataLoader(TensorDataset(inputs, targets), batch_size=2),
        options={"accelerator": "cpu", "plugins": [Started()]},
    )
    saved = torch.load(tmp_path / "last.ckpt")
    torch.testing.assert_close(saved["model"], expected.state_dict())
    torch.testing.assert_close(saved["optimizer"]["state"], plain.state_dict()["state"])

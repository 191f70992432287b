"""What ordinary training loops do: groups, schedulers, closures, no_sync, unusual parameters."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distopt
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, rank, world
from tests.runtime.oracle import (
    MODES,
    OPTIMIZERS,
    TRANSPORTS,
    Net,
    Pair,
    assert_replicas_identical,
    assert_same_weights,
    batch,
    bits,
    build,
    everyones,
    loss_of,
)

modes = pytest.mark.parametrize("mode", MODES)
wrappers = pytest.mark.parametrize("ddp", [None, {"find_unused_parameters": True}], ids=["module", "ddp"])


@on_devices(3)
@modes
def test_groups_with_an_empty_one(mode):
    def make(params):
        params = list(params)
        biases, weights = [p for p in params if p.ndim == 1], [p for p in params if p.ndim > 1]
        groups = [
            {"params": biases, "weight_decay": 0, "amsgrad": True},
            {"params": []},
            {"params": weights, "lr": 0.1},
        ]
        return torch.optim.AdamW(groups, lr=0.01)

    Pair(MODES[mode], make).train()


@on_devices(2)
@modes
@pytest.mark.parametrize("built_on", ["original", "wrapped"])
def test_one_cycle_rewrites_lr_and_beta_without_warnings(mode, built_on):
    schedulers = []

    def make(params):
        optimizer = OPTIMIZERS["adamw"](params)
        if built_on == "original" or not schedulers:
            schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8))
        return optimizer

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pair = Pair(MODES[mode], make)
        if built_on == "wrapped":
            schedulers.append(torch.optim.lr_scheduler.OneCycleLR(pair.optimizer, 0.1, total_steps=8))
        for step in range(5):
            pair.train(1, step)
            for scheduler in schedulers:
                scheduler.step()
    assert pair.optimizer.param_groups[0]["betas"] == pair.plain.param_groups[0]["betas"] != (0.9, 0.999)


@on_devices(2)
@modes
def test_momentum_that_is_turned_on_later(mode):
    pair = Pair(MODES[mode], lambda params: torch.optim.SGD(params, lr=0.1, dampening=0.5))
    pair.train(2)
    for optimizer in (pair.optimizer, pair.plain):
        optimizer.param_groups[0]["momentum"] = 0.9
    pair.train(3, 2)


@on_devices(2)
@modes
@wrappers
def test_closure(mode, ddp):
    pair = Pair(MODES[mode], ddp=ddp)
    for step in range(3):

        def closure(step=step):
            loss = loss_of(pair.model, step, rank())
            pair.optimizer.zero_grad()
            loss.backward()
            return loss

        expected = loss_of(pair.reference, step, rank())
        torch.testing.assert_close(pair.optimizer.step(closure), expected)
        pair.follow(loss_of(pair.reference, step, other) for other in range(world()))
        pair.check()


@on_devices(2)
@modes
@wrappers
def test_no_sync_adds_up_undivided(mode, ddp):
    pair = Pair(MODES[mode], ddp=ddp)
    for step in range(3):
        with pair.optimizer.no_sync():
            loss_of(pair.model, step, rank(), 0).backward()
            loss_of(pair.model, step, rank(), 1, extra=False).backward()
        loss_of(pair.model, step, rank(), 2, extra=False).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        pair.follow(
            sum(loss_of(pair.reference, step, other, part, extra=not part) for part in range(3))
            for other in range(2)
        )
        pair.check()


@on_devices(2)
@modes
@wrappers
def test_gradients_left_under_no_sync_are_reduced_by_step(mode, ddp):
    pair = Pair(MODES[mode], ddp=ddp)
    with pair.optimizer.no_sync():
        loss_of(pair.model, rank()).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()
    pair.train(2)


@on_devices(2, 3)
@pytest.mark.parametrize("mode", ["plain", "stage1", "stage2", "forward"])
def test_every_backward_before_a_step_counts_however_many_a_rank_runs(mode):
    pair = Pair(MODES[mode])
    for step in range(2):
        for part in range(rank() + 1):
            loss_of(pair.model, step, rank(), part).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        pair.follow(
            sum(loss_of(pair.reference, step, other, part) for part in range(other + 1))
            for other in range(world())
        )
        pair.check()


@on_devices(2)
@modes
@wrappers
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("where", ["top", "after_forward", "bottom", "model", "original"])
def test_wherever_gradients_are_cleared(where, set_to_none, ddp, mode):
    """Zeroed gradients count as zeros: `extra` keeps decaying, as it does in one process."""
    pair = Pair(MODES[mode], ddp=ddp)
    for step in range(3):
        if where == "top":
            pair.optimizer.zero_grad(set_to_none)
        loss = loss_of(pair.model, step, rank(), extra=step == 0)
        if where == "after_forward":
            pair.optimizer.zero_grad(set_to_none)
        loss.backward()
        pair.optimizer.step()
        if where in ("bottom", "model", "original"):
            {"bottom": pair.optimizer, "model": pair.model, "original": pair.original}[where].zero_grad(
                set_to_none
            )
        (sum(loss_of(pair.reference, step, other, extra=step == 0) for other in range(2)) / 2).backward()
        pair.plain.step()
        pair.plain.zero_grad(set_to_none)
        pair.check()


@on_devices(2, 3)
@modes
@wrappers
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_head_unused_on_some_ranks_or_on_all(optimizer, ddp, mode):
    pair = Pair(MODES[mode], optimizer, ddp=ddp)
    for step, users in enumerate([(), (1,), (), (0, 1, 2), (), (0,)]):
        pair.step(
            lambda model, other, step=step, users=users: loss_of(model, step, other, extra=other in users)
        )
    if optimizer == "adamw":
        assert pair.optimizer.state[pair.module.extra.bias]["step"] == 3
        assert pair.optimizer.state[pair.module.head.bias]["step"] == 6


class Odd(nn.Module):
    """Tied, frozen, empty, scalar, complex, channels-last and integer parameters, in three dtypes."""

    def __init__(self):
        super().__init__()
        self.one, self.two, self.frozen = (nn.Linear(7, 7).double() for _ in range(3))
        self.two.weight = self.one.weight
        self.frozen.requires_grad_(False)
        self.conv = nn.Conv2d(3, 5, 3).double().to(memory_format=torch.channels_last)
        self.empty = nn.Parameter(torch.zeros(0, 3, dtype=torch.float64))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.phase = nn.Parameter(torch.randn(5, 9, dtype=torch.complex128))
        self.count = nn.Parameter(torch.tensor([3]), requires_grad=False)

    def forward(self, x):
        hidden = self.two(self.frozen(self.one(x)).tanh())
        image = hidden[:, None, :, None] * hidden[:, :3, None, None] * hidden[:, None, None, :]
        return self.conv(image).mean((2, 3))[:, :3] + self.empty.sum() + (self.phase * self.phase).imag.mean()


@on_devices(3)
@modes
@wrappers
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad"])
def test_unusual_parameters(optimizer, ddp, mode):
    torch.manual_seed(0)
    pair = Pair(MODES[mode], optimizer, Odd().to(own_device()), ddp)

    def loss(model, other, step):
        scalar = getattr(model, "module", model).scalar
        return model(next(batch(step, other))).square().mean() + (0 if ddp else scalar * (other + step))

    for step in range(3):
        pair.step(lambda model, other, step=step: loss(model, other, step))
    assert pair.module.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert pair.module.two.weight is pair.module.one.weight
    assert set(pair.optimizer.state) == set(pair.module.parameters())


@on_ranks(3)
@modes
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_three_ranks_and_two_elements(mode, transport):
    pair = Pair(MODES[mode] | {"lars": True, "transport": transport}, "adam", build(lambda: nn.Linear(1, 1)))
    for _ in range(2):
        pair.step(
            lambda model, other: model(torch.full((1,), other + 1.0, dtype=torch.float64)).square().sum()
        )


@on_devices(2)
@modes
def test_freezing_and_thawing_in_mid_run(mode):
    model = build()
    model.first.requires_grad_(False)
    pair = Pair(MODES[mode], "adamw", model)
    assert "exp_avg" not in pair.optimizer.state[model.first.weight]
    for step, frozen in enumerate(["first", "second", "head", None]):
        for net in (pair.module, pair.reference):
            for name, layer in net.named_children():
                layer.requires_grad_(name != frozen)
        pair.train(1, step)


@on_devices(2)
@modes
@wrappers
def test_trainable_parameters_outside_the_optimizer_get_the_average(mode, ddp):
    pair = Pair(MODES[mode], lambda params: OPTIMIZERS["sgd"](list(params)[2:]), ddp=ddp)
    for step in range(2):
        pair.train(1, step)
        torch.testing.assert_close(pair.module.first.weight.grad, pair.reference.first.weight.grad)


@on_devices(2)
@modes
def test_ranks_start_from_the_first_ranks_weights_and_buffers(mode):
    def make():
        return nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3), nn.Linear(3, 3).requires_grad_(False))

    model = build(make, seed=rank())
    model[1].running_mean.fill_(rank())
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model[0].parameters()), MODES[mode])
    assert bits(model) == bits(build(make))
    assert model[1].running_mean.tolist() == [0, 0, 0]

    if rank() == 1:
        loss_of(model, 9)
    loss_of(model, rank()).backward()
    before = everyones(model[1].running_mean.tolist())
    assert before[0] != before[1]
    optimizer.step()
    loss_of(model.eval(), 0)
    assert model[1].running_mean.tolist() == before[0]
    assert model[1].num_batches_tracked == 1


@on_devices(3)
@modes
@pytest.mark.parametrize("ddp", [False, True])
def test_sub_groups_train_apart(mode, ddp):
    teams = [[0, 2], [1]]
    groups = [dist.new_group(team) for team in teams]
    team, group = teams[rank() % 2], groups[rank() % 2]
    for _ in range(2):
        # Each team has its own `lars`, which within one team would be refused.
        module, reference = build(), build()
        model = nn.parallel.DistributedDataParallel(module, process_group=group) if ddp else module
        strategy = MODES[mode] | {"ranks": {1: {"clip": {"max_norm": 1e-9}, "overlap": False}}}
        optimizer = distopt.wrap(
            model, OPTIMIZERS["sgd"](module.parameters()), strategy, process_group=None if ddp else group
        )
        plain = OPTIMIZERS["sgd"](reference.parameters())
        loss_of(model, rank()).backward()
        optimizer.step()
        (sum(loss_of(reference, other) for other in team) / len(team)).backward()
        if rank() == 1:
            nn.utils.clip_grad_norm_(reference.parameters(), 1e-9)
        plain.step()
        assert_same_weights(module, reference)
        assert_replicas_identical(module, group)
        optimizer.close()
    dist.destroy_process_group(group)


@on_devices(2)
def test_the_strategy_builds_the_optimizer():
    block = {
        "name": "adamw",
        "lr": "1e-2",
        "groups": [{"match": ["*.bias"], "weight_decay": 0}, {"match": "head.*", "lr": 0.5}],
    }
    model, reference = build(), build()
    optimizer = distopt.wrap(model, strategy={"optimizer": block, "sharded": True})
    named = dict(reference.named_parameters())
    groups = [
        {"params": [named.pop(name) for name in list(named) if name.endswith("bias")], "weight_decay": 0},
        {"params": [named.pop("head.weight")], "lr": 0.5},
        {"params": named.values()},
    ]
    plain = torch.optim.AdamW(groups, lr=0.01)
    loss_of(model, rank()).backward()
    optimizer.step()
    ((loss_of(reference, 0) + loss_of(reference, 1)) / 2).backward()
    plain.step()
    assert_same_weights(model, reference)


@on_devices(2)
@modes
def test_weights_written_after_wrap_are_trained(mode):
    pair = Pair(MODES[mode])
    pair.train(1)
    for model in (pair.module, pair.reference):
        model.load_state_dict(build(seed=1).state_dict())
    pair.train(1)
    for model in (pair.module, pair.reference):
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(model.parameters()).detach() * 2, model.parameters()
        )
    pair.train(2)


@on_devices(1)
@modes
def test_the_model_stays_an_ordinary_module(mode):
    pair = Pair(MODES[mode] | {"bucket_mb": 100})
    loss_of(pair.model, 0).backward()
    pair.optimizer.step()
    twin = copy.deepcopy(pair.module)
    assert type(twin) is Net and type(twin.head.bias) is nn.Parameter and bits(twin) == bits(pair.module)
    pair.module.to(own_device()).double()
    file = io.BytesIO()
    torch.save(pair.module.head.bias, file)
    assert len(file.getvalue()) < 2000 < len(bits(pair.module))
    assert len({param.untyped_storage().data_ptr() for param in pair.module.parameters()}) == 8


@on_devices(2)
@pytest.mark.parametrize("mode", ["stage1", "overlap"])
def test_step_hooks_run_once(mode):
    calls = []

    def make(params):
        optimizer = torch.optim.RMSprop(params)
        optimizer.register_step_post_hook(lambda optimizer, *_: calls.append(type(optimizer).__name__))
        return optimizer

    pair = Pair(MODES[mode], make)
    pair.module.head.bias.register_post_accumulate_grad_hook(
        lambda param: calls.append(tuple(param.grad.shape))
    )
    pair.train(1)
    assert calls == [(3,), "DistributedOptimizer", "RMSprop"]


@on_devices(2)
@modes
@wrappers
def test_close_leaves_a_model_that_can_be_wrapped_again(mode, ddp):
    pair = Pair(MODES[mode], lambda params: torch.optim.SGD(params, lr=0.1), ddp=ddp)
    loss_of(pair.model, rank()).backward()
    pair.optimizer.step()
    pair.optimizer.close()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()
    with pytest.raises(distopt.DistoptError, match="closed"):
        pair.optimizer.step()

    pair.model.zero_grad()
    loss_of(pair.model, rank()).backward()
    # DDP's hook goes on averaging; a plain module is on its own again.
    ranks = range(2) if ddp else [rank()]
    (expected,) = torch.autograd.grad(
        sum(loss_of(pair.reference, r) for r in ranks) / len(ranks), pair.reference.head.bias
    )
    torch.testing.assert_close(pair.module.head.bias.grad, expected)

    pair.model.zero_grad()
    pair.optimizer = distopt.wrap(pair.model, torch.optim.SGD(pair.module.parameters(), lr=0.1), MODES[mode])
    pair.train(2)

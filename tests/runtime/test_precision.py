"""Clipping, master weights, narrow gradients on the link, loss scaling and skipped updates."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import distopt
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, rank, world
from tests.runtime.oracle import (
    MODES,
    OPTIMIZERS,
    TRANSPORTS,
    Pair,
    assert_replicas_identical,
    batch,
    bits,
    build,
    everyones,
    held,
    loss_of,
)

modes = pytest.mark.parametrize("mode", MODES)
late_modes = pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "overlap"])
transports = pytest.mark.parametrize("transport", TRANSPORTS)


def state_bits(optimizer):
    entries = held(optimizer).values()
    return [
        value.tolist() for entry in entries for value in entry.values() if isinstance(value, torch.Tensor)
    ]


@on_devices(1, 2, 3)
@late_modes
@pytest.mark.parametrize("through", ["stage", "method"])
@pytest.mark.parametrize("max_norm", [1e-9, 0.3, 100])
def test_clip_by_the_global_norm(max_norm, through, mode):
    pair = Pair(MODES[mode] | ({"clip": {"max_norm": max_norm}} if through == "stage" else {}))
    for step in range(3):
        loss_of(pair.model, step, rank(), extra=step == 0).backward()
        returned = pair.optimizer.clip_grad_norm_(max_norm) if through == "method" else None
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        norm = pair.follow(
            (loss_of(pair.reference, step, r, extra=step == 0) for r in range(world())), None, max_norm
        )
        pair.check()
        last = pair.optimizer.last_step
        assert last.grad_norm == pytest.approx(norm.item(), rel=1e-12)
        assert last.clip_coefficient == pytest.approx(min(1, max_norm / (norm.item() + 1e-6)))
        assert returned is None or returned.item() == last.grad_norm


@on_devices(2)
def test_shard_norms_3_and_4_share_one_factor():
    model = nn.ParameterList([torch.zeros(128)])
    optimizer = distopt.wrap(
        model, torch.optim.SGD(model.parameters(), lr=1), MODES["stage2"] | {"clip": {"max_norm": 1}}
    )
    (3 * model[0][0] + 4 * model[0][64]).backward()
    optimizer.step()
    assert model[0][[0, 64]].tolist() == pytest.approx([-0.6, -0.8])


@on_devices(2)
def test_the_norm_of_a_long_fp32_tensor_is_accurate():
    model = nn.ParameterList([torch.zeros(3_000_000)])
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()), MODES["stage2"])
    (model[0] * 0.1).sum().backward()
    assert optimizer.clip_grad_norm_(math.inf).item() == pytest.approx(0.1 * math.sqrt(3e6), rel=1e-4)


@on_devices(2)
@pytest.mark.parametrize("reduce", ["last", "every"])
def test_the_method_inside_a_window_clips_the_windows_mean(reduce):
    pair = Pair(MODES["stage2"] | {"accumulate": {"steps": 2, "reduce": reduce}})
    for key in range(3):
        loss_of(pair.model, key, rank()).backward()
        assert pair.optimizer.clip_grad_norm_(0.1).isnan() == (key != 1)
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    pair.optimizer.flush()
    for keys in ((0, 1), (2,)):
        pair.follow((loss_of(pair.reference, key, other) for key in keys for other in range(2)), max_norm=0.1)
    pair.check()


@on_devices(2)
@late_modes
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
def test_the_loss_scale_does_not_change_the_update(mode, ddp):
    results = set()
    for scale in (1, 1024):
        pair = Pair(MODES[mode] | {"precision": {"loss_scale": scale}, "clip": {"max_norm": 0.3}}, ddp=ddp)
        for step in range(2):
            for part in range(2):
                pair.optimizer.backward(loss_of(pair.model, step, part, rank()))
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            pair.follow(loss_of(pair.reference, step, part, other) for part in range(2) for other in range(2))
        pair.check()
        assert pair.optimizer.last_step.loss_scale == scale
        results.add(bits(pair.module))
    assert len(results) == 1


@on_devices(2)
def test_under_a_loss_scale_grad_is_the_true_average_and_plain_backward_raises():
    pair = Pair({"sharded": True, "precision": {"loss_scale": "dynamic"}})
    with pytest.raises(distopt.DistoptError, match=r"optimizer\.backward\(loss\)"):
        loss_of(pair.model, 5).backward()
    pair.optimizer.backward(loss_of(pair.model, rank()))
    ((loss_of(pair.reference, 0) + loss_of(pair.reference, 1)) / 2).backward()
    for ours, theirs in zip(pair.module.parameters(), pair.reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@on_ranks(2, 3)
@late_modes
@transports
@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
def test_an_inf_that_one_rank_owns_makes_all_skip(optimizer, transport, mode):
    scaling = {"init": 64, "growth_interval": 2}
    strategy = {
        "precision": {"loss_scale": scaling},
        "skip_nonfinite": {"patience": 2},
        "transport": transport,
    }
    pair = Pair(MODES[mode] | strategy, OPTIMIZERS.get(optimizer, torch.optim.RMSprop))
    scales = []

    def run(step, poison):
        loss = loss_of(pair.model, step, rank())
        pair.optimizer.backward(loss + pair.module.second.weight[-1, -1] * (poison if rank() == 0 else 0))
        try:
            pair.optimizer.step()
        finally:
            pair.optimizer.zero_grad()
            scales.append(pair.optimizer.last_step.loss_scale)
        if pair.optimizer.last_step.applied:
            pair.follow(loss_of(pair.reference, step, other) for other in range(world()))
        pair.check()

    run(0, 0)
    before = state_bits(pair.optimizer)
    with pytest.warns(UserWarning, match=r"second\.weight"):
        run(1, math.inf)
    assert pair.optimizer.last_step.window_closed and pair.optimizer.last_step.update_count == 1
    with pytest.raises(distopt.DistoptError, match=r"2 updates in a row.*second\.weight"):
        run(2, math.nan)
    assert state_bits(pair.optimizer) == before
    for step in range(3, 6):
        run(step, 0)
    assert scales == [64, 64, 32, 16, 16, 32]
    assert pair.optimizer.last_step.update_count == 4


class Masters:
    """One process with fp32 masters, and an fp32 mean of the narrow gradients."""

    def __init__(self, model, make):
        self.model = copy.deepcopy(model)
        self.masters = [param.detach().float().clone() for param in model.parameters()]
        self.optimizer = make(self.masters)

    def step(self, losses, scale=1):
        grads = [torch.autograd.grad(loss * scale, list(self.model.parameters())) for loss in losses]
        for master, parts in zip(self.masters, zip(*grads, strict=True), strict=True):
            master.grad = torch.stack(parts).float().mean(0) / scale
        self.optimizer.step()


def masters_of(optimizer):
    optimizer.consolidate_state_dict()
    state = optimizer.state_dict()["state"]
    masters = [entry.get("master_weight") for entry in state.values()] if rank() == 0 else None
    masters = everyones(tree_map_only(torch.Tensor, torch.Tensor.cpu, masters))[0]
    return tree_map_only(torch.Tensor, lambda master: master.to(own_device()), masters)


@on_ranks(3)
@modes
@transports
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop"])
@pytest.mark.parametrize("steps", [1, 2])
def test_master_weights(steps, optimizer, dtype, transport, mode):
    make = OPTIMIZERS.get(optimizer, lambda params: torch.optim.RMSprop(params, lr=1e-3, eps=1e-4))
    model = build(dtype=dtype)
    oracle = Masters(model, make)
    strategy = {"precision": True, "transport": transport, "accumulate": steps > 1 and {"steps": steps}}
    optimizer = distopt.wrap(model, make(model.parameters()), MODES[mode] | strategy | {"bucket_mb": 0.001})
    # A kept `.grad` has the parameter's dtype, so there the mean is rounded once.
    kept = mode in ("plain", "stage1") and steps == 1
    for step in range(3):
        oracle.model.load_state_dict(model.state_dict())
        for part in range(steps):
            loss_of(model, step, part, rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        oracle.step(loss_of(oracle.model, step, part, other) for part in range(steps) for other in range(3))
        masters = masters_of(optimizer)
        torch.testing.assert_close(masters, oracle.masters, rtol=1e-5, atol=3e-4 if kept else 1e-6)
        assert all(torch.equal(m.to(dtype), p) for m, p in zip(masters, model.parameters(), strict=True))
    tensors = [
        value for entry in held(optimizer).values() for value in entry.values() if torch.is_tensor(value)
    ]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@on_devices(2)
@modes
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
def test_weights_loaded_after_wrap_survive_the_masters(mode, make):
    model, loaded = build(dtype=torch.bfloat16), build(dtype=torch.bfloat16, seed=1)
    optimizer = distopt.wrap(model, make(model.parameters(), lr=0), MODES[mode] | {"precision": True})
    for param, value in zip(model.parameters(), loaded.parameters(), strict=True):
        param.data.copy_(value)
    loss_of(model, rank()).backward()
    optimizer.step()
    assert bits(model) == bits(loaded)


@on_devices(2)
@late_modes
@pytest.mark.parametrize(
    "accumulate", [False, {"steps": 2, "reduce": "last"}, {"steps": 2, "reduce": "every"}], ids=str
)
def test_fp16_with_tiny_gradients_and_huge_token_weights(mode, accumulate):
    model = build(dtype=torch.float16)

    def make(params):
        return torch.optim.SGD(params, lr=1e6)

    def tiny(model, *key):
        return loss_of(model, *key).float() * 1e-7

    oracle = Masters(model, make)
    strategy = {"precision": {"master_weights": True, "loss_scale": 2.0**24}, "accumulate": accumulate}
    optimizer = distopt.wrap(model, make(model.parameters()), MODES[mode] | strategy)
    parts = range(2 if accumulate else 1)
    for part in parts:
        optimizer.backward(tiny(model, part, rank()), weight=1e6)
        assert type(model.head.bias.grad) is not torch.Tensor
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.last_step.applied
    oracle.step((tiny(oracle.model, part, other) for part in parts for other in range(2)), 2.0**24)
    torch.testing.assert_close(masters_of(optimizer), oracle.masters, rtol=1e-5, atol=1e-6)


@on_ranks(3)
@modes
@transports
@pytest.mark.parametrize("wire", ["bf16", "fp16"])
def test_reduce_dtype_halves_the_gradients_on_the_link(mode, transport, wire):
    strategy = MODES[mode] | {"transport": transport}
    pair = Pair(strategy | {"precision": {"reduce_dtype": wire}}, model=build(dtype=torch.float32))
    full = Pair(strategy, model=build(dtype=torch.float32))
    for step in range(2):
        loss_of(pair.model, step, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        pair.follow(loss_of(pair.reference, step, other) for other in range(3))
    full.train(2)
    pair.check(rtol=0, atol=1e-3 if wire == "bf16" else 1e-4)
    assert bits(pair.module) != bits(full.module)
    assert pair.optimizer.plan.sent_bytes[0] < full.optimizer.plan.sent_bytes[0]
    assert ("summed in float32" in str(pair.optimizer.plan)) == (transport != "collective")


@on_devices(3)
def test_point_to_point_sums_narrow_gradients_in_fp32():
    model = nn.ParameterList([torch.zeros(3 * 64)])
    strategy = MODES["stage2"] | {"precision": {"reduce_dtype": "bf16"}}
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=3), strategy)
    (model[0].sum() * [1024, 1, 1][rank()]).backward()
    optimizer.step()
    assert model[0].tolist() == pytest.approx([-1026] * 192, rel=1e-6)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(7, 9).bfloat16(), nn.Linear(9, 3)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.wide(self.narrow(x.float())).float()


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage2", "overlap", "forward"])
def test_autocast_over_mixed_dtypes(mode):
    torch.manual_seed(0)
    model = Mixed()
    oracle = Masters(model, OPTIMIZERS["sgd"])
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), MODES[mode] | {"precision": True})
    for step in range(3):
        oracle.model.load_state_dict(model.state_dict())
        model(next(batch(step, rank()))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        oracle.step(oracle.model(next(batch(step, other))).square().mean() for other in range(2))
    torch.testing.assert_close(masters_of(optimizer)[:2], oracle.masters[:2])
    torch.testing.assert_close([param.detach() for param in model.wide.parameters()], oracle.masters[2:])
    assert_replicas_identical(model)


@on_devices(1)
def test_a_loss_that_is_never_finite_does_not_skip_for_ever():
    pair = Pair({"precision": {"loss_scale": "dynamic"}})
    with warnings.catch_warnings(), pytest.raises(distopt.DistoptError, match="overflow is not the cause"):
        warnings.simplefilter("error")
        for _ in range(50):
            pair.optimizer.backward(loss_of(pair.model, 0) * math.nan)
            pair.optimizer.step()
            pair.optimizer.zero_grad()


@on_devices(2)
@late_modes
def test_a_second_clip_sees_what_the_first_has_left(mode):
    pair = Pair(MODES[mode])
    loss_of(pair.model, rank()).backward()
    first = pair.optimizer.clip_grad_norm_(0.01)
    assert pair.optimizer.clip_grad_norm_(math.inf).item() == pytest.approx(0.01, rel=1e-4)
    pair.optimizer.step()
    assert pair.optimizer.last_step.grad_norm == first.item()
    pair.follow((loss_of(pair.reference, other) for other in range(2)), max_norm=0.01)
    pair.check()


@on_devices(2)
def test_a_kept_grad_never_shows_the_loss_scale():
    pair = Pair({"precision": {"loss_scale": 1024}})
    with pair.optimizer.no_sync():
        pair.optimizer.backward(loss_of(pair.model, rank()))
    (expected,) = torch.autograd.grad(loss_of(pair.reference, rank()), pair.reference.head.bias)
    torch.testing.assert_close(pair.module.head.bias.grad, expected)
    with pytest.raises(RuntimeError, match="does not require grad"):
        pair.optimizer.backward(torch.zeros(()), weight=5)
    pair.optimizer.step()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()


@on_devices(2)
@late_modes
def test_a_rank_that_gave_nothing_may_clear_after_the_clip(mode):
    pair = Pair(MODES[mode])
    pair.optimizer.backward(loss_of(pair.model, 0), weight=1 - rank())
    pair.optimizer.clip_grad_norm_(0.01)
    if rank() == 1:
        pair.optimizer.zero_grad()
    pair.optimizer.step()
    pair.follow([loss_of(pair.reference, 0)], max_norm=0.01)
    pair.check()

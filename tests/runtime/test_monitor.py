"""`monitor` and `clip.max_value`, under every way in which a gradient can travel."""

import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.ranks import on_devices, on_ranks, rank, world
from tests.runtime.oracle import FAST, MODES, OVERLAP, STAGE_2, TRANSPORTS, Pair, bits, build, loss_of
from tests.runtime.test_stock_loops import backward, finish

WAYS = MODES | {
    "fast": FAST,
    "unsharded": {"overlap": True},
    "staggered": OVERLAP | {"ranks": {0: {"overlap": False}}},
    "mirror": OVERLAP | {"ranks": {1: {"sharded": False}}},
    "lars": OVERLAP | {"lars": True},
}
MONITOR = {"monitor": True}


def norms_of(model, divisor=1):
    named = model.named_parameters()
    return {name: param.grad.norm().item() / divisor for name, param in named if param.grad is not None}


def assert_reported(optimizer, expected, rel=1e-5):
    last = optimizer.last_step
    assert list(last.grad_norms) == list(expected)
    assert last.grad_norms == pytest.approx(expected, rel=rel)
    assert last.grad_norm == pytest.approx(math.hypot(*expected.values()), rel=rel)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.filterwarnings("ignore:.*matches no rank")
def test_one_rank_alone_reads_each_parameters_norm_and_no_bit_changes(way, transport):
    strategy = WAYS[way] | {"transport": transport}
    pair, without = (Pair(strategy | extra, "adamw", build(dtype=torch.float32)) for extra in (MONITOR, {}))
    assert pair.optimizer.last_step.grad_norms is None
    for step in range(4):
        for each in (pair, without):
            backward(each, step, extra=step != 2)
        expected = norms_of(pair.reference)
        if rank() == 0 and way != "fast":
            assert norms_of(pair.module) == pytest.approx(expected, rel=1e-5)
        finish(pair), finish(without)
        if rank() == world() - 1:
            assert_reported(pair.optimizer, expected)
    assert bits(pair.module) == bits(without.module)
    assert without.optimizer.last_step.grad_norms is without.optimizer.last_step.grad_norm is None


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage1", "stage2", "forward"])
@pytest.mark.parametrize("clipper", ["torch", "method", "stage"])
def test_the_norms_come_before_clipping_and_without_the_scalers_scale(mode, clipper):
    stage = {"clip": {"max_norm": 0.1}} if clipper == "stage" else {}
    pair = Pair(MODES[mode] | MONITOR | stage, model=build(dtype=torch.float32))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(pair.model, rank())).backward()
    scaler.unscale_(pair.optimizer)
    if clipper == "torch":
        clip_grad_norm_(pair.module.parameters(), 0.1)
    elif clipper == "method":
        pair.optimizer.clip_grad_norm_(0.1)
    scaler.step(pair.optimizer)
    sum(loss_of(pair.reference, other) for other in range(world())).backward()
    assert_reported(pair.optimizer, norms_of(pair.reference, world()))


@on_devices(2)
@pytest.mark.parametrize("reduce", ["last", "every"])
@pytest.mark.parametrize("mode", ["stage2", "overlap"])
def test_a_window_reports_its_mean_also_when_it_is_flushed(reduce, mode):
    pair = Pair(MODES[mode] | MONITOR | {"accumulate": {"steps": 3, "reduce": reduce}})
    for length in (3, 2):
        for step in range(length):
            backward(pair, step, extra=step == 0)
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            assert (pair.optimizer.last_step.grad_norms is None) == (step < 2)
        if length < 3:
            pair.optimizer.flush()
        assert_reported(pair.optimizer, norms_of(pair.reference, length))
        torch._foreach_div_([param.grad for param in pair.reference.parameters()], length)
        pair.plain.step(), pair.plain.zero_grad()


@on_devices(2, 3)
@pytest.mark.parametrize("mode", MODES)
def test_a_rank_without_data_gets_them_too(mode):
    pair = Pair(MODES[mode] | MONITOR)
    backward(pair, 0, ranks=range(1, world()))
    expected = norms_of(pair.reference)
    finish(pair)
    assert_reported(pair.optimizer, expected)
    pair.optimizer.step()
    assert pair.optimizer.last_step.grad_norms is None


@on_devices(2)
def test_a_skipped_update_shows_which_gradient_was_not_finite():
    pair = Pair(STAGE_2 | MONITOR | {"precision": {"loss_scale": "dynamic"}})
    pair.optimizer.backward(
        loss_of(pair.model, 0) + pair.module.head.bias.sum() * (math.inf if rank() else 0)
    )
    pair.optimizer.step()
    norms = pair.optimizer.last_step.grad_norms
    assert [name for name, norm in norms.items() if not math.isfinite(norm)] == ["head.bias"]


@on_devices(2, 3)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_max_value_comes_before_max_norm_and_alone_works_during_backward(way, dtype):
    in_backward = WAYS[way].get("overlap") is True
    for max_norm in [None] if in_backward else [None, 0.1]:
        clip = {"clip": {"max_value": 0.01, "max_norm": max_norm}}
        pair = Pair(WAYS[way] | MONITOR | clip, model=build(dtype=dtype))
        for step in range(4):
            backward(pair, step)
            expected = norms_of(pair.reference)
            clip_grad_value_(pair.reference.parameters(), 0.01)
            norm = clip_grad_norm_(pair.reference.parameters(), max_norm or math.inf)
            finish(pair)
            assert_reported(pair.optimizer, expected)
            assert pair.optimizer.last_step.clip_coefficient == (
                max_norm and pytest.approx(max_norm / norm.item(), 1e-4)
            )


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
def test_max_value_hides_no_overflow(mode):
    pair = Pair(MODES[mode] | {"clip": {"max_value": 0.01}, "precision": {"loss_scale": "dynamic"}})
    before = bits(pair.module)
    pair.optimizer.backward(pair.module.head.bias.sum() * math.inf)
    pair.optimizer.step()
    assert not pair.optimizer.last_step.applied and bits(pair.module) == before

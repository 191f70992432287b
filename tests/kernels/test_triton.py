"""The Triton kernel on a GPU, or in Triton's interpreter. test_triton_build.py starts the interpreter."""

import os
from copy import deepcopy
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import given

import distopt
from distopt.kernels import builders, codecs, select
from distopt.kernels.compact import Storage
from distopt.kernels.interface import Batch, Scaling, Trust
from tests.kernels.oracle import FORMATS, RULES, TRUSTS, make_batch, run, same_bits, written
from tests.kernels.test_agreement import LAYOUTS, cases, check_case, examples, flags
from tests.kernels.test_blocks import DTYPES, check_codec
from tests.kernels.test_compact import STORAGES, check_against_float64, check_encoding, compact_batch
from tests.ranks import rank
from tests.ranks import run as run_on_ranks
from tests.runtime.oracle import MODES, Pair, build, loss_of

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda:0")
if reason := builders.TritonBuilder().why_not(DEVICE):
    pytestmark = [pytest.mark.gpu, pytest.mark.skip(reason=reason)]
else:
    # The interpreter also computes the elements past a tensor's end, and numpy warns of those.
    pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
    from distopt.kernels import blocks_triton, triton

each_trust = pytest.mark.parametrize("trust", TRUSTS.values(), ids=TRUSTS)
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
SHAPES = [(2048 + 64,), (5, 3)]


def without_fallback():
    kernel = triton.TritonKernel()
    kernel._fallback = None
    return kernel


def on_device(*numbers):
    return torch.tensor(numbers, device=DEVICE).unbind()


@given(case=cases(DEVICE), as_tensors=flags)
@examples(150)
def test_it_agrees_with_float64(case, as_tensors):
    check_case(triton.TritonKernel(), case, as_tensors=as_tensors)


@each_trust
@pytest.mark.parametrize("rule", RULES)
def test_tensors_of_several_blocks_agree_with_float64(rule, trust):
    for index, (dtype, masters) in enumerate(FORMATS):
        batch = make_batch(RULES[rule], [(0,), (2, 2052), (2049,)], dtype, masters=masters, device=DEVICE)
        batch.grads[1] = LAYOUTS["unaligned" if index % 2 else "contiguous"](batch.grads[1])
        check_case(without_fallback(), (RULES[rule], trust, batch, 3.0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_passes_its_trial(dtype):
    assert builders.failed_trial("triton", DEVICE, dtype) is None


@each_trust
@halves
def test_one_launch_does_it_all_and_a_trust_ratio_takes_two(dtype, trust):
    options, scaling = (
        replace(RULES["amsgrad"], lr=on_device(0.125)[0].double()),
        Scaling(*on_device(3.0, 0.0)),
    )
    narrow, wide = (make_batch(options, SHAPES, dtype, masters=True, device=DEVICE) for _ in range(2))
    narrow.grads = [grad.to(dtype) for grad in narrow.grads]
    wide.grads = [grad.float() for grad in narrow.grads]
    for batch in (narrow, wide):
        batch.params[0][:5] = 7.0
    wide.masters[0][:5] = 7.0
    with mock.patch.object(triton, "_run", side_effect=triton._run) as launch:
        run(without_fallback(), options, trust, narrow, scaling)
    assert launch.call_count == (2 if trust else 1) and narrow.params[1]._version > 0
    run(without_fallback(), replace(options, lr=0.125), trust, wide, scaling)
    assert same_bits(written(narrow), written(wide))


def test_a_later_step_in_the_same_memory_needs_no_new_table():
    options, trust, kernel = RULES["adam"], TRUSTS["layerwise"], without_fallback()
    batch, other = (make_batch(options, SHAPES, device=DEVICE) for _ in range(2))
    with mock.patch.object(triton, "_table", side_effect=triton._table) as table:
        for grads in (batch.grads, batch.grads, [grad.clone() for grad in batch.grads]):
            kernel.step(options, trust, replace(batch, grads=grads, cache={}), Scaling())
    for _ in range(3):
        without_fallback().step(options, trust, other, Scaling())
    assert table.call_count == 2 and same_bits(written(batch), written(other))
    with pytest.raises(ValueError, match="shape"):
        kernel.step(options, trust, replace(batch, grads=[grads[0], grads[1][:4]], cache={}), Scaling())


@pytest.mark.parametrize("size", [1e-30, 1e25])
def test_a_trust_ratio_is_right_where_the_squared_norms_are_outside_fp32(size):
    batch = make_batch(options := RULES["sgd"], [(40,)], device=DEVICE)
    batch.params[0].mul_(size), batch.grads[0].mul_(size)
    before, trust = batch.params[0].double(), Trust(0.25, 0.0)
    without_fallback().step(replace(options, lr=1.0), trust, batch, Scaling())
    assert ((batch.params[0] - before).norm() / before.norm()).item() == pytest.approx(0.25, rel=1e-5)


@each_trust
def test_the_devices_flag_skips_everything(trust):
    batch = make_batch(RULES["adam"], SHAPES, torch.bfloat16, masters=True, device=DEVICE)
    batch.params[1].add_(1)
    before = deepcopy(written(batch) + batch.steps)
    without_fallback().step(RULES["adam"], trust, batch, Scaling(*on_device(2.0, 1.0)))
    assert same_bits(written(batch) + batch.steps, before)


@halves
def test_masters_are_rounded_as_torch_rounds(dtype):
    eps, largest = torch.finfo(dtype).eps, torch.finfo(torch.float32).max
    values = [
        1 + eps / 2,
        1 + 3 * eps / 2,
        -1 - eps / 2,
        1 + eps * 0.51,
        1e-7,
        largest,
        -torch.inf,
        torch.nan,
    ]
    (target,), (step,) = on_device(values), on_device(1.0)
    batch = Batch([torch.zeros_like(target, dtype=dtype)], [-target], {}, [step], [torch.zeros_like(target)])
    without_fallback().update(replace(RULES["sgd"], lr=1.0, weight_decay=0.0), batch, Scaling())
    torch.testing.assert_close(batch.params[0], target.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_norms_of_a_long_tensor_are_right_and_the_same_every_time():
    size = 5 * 2048 + 1 if DEVICE.type == "cpu" else 3 * 2**22 + 1
    batch = make_batch(RULES["sgd"], [(7,), (size,), (9,)], device=DEVICE)
    first, *others = (
        without_fallback().measure(RULES["sgd"], TRUSTS["layerwise"], batch, Scaling()) for _ in range(4)
    )
    wanted = [
        [x.double().square().sum() for x in pair] for pair in zip(batch.params, batch.grads, strict=True)
    ]
    torch.testing.assert_close(first.cpu(), torch.tensor(wanted), rtol=1e-12, atol=0)
    assert all(torch.equal(first, other) for other in others)


@pytest.fixture
def fresh_trials():
    builders.failed_trial.cache_clear(), builders._warn_once.cache_clear()
    yield
    builders.failed_trial.cache_clear()


def with_a_wrong_eps():
    numbers = triton._numbers
    return mock.patch.object(triton, "_numbers", lambda *args: numbers(*args) | {"eps": 0.1})


FAULTS = {
    "weights differ from the reference's for Adam": with_a_wrong_eps,
    "raised RuntimeError: no compiler": lambda: mock.patch.object(
        triton, "_run", side_effect=RuntimeError("no compiler")
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_failed_trial_auto_warns_and_the_name_raises(fault, fresh_trials, monkeypatch):
    monkeypatch.setenv("DISTOPT_BUILD_NATIVE", "0")
    with FAULTS[fault](), pytest.warns(UserWarning, match=f"{fault}\n.*DISTOPT_BUILD_TRITON=0"):
        assert select("auto", DEVICE, torch.float32).name == "fused"
    with pytest.raises(distopt.DistoptError, match=f"{fault}. Use one of: auto, fused"):
        select("triton", DEVICE, torch.float32)


def train(strategy, optimizer, fails_on=None):
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():
        patch.setenv("DISTOPT_BUILD_NATIVE", "0")
        if rank() == fails_on:
            patch.setattr(builders, "failed_trial", lambda name, *_: "no" if name == "triton" else None)
        pair = Pair(strategy | {"bucket_mb": 1}, optimizer, build(dtype=torch.float32).to(DEVICE))
        pair.train(2)
        return str(pair.optimizer.plan)


@pytest.mark.parametrize(
    ("strategy", "optimizer"),
    [
        (MODES["stage2"] | {"clip": {"max_norm": 0.1}}, "adamw"),
        (MODES["overlap"] | {"lars": True}, "adam"),
        (MODES["forward"] | {"lars": {"coeff": 0.02}}, "sgd"),
    ],
)
def test_two_ranks_train_on_it_as_one_process_does_on_torch(strategy, optimizer):
    assert all("Kernel: triton" in plan for plan in run_on_ranks(2, lambda: train(strategy, optimizer)))


@pytest.mark.filterwarnings("ignore:distopt uses a slower kernel")
def test_replicas_use_it_only_if_it_has_passed_on_all_of_them():
    assert all("Kernel: fused" in plan for plan in run_on_ranks(2, lambda: train({}, "adam", fails_on=1)))


@pytest.mark.parametrize("mode", ["plain", "overlap"])
def test_bf16_weights_with_masters_follow_the_reference_kernel(mode):
    masters = []
    for kernel in ("triton", "reference"):
        model = build(dtype=torch.bfloat16).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        strategy = MODES[mode] | {"kernel": kernel, "precision": {"master_weights": True}}
        optimizer = distopt.wrap(model, optimizer, strategy)
        with torch.enable_grad():
            loss_of(model, 0).backward()
        optimizer.step()
        masters.append(deepcopy(optimizer.state_dict()["state"]))
        optimizer.close()
    assert "master_weight" in masters[0][0]
    torch.testing.assert_close(*masters)


@pytest.mark.parametrize("storage", STORAGES)
def test_compact_storage_agrees_with_float64_and_rounds_as_the_reference_does(storage):
    check_encoding(without_fallback(), storage, DEVICE)
    for rule, trust in product(["amsgrad", "adagrad", "nesterov", "sgd"], TRUSTS.values()):
        batch = compact_batch(RULES[rule], storage, [(33,), (2048 + 64,)], DEVICE)
        check_against_float64(without_fallback(), RULES[rule], trust, batch)


def test_compact_storage_passes_its_trial():
    assert builders.failed_trial("triton", DEVICE, torch.bfloat16, Storage("int8", packed=True)) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_codec_has_the_bits_of_the_reference_over_several_blocks(dtype):
    check_codec(blocks_triton.TritonCodec(), dtype, DEVICE)


def test_a_codec_is_used_only_if_it_passes_its_trial(monkeypatch):
    monkeypatch.setenv("DISTOPT_BUILD_NATIVE", "0")
    assert codecs.codec_for(DEVICE, torch.float32, torch.bfloat16).name == "triton"
    codecs._passes_trial.cache_clear()
    monkeypatch.setattr(blocks_triton.TritonCodec, "add_change", lambda *_: None)
    with pytest.warns(UserWarning, match="its results differ"):
        assert codecs.codec_for(DEVICE, torch.float32).name == "reference"
    codecs._passes_trial.cache_clear()

"""Compact state and packed masters in each kernel, against the formulas in float64 and against each other."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from distopt.kernels import compact, select
from distopt.kernels.coded import StateColumn
from distopt.kernels.compact import Storage
from distopt.kernels.interface import AdagradOptions, AdamOptions, ArgumentError, Batch, Compact, Scaling
from distopt.kernels.trial import compacted
from tests.kernels.extension import INSTRUCTION_SETS
from tests.kernels.oracle import CPU, KERNELS, RULES, TRUSTS, expected, make_batch, run, same_bits, written

SIZES = [(0,), (1,), (31,), (32,), (33,), (600,), (2049,)]
# The dtype of the weights, whether they have masters, and the storage.
STORAGES = {
    "int8": (torch.float32, False, Storage("int8")),
    "bf16": (torch.float32, False, Storage("bf16")),
    "fp32 beside bf16": (torch.bfloat16, False, Storage("fp32")),
    "int8 beside fp16": (torch.float16, False, Storage("int8")),
    "int8 with masters": (torch.float16, True, Storage("int8")),
    "packed": (torch.bfloat16, True, Storage(None, packed=True)),
    "packed and int8": (torch.bfloat16, True, Storage("int8", packed=True)),
}


def compact_batch(options, storage, sizes=SIZES, device="cpu"):
    dtype, masters, how = STORAGES[storage]
    return compacted(make_batch(options, sizes, dtype, masters=masters, device=device), how)


def stored(batch):
    return [*written(batch), *(scale for column in batch.compact.scales.values() for scale in column)]


def state_of(batch, row):
    """Decoded by the formulas of the manual, in float64."""
    state = {}
    for name, column in batch.state.items():
        values = column[row].cpu().double().numpy()
        if batch.compact.scales:
            scales = batch.compact.scales[name][row].cpu().double().numpy().repeat(32)[: len(values)]
            signed = column[row].dtype == torch.int8
            values = scales * (np.sign(values) * (values / 127) ** 2 if signed else (values / 255) ** 4)
        state[name] = values
    return state


def weights_of(batch, row):
    if batch.masters is None or batch.masters[row].dtype != torch.int16:
        return (batch.masters or batch.params)[row].cpu().double().numpy()
    high, low = (
        x.cpu().view(torch.int16).numpy().astype(np.int32) for x in (batch.params[row], batch.masters[row])
    )
    return ((high << 16) + low).view(np.float32).astype(np.float64)


def check_against_float64(kernel, options, trust, batch):
    """The weights move by the unrounded moments, and each stored moment is one of its two neighbours."""
    before = deepcopy(batch)
    run(kernel, options, trust, batch, Scaling(torch.tensor(3.0, device=batch.params[0].device)))
    for row, param in enumerate(batch.params):
        g = before.grads[row].cpu().double().numpy() / 3
        w, state = expected(options, trust, weights_of(before, row), g, state_of(before, row), 3)
        precision = torch.finfo(torch.float32 if batch.masters else param.dtype).eps
        np.testing.assert_allclose(weights_of(batch, row), w, rtol=max(precision, 1e-5), atol=2e-6)
        assert not batch.masters or np.allclose(param.cpu().double(), w, rtol=torch.finfo(param.dtype).eps)
        for name, found in state_of(batch, row).items():
            dtype = batch.state[name][row].dtype
            if dtype.is_floating_point:
                np.testing.assert_allclose(
                    found, state[name], rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-6
                )
                continue
            scales = batch.compact.scales[name][row].cpu().double().numpy()
            sizes = np.pad(np.abs(state[name]), (0, -len(g) % 32)).reshape(-1, 32)
            np.testing.assert_allclose(scales, sizes.max(1, initial=0), rtol=1e-4, atol=1e-6)
            x = np.abs(state[name]) / scales.repeat(32)[: len(g)]
            exact = 127 * np.sign(state[name]) * x**0.5 if dtype == torch.int8 else 255 * x**0.25
            exact = exact if dtype == torch.int8 else np.maximum(exact, 2 * (exact > 0))
            assert np.all(np.abs(batch.state[name][row].cpu().numpy() - exact) < 1.1)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("storage", STORAGES)
def test_an_update_agrees_with_float64(kernel, storage):
    for options in RULES.values():
        for trust in TRUSTS.values():
            batch = compact_batch(options, storage)
            check_against_float64(select(kernel, CPU, batch.params[0].dtype), options, trust, batch)


def check_encoding(kernel, storage, device="cpu"):
    """With these betas the new moments are exact, so the kernel has to round them as the reference does."""
    options = AdamOptions(0.0, 0.0, 0.0, 1e-8, 0.0, amsgrad=True)
    ours, theirs = (compact_batch(options, storage, device=device) for _ in range(2))
    for batch in (ours, theirs):
        batch.grads[-1][:64] *= torch.logspace(-30, 3, 64, device=device).to(batch.grads[-1].dtype)
        batch.grads[-1][64:96] = 0
    kernel.update(options, ours, Scaling())
    select("reference", torch.device(device), torch.float32).update(options, theirs, Scaling())
    assert same_bits(stored(ours), stored(theirs))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("storage", STORAGES)
def test_the_native_kernel_rounds_as_the_reference_does(instruction_set, storage):
    from distopt.kernels.native import NativeKernel

    check_encoding(NativeKernel(instruction_set), storage)


def cut_at(batch, cut):
    """One long tensor as two, over the same memory."""

    def halves(column, at=cut):
        return [column[0][:at], column[0][at:]]

    scales = {name: halves(column, cut // 32) for name, column in batch.compact.scales.items()}
    return Batch(
        halves(batch.params),
        halves(batch.grads),
        {name: halves(column) for name, column in batch.state.items()},
        batch.steps * 2,
        batch.masters and halves(batch.masters),
        compact=Compact([batch.compact.origins[0], batch.compact.origins[0] + cut], scales),
    )


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("rule", ["amsgrad", "adagrad", "nesterov"])
def test_the_bits_depend_on_no_cut_thread_or_instruction_set(storage, rule):
    from distopt.kernels.native import NativeKernel

    make, threads = partial(compact_batch, RULES[rule], storage, [(70_001,)]), torch.get_num_threads()
    NativeKernel().update(RULES[rule], whole := make(), Scaling())
    try:
        for count, instruction_set in enumerate(INSTRUCTION_SETS, 1):
            torch.set_num_threads(count)
            NativeKernel(instruction_set).update(
                RULES[rule], cut_at(batch := make(), 64 * 77 * count), Scaling()
            )
            assert same_bits(stored(batch), stored(whole))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("kernel", ["native", "foreach"])
@pytest.mark.parametrize("trust", TRUSTS.values(), ids=TRUSTS)
def test_a_skipped_update_writes_nothing(kernel, trust):
    batch = compact_batch(RULES["amsgrad"], "packed and int8")
    before = deepcopy(stored(batch))
    run(select(kernel, CPU, torch.bfloat16), RULES["amsgrad"], trust, batch, Scaling(None, torch.tensor(1.0)))
    assert same_bits(stored(batch), before)


@pytest.mark.parametrize("storage", ["int8", "packed and int8"])
def test_addends_and_copies_work_as_on_plain_state(storage):
    from distopt.kernels.native import NativeKernel

    fused, plain = (compact_batch(RULES["adam"], storage, [(4096,), (45,)]) for _ in range(2))
    fused.addends, fused.factors = [[torch.ones_like(grad) for grad in fused.grads]], [0.5, 2.0]
    fused.copies = [list(map(torch.zeros_like, fused.params))]
    plain.grads = [grad * 0.5 + 2 for grad in plain.grads]
    for batch in (fused, plain):
        NativeKernel().update(RULES["adam"], batch, Scaling())
    assert same_bits(stored(fused), stored(plain)) and same_bits(fused.copies[0], plain.params)


@pytest.mark.parametrize("kernel", ["native", "reference"])
def test_a_batch_that_does_not_fit_is_refused(kernel):
    good = compact_batch(RULES["adam"], "int8", [(70,)])
    short = {name: [column[0][:2]] for name, column in good.compact.scales.items()}
    for bad in (
        replace(good, compact=Compact([0], short)),
        replace(good, compact=Compact([0])),
        replace(good, compact=Compact([], good.compact.scales)),
        replace(good, state=good.state | {"exp_avg": good.state["exp_avg_sq"]}),
        replace(good, compact=None),
    ):
        with pytest.raises(ArgumentError):
            select(kernel, CPU, torch.float32).update(RULES["adam"], replace(bad, cache={}), Scaling())


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
def test_a_value_that_has_a_code_keeps_it_under_any_noise(name):
    """Checkpoints rest on this, and so do rows without a gradient."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(4000, 32, generator=generator) ** 5 * torch.logspace(-44, 30, 4000)[:, None]
    column = StateColumn.zeros("int8", name, values.numel(), CPU)
    column.write(values.view(-1) if column.signed else values.abs().view(-1))
    for bits in (
        None,
        torch.zeros(values.numel(), dtype=torch.int64),
        torch.full([values.numel()], 2**32 - 1),
    ):
        again = compact.encode(column.read(), column.stored.dtype, column.signed, bits)
        assert same_bits(again, (column.stored, column.scales))


def test_packing_is_lossless_and_old_low_bits_spoil_no_special_weight():
    bits = torch.randint(-(2**31), 2**31, (200_000,), generator=torch.Generator().manual_seed(0))
    masters = torch.cat([bits.int().view(torch.float32), torch.tensor([0.0, -0.0, 1 + 2**-8, torch.inf])])
    masters = masters[~masters.isnan() & ((masters.abs() < 3.3e38) | masters.isinf())]
    high, low = compact.pack(masters)
    assert same_bits([compact.unpack(high, low)], [masters])
    assert torch.equal(high != masters.bfloat16(), (masters.view(torch.int32) & 0x1FFFF) == 0x8000)
    assert compact.pack(torch.tensor([-1], dtype=torch.int32).view(torch.float32))[0].isnan()
    edited = torch.tensor([0.0, -0.0, torch.inf, -torch.inf], dtype=torch.bfloat16)
    assert same_bits([compact.unpack(edited, torch.full([4], -5, dtype=torch.int16))], [edited.float()])


# Long runs on the native kernel, beside the same with fp32 state.


def follow(options, state_format, gradients, size=2048):
    """The weights and the state after these gradients, from zeros."""
    from distopt.kernels.native import NativeKernel

    plain = make_batch(options, [(size,)], steps=[1])
    plain.params[0].zero_(), plain.steps[0].zero_()
    batch, kernel = compacted(plain, Storage(state_format)), NativeKernel()
    for gradient in gradients:
        batch.grads[0].copy_(gradient)
        kernel.step(options, None, batch, Scaling())
    return batch.params[0].double(), {name: torch.from_numpy(x) for name, x in state_of(batch, 0).items()}


def noisy(steps, scale=1.0, mean=0.3, size=2048):
    generator = torch.Generator().manual_seed(0)
    return ((torch.randn(size, generator=generator) + mean) * scale for _ in range(steps))


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


ADAM = AdamOptions(1e-3, 0.9, 0.999, 1e-12, 0.0)
each_format = pytest.mark.parametrize("state_format", ["int8", "bf16"])


@each_format
@pytest.mark.parametrize("scale", [1.0, 1e-7])
def test_tiny_gradients_are_followed_as_well_as_large_ones(state_format, scale):
    (ours, state), (exact, wanted) = (follow(ADAM, one, noisy(300, scale)) for one in (state_format, "fp32"))
    assert error(ours, exact) < 0.04 and error(state["exp_avg_sq"], wanted["exp_avg_sq"]) < 0.15


@pytest.mark.parametrize(("outlier", "bound"), [(100, 0.2), (1000, 0.4)])
def test_an_outlier_does_not_spoil_the_others_of_its_group(outlier, bound):
    scales = torch.ones(2048).index_fill_(0, torch.arange(0, 2048, 32), outlier)
    ours, exact = (follow(ADAM, one, noisy(300, scales))[0][scales == 1] for one in ("int8", "fp32"))
    assert error(ours, exact) < bound


@pytest.mark.parametrize("size", [1e-5, 1e-7])
def test_a_tiny_element_takes_no_larger_step_than_its_groups_largest(size):
    gradient = torch.full([2048], size).index_fill_(0, torch.arange(0, 2048, 32), 1)
    before, after = (follow(ADAM, "int8", [gradient] * steps)[0] for steps in (5, 6))
    assert (after - before).abs().max() < 2 * ADAM.lr


@each_format
def test_a_rare_row_comes_to_rest_beside_busy_ones(state_format):
    """Rounded to nearest, its mean would stay at a few codes, and push its weight for ever."""
    rare = torch.arange(2048) % 32 >= 16

    def gradients():
        return (gradient * (~rare | (step % 500 == 0)) for step, gradient in enumerate(noisy(2000)))

    (ours, state), (exact, _) = (follow(ADAM, one, gradients()) for one in (state_format, "fp32"))
    assert error(ours[rare], exact[rare]) < 0.2 and state["exp_avg"][rare].abs().max() < 1e-15


@each_format
def test_the_second_moment_decays_over_10_000_steps(state_format):
    """One element of each group stays large, so that it is not only the scale that decays."""
    busy = (torch.arange(2048) % 32 == 0).float()
    _, state = follow(ADAM, state_format, [torch.full([2048], 1000**0.5), *[busy] * 10_000])
    assert state["exp_avg_sq"][busy == 0].mean().item() == pytest.approx(0.999**10_000, rel=0.35)


@each_format
def test_adagrads_sum_keeps_growing(state_format):
    gradient = torch.linspace(0.2, 1, 32).repeat(64)
    first = torch.full([2048], 30.0)  # Beside its square, each later one is far below a rounding step.
    _, state = follow(AdagradOptions(0.1, 0.0, 1e-10, 0.0), state_format, [first, *[gradient] * 10_000])
    mean = state["sum"].view(64, 32).mean(0)
    torch.testing.assert_close(mean, 900 + 10_000 * gradient[:32].double() ** 2, rtol=0.1, atol=0)

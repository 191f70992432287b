"""Every back end against the float64 oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distopt.kernels import base, foreach, select
from distopt.kernels.interface import AdagradOptions, AdamOptions, Scaling, SGDOptions, Trust
from tests.kernels.gaudi import emulated_gaudi
from tests.kernels.oracle import CPU, FORMATS, KERNELS, expected, make_batch, run
from tests.places import is_simulated, own_device
from tests.ranks import on_accelerators

rates = st.sampled_from([0.1, 0.7, 0.0])
decays = st.sampled_from([0.3, 0.0])
flags = st.booleans()
adam = st.builds(
    AdamOptions,
    rates,
    st.sampled_from([0.9, 0.0, 0.4]),
    st.sampled_from([0.999, 0.5, 0.0]),
    st.sampled_from([1e-8, 0.1]),
    decays,
    *[flags] * 4,
)
adagrad = st.builds(
    AdagradOptions,
    rates,
    decays,
    st.sampled_from([1e-10, 0.1]),
    decays,
    st.sampled_from([0.25, 1.0]),
    st.sampled_from([0.0, 2.0]),
    flags,
)
sgd = st.builds(SGDOptions, rates, st.sampled_from([0.9, 0.0]), decays, decays, flags, flags)
trusts = st.none() | st.builds(Trust, st.sampled_from([0.5, 20.0]), decays, decays, flags, flags, flags)
shapes = st.lists(
    st.sampled_from([(131,), (7, 9), (), (0,), (1,), (16,), (3, 1, 5), (2, 3, 4, 5), (4, 0)]),
    min_size=1,
    max_size=4,
)

LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": lambda x: x.permute([*range(x.dim())][::-1]).contiguous().permute([*range(x.dim())][::-1]),
    "gaps": lambda x: torch.stack([x, x], dim=-1)[..., 1],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@st.composite
def cases(draw, device="cpu"):
    options, trust = draw(adam | adagrad | sgd), draw(trusts)
    dtype, masters = draw(st.sampled_from(FORMATS))
    if isinstance(options, SGDOptions) and trust is not None and trust.lr_in_momentum:
        options = replace(options, dampening=0.0)
    sizes = draw(shapes)
    steps = [draw(st.sampled_from([3, 1, 2, 10_000])) for _ in sizes]
    seed = draw(st.integers(0, 99))
    batch = make_batch(options, sizes, dtype, masters=masters, steps=steps, seed=seed, device=device)

    # Beyond 1e19 and 1e-23, a sum of squares in fp32 would overflow or vanish.
    extreme = 8.0 if dtype == torch.float16 else 1e25 if isinstance(options, SGDOptions) else 1e14
    magnitudes = st.sampled_from([1.0, 1.0, 0.0, extreme, 1 / extreme])
    for i in range(len(sizes)):
        of_weight, of_grad = draw(magnitudes), draw(magnitudes)
        if extreme == 1e25 and 0 not in (of_weight, of_grad):
            of_grad = of_weight  # Or the trust ratio itself would leave the range of fp32.
        (batch.masters or batch.params)[i].mul_(of_weight)
        if masters:
            batch.params[i].copy_(batch.masters[i])
        batch.grads[i].mul_(of_grad)
        for name, column in batch.state.items():
            column[i].mul_((of_grad or 1) ** (2 if "sq" in name or name == "sum" else 1))

    layouts = st.sampled_from(list(LAYOUTS))
    common = draw(st.none() | layouts)
    for column in (batch.params, batch.grads, batch.masters or [], *batch.state.values()):
        column[:] = [LAYOUTS[common or draw(layouts)](tensor) for tensor in column]
    return options, trust, batch, draw(st.sampled_from([None, 4.0, 3.0]))


def numbers(tensor):
    return tensor.double().cpu().numpy().copy()


def assert_near(tensor, wanted, *terms, roundings=40):
    """Within one rounding of the stored value, and a few of the largest term that went into it."""
    stored = torch.finfo(tensor.dtype)
    computed = torch.finfo(torch.promote_types(tensor.dtype, torch.float32))
    largest = max(np.abs(term).max(initial=0) for term in (wanted, *terms))
    atol = roundings * computed.eps * largest + stored.smallest_normal * stored.eps
    np.testing.assert_allclose(numbers(tensor), wanted, rtol=stored.eps, atol=atol, equal_nan=False)


def check_case(kernel, case, *, as_tensors=False):
    options, trust, batch, scale = case
    weights, grads = batch.masters or batch.params, [grad.clone() for grad in batch.grads]
    before = [
        (
            numbers(weights[i]),
            numbers(grads[i]) / (scale or 1),
            {k: numbers(v[i]) for k, v in batch.state.items()},
        )
        for i in range(len(weights))
    ]
    given_options = options
    if as_tensors:
        floats = {k: v for k, v in vars(options).items() if not isinstance(v, bool) and v}
        given_options = replace(
            options, **{k: torch.tensor(v, dtype=torch.float64) for k, v in floats.items()}
        )
    scaling = Scaling(*torch.tensor([scale, 0.0], device=grads[0].device)) if scale else Scaling()
    run(kernel, given_options, trust, batch, scaling)

    assert all(map(torch.equal, grads, batch.grads))
    roundings = 40
    if kernel.name == "fused" and weights[0].is_cuda:  # Its Adam rounds the betas before it takes 1 - beta.
        roundings += sum(2 / (1 - getattr(options, beta, 0)) for beta in ("beta1", "beta2"))
    for i, (w, g, state) in enumerate(before):
        # A layer-wise step goes on from the state as it was rounded, which is checked by itself.
        stored = {name: numbers(column[i]) for name, column in batch.state.items()}
        new_w, new_state = expected(options, trust, w, g, state, batch.steps[i].item(), stored)
        if np.abs(new_w).max(initial=0) > torch.finfo(batch.params[i].dtype).max:
            continue
        assert_near(weights[i], new_w, w, roundings=roundings)
        for name, column in batch.state.items():
            assert_near(column[i], new_state[name], state[name], roundings=roundings)
        assert torch.equal(batch.params[i], weights[i].to(batch.params[i].dtype))


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.parametrize("name", KERNELS)
@given(case=cases(), as_tensors=flags)
@examples(250)
def test_back_end_agrees(name, case, as_tensors):
    check_case(select(name, CPU, torch.float32), case, as_tensors=as_tensors)


@pytest.mark.parametrize("name", ["fused", "foreach"])
@given(case=cases(), as_tensors=flags)
@examples(200)
def test_the_path_for_accelerators_agrees(name, case, as_tensors):
    """The branches that may not read a tensor, taken on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (base, foreach):
            patch.setattr(module, "is_on_host", lambda tensor: False)
        check_case(select(name, CPU, torch.float32), case, as_tensors=as_tensors)


def check_on_the_device(name):
    @given(case=cases(own_device()), as_tensors=flags)
    @examples(40 if is_simulated() else 150)
    def check(case, as_tensors):
        check_case(select(name, own_device(), torch.float32), case, as_tensors=as_tensors)

    with torch.no_grad():
        check()


@on_accelerators(1)
@pytest.mark.parametrize("name", ["fused", "foreach", "reference"])
def test_back_end_agrees_on_an_accelerator(name):
    check_on_the_device(name)


@pytest.mark.parametrize("lazy", [True, False])
@given(case=cases().filter(lambda case: case[2].params[0].dtype != torch.float64), as_tensors=flags)
@examples(150)
def test_hpu_agrees(lazy, case, as_tensors):
    with emulated_gaudi(lazy):
        check_case(select("hpu", torch.device("hpu"), torch.float32), case, as_tensors=as_tensors)

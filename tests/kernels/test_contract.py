"""What `Kernel` promises, for every back end."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from distopt.kernels import base, foreach, fused, select
from distopt.kernels.interface import ArgumentError, Batch, Scaling
from tests.kernels.oracle import CPU, FORMATS, KERNELS, RULES, TRUSTS, make_batch, run, same_bits, written

SHAPES = [(37,), (5, 3)]

each_rule = pytest.mark.parametrize("options", RULES.values(), ids=RULES)
each_trust = pytest.mark.parametrize("trust", TRUSTS.values(), ids=TRUSTS)


@pytest.fixture(params=KERNELS)
def kernel(request):
    return select(request.param, CPU, torch.float32)


@each_trust
@pytest.mark.parametrize("readable", [True, False])
def test_found_inf_writes_nothing(kernel, trust, readable, monkeypatch):
    for module in (base, foreach):
        monkeypatch.setattr(module, "is_on_host", lambda tensor: readable)
    scaling = Scaling(torch.tensor(2.0), torch.tensor(1.0))
    for options in RULES.values():
        for dtype, masters in FORMATS:
            batch = make_batch(options, SHAPES, dtype, masters=masters)
            batch.grads[0][3] = torch.inf
            batch.params[1].add_(1)  # Not even the masters are re-seeded.
            before = deepcopy(written(batch) + batch.steps)
            run(kernel, options, trust, batch, scaling)
            kernel.step(options, trust, batch, scaling)
            assert same_bits(written(batch) + batch.steps, before)


@each_rule
@each_trust
def test_step_counts_and_then_updates(kernel, options, trust):
    stepped = make_batch(options, SHAPES, steps=[2, 6])
    counted = make_batch(options, SHAPES, steps=[3, 7])
    kernel.step(options, trust, stepped, Scaling(found_inf=torch.tensor(0.0)))
    run(kernel, options, trust, counted, Scaling())
    assert same_bits(written(stepped) + stepped.steps, written(counted) + counted.steps)


@each_trust
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_follow_weights_that_were_overwritten(kernel, trust, dtype):
    options = RULES["adam"]
    batch, seeded = (make_batch(options, SHAPES, dtype, masters=True) for _ in range(2))
    batch.params[0][:5] = seeded.params[0][:5] = seeded.masters[0][:5] = 7.0
    for each in (batch, seeded):
        run(kernel, options, trust, each, Scaling())
    assert same_bits(written(batch), written(seeded))


def test_masters_keep_steps_too_small_for_the_weights(kernel):
    options = replace(RULES["sgd"], lr=2.0**-12, weight_decay=0.0)
    batch = Batch([torch.ones(3).bfloat16()], [torch.ones(3)], {}, [torch.tensor(1.0)], [torch.ones(3)])
    for _ in range(64):
        kernel.update(options, batch, Scaling())
    assert batch.params[0].tolist() == [1 - 2.0**-6] * 3


@each_rule
def test_squares_of_parts_add_up_to_the_whole(kernel, options):
    trust = TRUSTS["layerwise"]
    whole, cut = make_batch(options, [(200,)]), make_batch(options, [(200,)])

    def parts(column):
        return list(column[0].split([77, 0, 123]))

    pieces = Batch(
        parts(cut.params), parts(cut.grads), {k: parts(v) for k, v in cut.state.items()}, cut.steps * 3
    )
    squares = kernel.measure(options, trust, pieces, Scaling())
    assert squares.dtype == torch.float64
    kernel.adapt(options, trust, pieces, Scaling(), squares.sum(0).expand(3, 2))
    run(kernel, options, trust, whole, Scaling())
    torch.testing.assert_close(written(cut), written(whole), rtol=1e-6, atol=1e-6)


@each_rule
def test_scratch_gradients_give_the_same_update(kernel, options):
    kept, scratch = make_batch(options, SHAPES), replace(make_batch(options, SHAPES), scratch_grads=True)
    for batch in (kept, scratch):
        kernel.update(options, batch, Scaling(torch.tensor(3.0)))
    assert same_bits(written(kept), written(scratch))


def test_an_empty_batch_is_no_work(kernel):
    options, trust = RULES["adam"], TRUSTS["layerwise"]
    batch = make_batch(options, [])
    kernel.update(options, batch, Scaling())
    kernel.step(options, trust, batch, Scaling())
    squares = kernel.measure(options, trust, batch, Scaling())
    kernel.adapt(options, trust, batch, Scaling(), squares)
    assert squares.shape == (0, 2)


FAULTS = {
    "shape": (lambda x: x[:-1], "has shape"),
    "same size": (lambda x: x.reshape(3, 5), "has shape"),
    "dtype": (lambda x: x.double(), "has dtype"),
    "device": (lambda x: x.to("meta"), "has device meta"),
    "sparse": (lambda x: x.to_sparse(), "has layout"),
    "no tensor": (lambda x: None, "is a NoneType"),
}


@pytest.mark.parametrize("column", ["grads", "masters", "exp_avg", "max_exp_avg_sq"])
def test_a_misfit_in_the_last_tensor_raises_before_the_first_is_written(kernel, column):
    options = RULES["amsgrad"]
    for spoil, message in FAULTS.values():
        batch = make_batch(options, SHAPES, torch.bfloat16, masters=True)
        watched = written(batch) + batch.steps
        before = deepcopy(watched)
        tensors = batch.state.get(column) or getattr(batch, column)
        tensors[1] = spoil(tensors[1])
        for trust in TRUSTS.values():
            with pytest.raises(ArgumentError, match=rf"{column}\[1\] {message}"):
                kernel.step(options, trust, batch, Scaling())
        assert same_bits(watched, before)


def test_other_bad_batches_are_named(kernel):
    options, trust = RULES["adam"], TRUSTS["layerwise"]
    good = make_batch(options, SHAPES)
    before = deepcopy(written(good))
    for changes, message in [
        ({"grads": good.grads[:1]}, "Got 1 grads for 2 parameters"),
        ({"state": {"exp_avg": good.state["exp_avg"]}}, "no 'exp_avg_sq'"),
        ({"steps": [torch.tensor(1)] * 2}, r"steps\[0\] has dtype torch.int64"),
        ({"params": [p.long() for p in good.params]}, "cannot be torch.int64"),
        ({"masters": good.params}, "with master weights cannot be torch.float32"),
        ({"params": [torch.ones(1).expand(37), good.params[1]]}, r"params\[0\] is expanded"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel.update(options, replace(good, cache={}, **changes), Scaling())
    with pytest.raises(ArgumentError, match="grad_scale has shape"):
        kernel.update(options, good, Scaling(torch.ones(2)))
    with pytest.raises(ArgumentError, match="squares has shape"):
        kernel.adapt(options, trust, good, Scaling(), torch.ones(1, 2, dtype=torch.float64))
    assert same_bits(written(good), before)


@each_rule
@each_trust
@pytest.mark.parametrize("name", ["foreach", "reference"])
def test_the_device_is_never_read(name, options, trust):
    """Reading a meta tensor raises."""
    one = torch.ones((), device="meta")
    for tensors in (
        {},
        {key: one for key, value in vars(options).items() if not isinstance(value, bool) and value},
    ):
        batch = make_batch(options, SHAPES, torch.bfloat16, masters=True, device="meta")
        kernel = select(name, one.device, torch.bfloat16)
        kernel.step(replace(options, **tensors), trust, batch, Scaling(one, one))
        assert batch.masters[0]._version > 0


@each_rule
def test_fused_uses_one_fused_operator_for_the_batch(options):
    batch = make_batch(options, SHAPES, torch.bfloat16, masters=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused.FusedKernel().update(options, batch, Scaling(torch.tensor(2.0)))
    assert sum(event.name.startswith("aten::_fused_") for event in profile.events()) == 1


@each_trust
def test_foreach_works_through_a_large_batch_in_runs(trust, monkeypatch):
    options = RULES["adam"]
    at_once, in_runs = (make_batch(options, SHAPES * 3, steps=[1, 2, 3, 4, 5, 6]) for _ in range(2))
    run(foreach.ForeachKernel(), options, trust, at_once, Scaling())
    monkeypatch.setattr(foreach, "_RUN_ON_CPU", 40)
    run(foreach.ForeachKernel(), options, trust, in_runs, Scaling())
    assert same_bits(written(at_once), written(in_runs))

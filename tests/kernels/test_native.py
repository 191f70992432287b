"""What only the C extension promises. These tests fail, and do not skip, if it was not built."""

import multiprocessing
import sys
import threading
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.dlpack import to_dlpack

from distopt.kernels import _native, select
from distopt.kernels.interface import ArgumentError, Batch, Scaling, SGDOptions
from distopt.kernels.native import NativeKernel
from tests.kernels.oracle import CPU, FORMATS, RULES, TRUSTS, make_batch, run, same_bits, written

SETS = list(_native.instruction_sets())
SCALED = Scaling(torch.tensor(3.0))

each_rule = pytest.mark.parametrize("options", RULES.values(), ids=RULES)
each_trust = pytest.mark.parametrize("trust", TRUSTS.values(), ids=TRUSTS)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def outcome(kernel, options, trust, batch):
    """Everything that an update gives, the norms too."""
    batch = deepcopy(batch)
    squares = [] if trust is None else [kernel.measure(options, trust, deepcopy(batch), SCALED)]
    kernel.step(options, trust, batch, SCALED)
    return written(batch) + squares


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_auto_picks_it_with_the_best_instruction_set(dtype):
    kernel = select("auto", CPU, dtype)
    assert kernel.name == "native"
    assert kernel.instruction_set == {"AVX512": "avx512", "AVX2": "avx2"}.get(
        torch.backends.cpu.get_cpu_capability(), SETS[0]
    )


@each_rule
@each_trust
def test_instruction_sets_give_the_same_bits(options, trust):
    if len(SETS) == 1:
        pytest.skip("this processor has only the portable code")
    for dtype, masters in FORMATS:
        batch = make_batch(options, [(size,) for size in (*range(35), 1000)], dtype, masters=masters)
        wanted = outcome(NativeKernel("portable"), options, trust, batch)
        for name in SETS[:-1]:
            assert same_bits(outcome(NativeKernel(name), options, trust, batch), wanted)


@each_trust
@pytest.mark.parametrize("openmp", [True, False])
def test_thread_counts_give_the_same_bits(trust, openmp, set_threads):
    options = RULES["adam"]
    batch = make_batch(options, [(300_001,), (0,), *[(777,)] * 100, (32_768,), (32_769,)], torch.float64)
    set_threads(1)
    wanted = outcome(NativeKernel(), options, trust, batch)
    for count in (2, 3):
        set_threads(count)
        assert same_bits(outcome(NativeKernel(openmp=openmp), options, trust, batch), wanted)


@each_rule
def test_one_call_for_both_passes_gives_the_bits_of_two_calls(options):
    trust, shapes = TRUSTS["layerwise"], [(5,), (300_001,), (0,), (32_768,), (32_769,), (9,)]
    one, two = make_batch(options, shapes, steps=[2] * 6), make_batch(options, shapes, steps=[3] * 6)
    NativeKernel().step(options, trust, one, SCALED)
    run(NativeKernel(), options, trust, two, SCALED)
    assert same_bits(written(one), written(two))
    wanted = make_batch(options, shapes, steps=[3] * 6)
    run(select("reference", CPU, torch.float32), options, trust, wanted, SCALED)
    torch.testing.assert_close(written(one), written(wanted))


def test_all_threads_flush_denormals_if_the_caller_does(set_threads):
    set_threads(2)
    torch.ones(1 << 20).sum()  # The pool's threads start now, and keep their denormals.
    batch = Batch([torch.zeros(1 << 21)], [torch.full((1 << 21,), 1e-30)], {}, [torch.tensor(1.0)])
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        NativeKernel().update(SGDOptions(1e-10, 0.0, 0.0, 0.0), batch, Scaling())
    finally:
        torch.set_flush_denormal(False)
    assert not batch.params[0].any()


@each_rule
@each_trust
def test_cuts_give_the_same_bits(options, trust):
    kernel, sizes = NativeKernel(), [1, 15, 17, 0, 100, 67]
    for dtype, masters in FORMATS:
        whole, cut = (make_batch(options, [(sum(sizes),)], dtype, masters=masters) for _ in range(2))

        def parts(column):
            return column and list(column[0].split(sizes))

        state = {name: parts(column) for name, column in cut.state.items()}
        pieces = Batch(parts(cut.params), parts(cut.grads), state, cut.steps * len(sizes), parts(cut.masters))
        run(kernel, options, trust, whole, SCALED)
        if trust is None:
            kernel.update(options, pieces, SCALED)
        else:
            squares = kernel.measure(options, trust, pieces, SCALED).sum(0)
            kernel.adapt(options, trust, pieces, SCALED, squares.expand(len(sizes), 2))
        if trust is not None and dtype == torch.float64:  # The caller adds the parts' squares in float64.
            torch.testing.assert_close(written(cut), written(whole), rtol=1e-14, atol=1e-14)
        else:
            assert same_bits(written(cut), written(whole))


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_is_read_and_rounded_as_torch_does(name, dtype):
    kernel, subtract = NativeKernel(name), SGDOptions(1.0, 0.0, 0.0, 0.0)
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype)
    exact = halves.float()

    def updated(weights, grads):
        batch = Batch([weights.clone()], [grads], {}, [torch.tensor(1.0)], [torch.zeros_like(grads)])
        kernel.update(subtract, batch, Scaling())
        return batch.params[0], batch.masters[0]

    torch.testing.assert_close(
        updated(halves, torch.zeros_like(exact))[1], exact, rtol=0, atol=0, equal_nan=True
    )
    ties = exact[:-1] / 2 + exact[1:] / 2
    edges = torch.tensor([65519.99, 65520.0, 65536.0, 3.4e38, 2.0**-25, 1e-45])
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), edges, -edges])
    rounded = updated(torch.zeros_like(values, dtype=dtype), -values)[0]
    torch.testing.assert_close(rounded, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", SETS)
@each_trust
def test_neighbouring_memory_is_left_alone(name, trust):
    options = replace(RULES["amsgrad"], eps=0.0)  # With eps 0, padding that leaked into a norm would be NaN.
    for dtype, masters in FORMATS:
        outer = make_batch(options, [(64,)], dtype, masters=masters)
        before = deepcopy(written(outer))

        def middle(column):
            return column and [column[0][3:40]]

        state = {key: middle(column) for key, column in outer.state.items()}
        inner = Batch(middle(outer.params), middle(outer.grads), state, outer.steps, middle(outer.masters))
        run(NativeKernel(name), options, trust, inner, Scaling())
        for now, then in zip(written(outer), before, strict=True):
            assert same_bits([now[:3], now[40:]], [then[:3], then[40:]])
            assert now.isfinite().all() and not torch.equal(now, then)


@each_trust
def test_torch_without_the_exchange_api_gives_the_same_bits(trust):
    options, older = RULES["adam"], NativeKernel()
    older.reader = to_dlpack
    batch = make_batch(options, [(), (0,), (3, 1, 7)], torch.bfloat16, masters=True)
    batch.params = [torch.nn.Parameter(param) for param in batch.params]
    older._fallback = None
    assert same_bits(outcome(older, options, trust, batch), outcome(NativeKernel(), options, trust, batch))


def test_a_kept_batch_follows_a_tensor_to_new_memory():
    batch = Batch([torch.zeros(100)], [torch.ones(100)], {}, [torch.tensor(1.0)])
    kernel, subtract = NativeKernel(), SGDOptions(1.0, 0.0, 0.0, 0.0)
    kernel.update(subtract, batch, Scaling())
    batch.params[0].share_memory_()
    kernel.update(subtract, batch, Scaling())
    assert batch.params[0].tolist() == [-2.0] * 100
    batch.params[0].data = torch.zeros(10)
    with pytest.raises(ArgumentError, match="has shape"):
        kernel.update(subtract, batch, Scaling())


def test_a_subclass_without_memory_of_its_own_goes_through_aten():
    # As slices, their null pointers have an offset.
    param, grad = TwoTensor(torch.zeros(6), torch.ones(6))[2:], TwoTensor(torch.ones(6), torch.ones(6))[2:]
    batch = Batch([param], [grad], {}, [torch.tensor(0.0)])
    NativeKernel().step(SGDOptions(0.5, 0.0, 0.0, 0.0), None, batch, Scaling())
    assert (param.a.tolist(), param.b.tolist(), batch.steps[0].item()) == ([-0.5] * 4, [0.5] * 4, 1)


def test_tensors_on_another_device_are_refused():
    batch = make_batch(RULES["adam"], [(3,)], device="meta")
    with pytest.raises(ArgumentError, match="cannot update tensors on meta"):
        NativeKernel().update(RULES["adam"], batch, Scaling())


def test_autograd_notices_the_update():
    weight = torch.ones(3, requires_grad=True)
    with torch.enable_grad():
        loss = (weight * weight).sum()
    NativeKernel().update(RULES["sgd"], Batch([weight], [torch.ones(3)], {}, [torch.tensor(1.0)]), Scaling())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_python_runs_during_an_update(set_threads):
    """The first and last weight differ only while the C code is at work."""
    set_threads(1)
    weight = torch.zeros(1 << 22)
    batch = Batch([weight], [torch.ones(1 << 22)], {}, [torch.tensor(1.0)])
    ends, seen = memoryview(weight.numpy()), threading.Event()

    def update():
        for _ in range(500):
            if not seen.is_set():
                NativeKernel().update(SGDOptions(1.0, 0.0, 0.0, 0.0), batch, Scaling())

    thread = threading.Thread(target=update)
    thread.start()
    while thread.is_alive():
        if ends[-1] > ends[0] and ends[-1] > ends[0]:
            seen.set()
    assert seen.is_set()


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_it_links_neither_torch_nor_openmp():
    with open(_native.__file__, "rb") as file:
        binary = file.read()
    assert b"libc.so" in binary
    assert not [name for name in (b"libtorch", b"libc10", b"libgomp") if name in binary]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads):
    set_threads(2)
    kernel, options = NativeKernel(), SGDOptions(0.5, 0.0, 0.0, 0.0)
    batch = Batch([torch.ones(1 << 17)], [torch.ones(1 << 17)], {}, [torch.zeros(())])
    kernel.step(options, None, batch, Scaling())

    def child():
        kernel.step(options, None, batch, Scaling())
        assert not batch.params[0].numpy().any()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0

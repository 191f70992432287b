"""The copy into shared memory gives what `copy_` gives."""

import pytest
import torch

from distopt.kernels import _native
from distopt.kernels.streaming import copier


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("edge", [1, 8])  # Not aligned, and aligned.
@pytest.mark.parametrize("numel", [0, 1, 1023, 1024, 2048, 2049, 70_001])
def test_all_of_the_target_is_written_and_nothing_beside_it(dtype, edge, numel, monkeypatch):
    sizes, stream = [], _native.stream
    monkeypatch.setattr(_native, "stream", lambda *args: (sizes.append(args[2]), stream(*args)))
    source, frame = torch.randn(numel + 3).to(dtype)[3:], torch.full((numel + 2 * edge,), 7, dtype=dtype)
    copier()(frame[edge:-edge], source)
    assert sizes == [source.nbytes]
    assert torch.equal(frame, torch.nn.functional.pad(source, (edge, edge), value=7))


@pytest.mark.parametrize(
    "change",
    [torch._neg_view, torch.Tensor.double, lambda x: x[:1], lambda x: x.repeat_interleave(2)[::2]],
    ids=["negated", "wider", "broadcast", "strided"],
)
def test_a_source_that_is_not_plain_bytes_is_converted(change):
    source, target = change(torch.randn(4096)), torch.zeros(4096)
    copier()(target, source)
    assert torch.equal(target, torch.zeros(4096).copy_(source))


def test_it_follows_the_switch_of_the_native_kernel(monkeypatch):
    monkeypatch.setenv("DISTOPT_BUILD_NATIVE", "0")
    assert copier() is torch.Tensor.copy_

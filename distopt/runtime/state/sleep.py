"""Moves the state to the host and back. Each tensor stays the same object, so whoever holds it can go on."""

import contextlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distopt._compat.storage import part_of
from distopt.runtime.buckets.program import Program
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.tensors import plain_parts
from distopt.runtime.state.live_view import LiveView


def _point(tensor: Tensor, memory: torch.UntypedStorage) -> None:
    layout = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
    tensor.data = torch.empty(0, dtype=tensor.dtype, device=memory.device).set_(memory, *layout)


def _move(owners: Sequence[Tensor], aliases: Sequence[Tensor], device: torch.device) -> None:
    """One storage at a time. Those of the `aliases` that lie in the memory of the `owners` go along."""
    by_address: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in owners:
        by_address[tensor.untyped_storage().data_ptr()][id(tensor)] = tensor
    starts = sorted(by_address)
    sizes = [max(one.untyped_storage().nbytes() for one in by_address[start].values()) for start in starts]
    along: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in (one for one in aliases if owners and one.device == owners[0].device and one.numel()):
        at = bisect_right(starts, address := tensor.untyped_storage().data_ptr()) - 1
        if at >= 0 and address < starts[at] + sizes[at] and id(tensor) not in by_address[starts[at]]:
            along[starts[at]][id(tensor)] = tensor
    for start in starts:
        tensors = list(by_address[start].values())
        old = tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
        new = old.to(device).untyped_storage()
        for tensor in along[start].values():
            own = tensor.untyped_storage()
            _point(tensor, part_of(new, own.data_ptr() - start, own.nbytes()))
        for tensor in tensors:
            _point(tensor, new)


@contextlib.contextmanager
def on_the_host(context: RankContext, program: Program, view: LiveView) -> Iterator[None]:
    """Between two updates, while the worker is idle. Buffers are dropped, and made again when needed."""
    device, buckets = context.device, program.optimized
    held = (
        part for bucket in buckets for one in bucket.optimizer.state_tensors() for part in plain_parts(one)
    )
    owners = [one for one in held if not one.is_cpu and one.layout == torch.strided and one.numel()]

    def move(target: torch.device) -> None:
        aliases = [*view.handouts.tensors(), *(one for b in buckets for one in b.optimizer.views_of_state())]
        with context.shelf.changing(), torch.inference_mode(False), torch.no_grad(), view.moving():
            _move(owners, aliases, target)
        for bucket in buckets:
            bucket.store.revision += 1

    for bucket in program.buckets:
        bucket.release_all()
    context.scratch.release()
    move(torch.device("cpu"))
    if device.type != "cpu":
        getattr(torch.get_device_module(device), "empty_cache", lambda: None)()
    try:
        yield
    finally:
        if not context.closed:
            move(device)

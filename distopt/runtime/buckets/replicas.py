"""Keeps this rank's copy of the model equal to the others': at the start, its buffers, and on request."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distopt._compat.tensors import copy_each
from distopt.errors import DistoptError
from distopt.plan import Spread
from distopt.runtime.buckets.bucket import Bucket, OptimizedBucket
from distopt.runtime.buckets.buffers import is_writable
from distopt.runtime.buckets.program import Program
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.tensors import digest, fingerprint, plain_parts
from distopt.transport import Spans, Transport

_MESSAGE_BYTES = 32 << 20


def equalise(context: RankContext, spread: Spread | None, tensors: Sequence[Tensor], what: str) -> None:
    """Copy from the first of the ranks that are to have the same."""
    transport = context.among(spread.holders(context.rank)) if spread else context.transport
    broadcast(context, transport, tensors, 0, what)


def _plain(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """A quantized weight consists of such tensors. If it does not tell which, it has to stay as it is."""
    parts = (part for tensor in tensors for part in plain_parts(tensor))
    return (part for part in parts if type(part.data) is Tensor)


def broadcast(
    context: RankContext, transport: Transport, tensors: Sequence[Tensor], source: int, what: str
) -> None:
    """Copy the source's tensors to the transport's other ranks, a few large messages at a time."""
    if transport.group.size == 1:
        return
    sends = transport.group.rank == source
    for message in packed(context, list(filter(is_writable, _plain(tensors))), sends):
        with context.waiting():
            transport.broadcast(message.flat.view(torch.uint8), source, what).wait()
        if not sends:
            overwrite(message.tensors, message.views)


class Packed(NamedTuple):
    flat: Tensor
    tensors: list[Tensor]
    views: list[Tensor]
    """Their places in `flat`."""


def packed(context: RankContext, tensors: Sequence[Tensor], filled: bool) -> Iterator[Packed]:
    batches: dict[torch.dtype, list[list[Tensor]]] = defaultdict(lambda: [[]])
    nbytes: dict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if nbytes[tensor.dtype] >= _MESSAGE_BYTES:
            batches[tensor.dtype].append([])
            nbytes[tensor.dtype] = 0
        batches[tensor.dtype][-1].append(tensor)
        nbytes[tensor.dtype] += tensor.nbytes
    for batch in (batch for of_dtype in batches.values() for batch in of_dtype):
        flat = torch.empty(sum(map(Tensor.numel, batch)), dtype=batch[0].dtype, device=context.device)
        parts = flat.split([tensor.numel() for tensor in batch])
        views = [part.view(tensor.shape) for part, tensor in zip(parts, batch, strict=True)]
        if filled:
            copy_each(views, [tensor.data for tensor in batch])
        yield Packed(flat, batch, views)


def overwrite(tensors: Sequence[Tensor], values: list[Tensor]) -> None:
    # Through `.data`, so that a graph that has saved a buffer can still run its backward.
    targets = [tensor.data for tensor in tensors]
    with torch.inference_mode():  # A buffer that was made in that mode can only be written in it.
        copy_each(targets, values)


def _average(context: RankContext, bucket: Bucket, flat: Tensor, what: str) -> None:
    size = bucket.holders.size
    with context.waiting():
        bucket.holders.transport.all_reduce(Spans.of(flat), bucket.plan.cuts, [1 / size] * size, what)


def average_weights(context: RankContext, program: Program, step: int) -> None:
    """Replace the weights with their mean over the ranks, taken from the masters where there are any."""
    program.memory.take_in()
    for bucket in program.optimized:
        if bucket.plan.local or bucket.dormant:
            continue
        store = bucket.store
        store.allocate_for_stages()
        store.follow_model()
        precise = store.precise_weights().to(context.device)
        _average(context, bucket, precise, f"the mean of {bucket.label} in step {step}")
        store.replace_weights(precise)
        bucket.bump_version(bucket.all_slots)
    program.memory.hand_back()


@contextlib.contextmanager
def showing(context: RankContext, program: Program, name: str, drifted: bool) -> Iterator[None]:
    """Collective. Inside, the parameters hold a stage's state. Leaving does not communicate."""

    def note_change() -> None:
        program.memory.hand_back()
        torch.clear_autocast_cache()
        for bucket in program.optimized:
            bucket.bump_version(bucket.all_slots)

    program.memory.take_in()
    own = [bucket.flat_params.flat.to("cpu", copy=True) for bucket in program.optimized]
    try:
        with torch.inference_mode(False), torch.no_grad(), context.all_or_nothing():
            for bucket in program.optimized:
                _show(context, bucket, name, drifted)
        note_change()
        yield
    finally:
        try:
            program.memory.take_in()
        finally:
            for bucket, weights in zip(program.optimized, own, strict=True):
                bucket.flat_params.flat.copy_(weights)
            note_change()


def _show(context: RankContext, bucket: OptimizedBucket, name: str, drifted: bool) -> None:
    """Overwrite the weights with a stage's state: its owners', or its mean if the ranks have `drifted`.

    Without a `name`, the weights stand for that state themselves.
    """
    store, what = bucket.store, f"the {name or 'weights'} of {bucket.label}"
    values = store.current(name)
    if drifted and not bucket.plan.local and not bucket.dormant:
        dtype = store.stage_dtypes.get(name) or torch.promote_types(values.dtype, torch.float32)
        values = values.to(context.device, dtype, copy=True)
        _average(context, bucket, values, what)
    store.model_weights.copy_(values)
    bucket.gather_now(what)


def first_odd(digests: Sequence[int], firsts: Sequence[int]) -> int | None:
    """The first rank whose digest is not that of the rank that `firsts` has for it."""
    return next((rank for rank, first in enumerate(firsts) if digests[rank] != digests[first]), None)


def first_difference(
    context: RankContext, named: Mapping[str, Tensor], spread: Spread | None = None
) -> tuple[str, list[int]] | None:
    """Collective. The first parameter that differs, and ranks whose copy is not that of its first holder."""
    prints = {name: fingerprint(param) for name, param in named.items()}
    control, what = context.control, "the other ranks' weights"
    firsts = spread.parts if spread else [0] * context.size
    digests = control.numbers(digest(prints), what)
    if (odd := first_odd(digests, firsts)) is None:
        return None
    first = firsts[odd]
    both = control.exchange(prints if context.rank in (first, odd) else None, what)
    name = next(name for name in prints if both[first][name] != both[odd][name])
    everyone = control.exchange(prints[name], what)
    return name, [r for r, theirs in enumerate(everyone) if firsts[r] == first and theirs != everyone[first]]


def compare_weights(
    context: RankContext, replicated: Mapping[Spread | None, Mapping[str, Tensor]]
) -> DistoptError | None:
    for spread, named in replicated.items():
        if (difference := first_difference(context, named, spread)) is not None:
            name, odd = difference
            first = spread.parts[odd[0]] if spread else 0
            return DistoptError(
                f"The replicas differ: {name} on {context.ranks(odd)} is not that on "
                f"{context.ranks([first])}. Change weights and `.grad` alike on all ranks. "
                "Under `local_sgd`, compare after an averaging or after flush()."
            )
    return None

"""The ranks' side of whole gradients: they offer their parts, keep those that some rank's user still holds,
and gather ahead for a loop that reads whole gradients in every step."""

import struct
from collections.abc import Hashable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distopt._compat.autograd import storage_holders
from distopt.runtime.buckets import parts
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.sparse import RowReducer
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.fetch import Kind, Part
from distopt.runtime.core.header import Call, Section, Verdict
from distopt.runtime.core.shelf import copied
from distopt.runtime.grads.window import AccumulationWindow

# A rank names this many past epochs in its header. It fetches what it holds of any older one.
_EPOCHS = struct.Struct("<4Q")


class _Fields(NamedTuple):
    epochs: bytes
    """Of the gradients that the rank's user holds, although they are no longer in `.grad`. 0 is none."""
    held: bytes
    """The shared buckets of those from the epoch that is ending."""
    read: bytes
    """The shared buckets of which it has read whole gradients in each of the last two windows."""


def _part(bucket: OptimizedBucket, slot: int) -> Mapping[Hashable, Part | None]:
    if not bucket.plan.consumed or (total := bucket.reducer.latest()) is None:
        return {}
    if isinstance(bucket.reducer, RowReducer):
        rows = bucket.reducer.own_rows(total, alone=not parts.is_scattered(bucket))
        return {None: Part(rows, None, parts.readers(bucket)) if bucket.holders.counts else None}
    return {None: parts.part_of(bucket, slot, bucket.store.part(total, slot))}


class Wholes:
    """For the model's threads."""

    def __init__(self, window: AccumulationWindow) -> None:
        self._window, self._context, self._program = window, window.context, window.program
        self._parts = parts.LiveParts(self._program.optimized, _part)
        self._context.offer(Kind.GRADIENT, self._parts)
        self._read: dict[int, Bits] = {}
        """The buckets of which whole gradients were read, by window."""
        self._gathered: dict[int, Tensor] = {}
        self._valid: Bits = 0
        """The parameters whose reduced gradient is in those."""
        self._epoch = self._unheld = -1

    def section(self, call: Call) -> Section:
        window, shelf, count = self._window, self._context.shelf, len(self._program.order)
        past = [
            (one, one.past.reduced) for one in window.gradients.ledger.past if one.past and one.value is None
        ]
        held = [(one, reduced.version[1], reduced.bucket) for one, reduced in past if reduced is not None]
        epochs, ending = sorted({epoch for _, epoch, _ in held}, reverse=True)[:4], 0
        for gradient, epoch, bucket in held:
            if epoch not in epochs:
                gradient.write(gradient.fetch(torch.device("cpu"), own=True))
            elif epoch == shelf.epoch:
                ending |= 1 << bucket
        read = self._read.get(window.count - 1, 0) & self._read.get(window.count - 2, 0)
        shared = (bits.to_bytes(own & bits.first(count), count) for own in (ending, read))
        fields = _Fields(_EPOCHS.pack(*epochs, *[0] * (4 - len(epochs))), *shared)
        layout = f"{_EPOCHS.size}s{len(fields.held)}s{len(fields.read)}s"
        return Section(fields, layout, follow=partial(self._keep, shelf.epoch, ending))

    def _keep(self, epoch: int, own: Bits, verdict: Verdict) -> None:
        """Before anything changes in the buckets. It may run on the worker."""
        everyone, shelf = verdict[_Fields], self._context.shelf
        shelf.retain(Kind.GRADIENT, {one for row in set(everyone.epochs) for one in _EPOCHS.unpack(row)})
        if held := bits.union(everyone.held) | own:
            names = [spec.name for bucket in bits.pick(self._program.buckets, held) for spec in bucket.specs]
            shelf.keep(
                (Kind.GRADIENT, epoch), copied({name: self._parts[name] for name in names}, Tensor.clone)
            )

    def gather(self, verdict: Verdict) -> None:
        """Collective, after a backward. The bucket's transport is much faster than a fetch."""
        rows, window = set(verdict[_Fields].read), self._window
        wanted = -1
        for row in rows:
            wanted &= int.from_bytes(row, "little")
        if not (wanted or self._gathered):
            return
        earlier, self._gathered, self._valid, self._epoch = self._gathered, {}, 0, self._context.shelf.epoch
        pending = []
        for bucket in self._program.optimized:
            if wanted >> bucket.position & 1 and (total := bucket.reducer.latest()) is not None:
                flat = earlier.get(bucket.position)
                if flat is None or storage_holders(flat) > self._unheld:
                    flat = torch.empty(bucket.plan.size, dtype=total.dtype, device=self._context.device)
                    self._unheld = storage_holders(flat)
                flat[slice(*bucket.reducer.held)].copy_(total)
                what = window.progress.during(f"the whole gradients of {bucket.label}")
                pending.append(bucket.holders.transport.gather(flat, bucket.plan.cuts, what))
                self._gathered[bucket.position], self._valid = flat, self._valid | bucket.mask
        with self._context.waiting():
            for one in pending:
                one.wait()

    def at_hand(self, bucket: OptimizedBucket, index: int, own: bool) -> Tensor | None:
        """A reduced gradient, if this rank has all of it. The caller may only change its `own`."""
        slot, count, plan = index - bucket.members.start, self._window.count, bucket.plan
        if plan.sparse or (plan.spread and plan.spread.cut):
            return None
        if plan.sharded:
            # After step(), it is a read of the window that has ended.
            count -= not self._window.gradients.current
            self._read = {old: read for old, read in self._read.items() if old >= count - 2}
            self._read[count] = self._read.get(count, 0) | 1 << bucket.position
        if self._valid >> index & 1 and self._epoch == self._context.shelf.epoch:
            self._valid &= ~(own << index)
            return bucket.flat_params.view(slot, self._gathered[bucket.position])
        if bucket.store.partial or (total := bucket.reducer.latest()) is None:
            return None
        values = bucket.flat_params.view(slot, total)
        return values.clone() if own else values

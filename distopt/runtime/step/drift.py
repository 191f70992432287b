"""Notices when the ranks' weights part, whatever the cause, and with no message of its own.

Before each update a rank samples its weights, and takes the checksums of some. A digest of that rides in a
later header, once the samples of all ranks have reached their hosts, so nothing waits for a device.
"""

import itertools
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from distopt.plan import Spread
from distopt.runtime.buckets import replicas
from distopt.runtime.buckets.program import Program
from distopt.runtime.buckets.samples import Sample, Sampler
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.header import Call, Section, Verdict
from distopt.runtime.core.tensors import as_integers

# The checksums cover all dense, trained weights in this many updates.
SWEEP = 8
# Of frozen weights and sparse tables, which an update does not read, they take this many parts each time.
_IDLE_PARTS, _IDLE_NUMEL = 4, 1 << 18


class _Fields(NamedTuple):
    report: bytes


class Drift:
    """A watch over the parameters that all ranks have, and one for each way in which only some do."""

    def __init__(
        self, context: RankContext, program: Program, replicated: Mapping[Spread | None, Mapping[str, Tensor]]
    ) -> None:
        copied = (item for item in replicated.items() if not item[0] or item[0].count < context.size)
        self._watches = [DriftWatch(context, program, *item) for item in copied]
        self._format = struct.Struct(f"<{2 * len(self._watches)}I")
        self._report = bytes(self._format.size)

    def section(self, call: Call) -> Section:
        return Section(_Fields(self._report), f"{self._format.size}s")

    def sample(self, equal: bool, factors: Sequence[Tensor]) -> None:
        """The `factors` have no dimensions, and should be the same on all ranks too."""
        samples = (watch.sample(equal, factors) for watch in self._watches)
        self._report = self._format.pack(*itertools.chain.from_iterable(samples))

    def parted(self, verdict: Verdict) -> list[Callable[[], str]]:
        """After an update. All ranks then call what this returns, for the error."""
        columns = list(zip(*map(self._format.unpack, verdict[_Fields].report), strict=True))
        rows = zip(self._watches, columns[::2], columns[1::2], strict=True)
        return [
            partial(watch.explain, digests)
            for watch, arrived, digests in rows
            if watch.parted(arrived, digests)
        ]


class DriftWatch:
    """For the model's threads. `shared` has all parameters of that `spread`."""

    def __init__(
        self, context: RankContext, program: Program, spread: Spread | None, shared: Mapping[str, Tensor]
    ) -> None:
        self._context, self._spread, self._shared = context, spread, shared
        self._firsts = spread.parts if spread else (0,) * context.size
        buckets = [
            bucket for bucket in program.optimized if not bucket.plan.local and bucket.plan.spread == spread
        ]
        self._sampler = Sampler([bucket.flat_params for bucket in buckets], context.device)
        busy = [bucket for bucket in buckets if not (bucket.plan.sparse or bucket.plan.frozen)]
        self._busy = [as_integers(bucket.flat_params.flat) for bucket in busy]
        swept = {id(param) for bucket in busy for param in bucket.flat_params.params}
        self._idle = [
            (param, start)
            for param in shared.values()
            if id(param) not in swept and not torch.nn.parameter.is_lazy(param)
            for start in range(0, param.numel(), _IDLE_NUMEL)
        ]
        self._latest: Sample | None = None
        self._uncompared: deque[Sample] = deque()
        self._due = 0
        """How many of those have reached the host on all ranks."""
        self._updates = 0

    def sample(self, equal: bool, factors: Sequence[Tensor]) -> tuple[int, int]:
        """Before an update. `equal` says that the weights should now be the same on all ranks.

        Returns how many more samples have reached this host, and the digest of those that are due.
        """
        if equal and self._context.size > 1:
            self._latest = self._sampler.take(
                [*self._busy[self._updates % SWEEP :: SWEEP], *self._idle_parts()], factors
            )
        waiting = [*itertools.islice(self._uncompared, self._due, None), *filter(None, [self._latest])]
        arrived = len(list(itertools.takewhile(lambda sample: sample() is not None, waiting)))
        return arrived, zlib.crc32(b"".join(self._due_samples()))

    def _idle_parts(self) -> Iterator[Tensor]:
        first = self._updates * _IDLE_PARTS
        for index in range(first, first + min(_IDLE_PARTS, len(self._idle))):
            param, start = self._idle[index % len(self._idle)]
            data = param.data
            plain = type(data) is Tensor and data.layout == torch.strided and not data.is_quantized
            if plain and data.device == self._context.device and data.is_contiguous():
                yield as_integers(data.view(-1)[start : start + _IDLE_NUMEL])

    def _due_samples(self) -> list[bytes]:
        return [sample() or b"" for sample in itertools.islice(self._uncompared, self._due)]

    def parted(self, arrived: Sequence[int], digests: Sequence[int]) -> bool:
        latest, self._latest = self._latest, None
        self._updates += 1
        if len(set(digests)) > 1 and replicas.first_odd(digests, self._firsts) is not None:
            return True
        for _ in range(self._due):
            self._uncompared.popleft()
        self._uncompared.extend(filter(None, [latest]))
        self._due = min(arrived)
        return False

    def explain(self, digests: Sequence[int]) -> str:
        """Collective. The error's message."""
        context, odd = self._context, cast(int, replicas.first_odd(digests, self._firsts))
        pair = (self._firsts[odd], odd)
        samples = context.control.exchange(
            self._due_samples() if context.rank in pair else None, "the other ranks' weights"
        )
        first, other = (samples[rank] for rank in pair)
        names = (
            self._sampler.first_change(*pair) for pair in zip(first, other, strict=True) if _alike(*pair)
        )
        name, ranks = next(filter(None, names), None), [odd]
        if name is None:
            name, ranks = replicas.first_difference(context, self._shared, self._spread) or (None, ranks)
        self._uncompared.clear()
        self._due = 0
        return (
            f"The replicas have drifted apart: {name or 'some weight, or a factor of `.grad`,'} on "
            f"{context.ranks(ranks)} was not that on {context.ranks([self._firsts[ranks[0]]])}. Edit weights "
            "and `.grad` alike on all ranks, and seed any noise in them alike. List a parameter that is "
            "meant to differ under `unshared`."
        )


def _alike(first: bytes, other: bytes) -> bool:
    return len(first) == len(other)

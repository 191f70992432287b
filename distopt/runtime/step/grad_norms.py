"""Each parameter's norm of the reduced gradient, as it lies in the buckets: without the pending edits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from distopt.plan import Spread
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.core.profiling import phase
from distopt.runtime.core.tensors import to_device, widest_float
from distopt.runtime.grads.window import AccumulationWindow
from distopt.runtime.step import pipeline


class GradNorms:
    """Results have a row for each of the program's `norm_names`. They are kept until the gradient changes.

    Taking them is collective. `weight` is that of all ranks' windows. For the model's threads.
    """

    def __init__(self, window: AccumulationWindow) -> None:
        self.window, self.context, self.program = window, window.context, window.program
        copies = np.ones(len(self.program.norm_names))
        for bucket in self.program.averaged:
            copies[bucket.norm_positions] = self.context.size // cast(Spread, bucket.plan.spread).count
        self._total: tuple[Any, Any] = (None, None)
        device = self.context.device
        self._copies = to_device(copies, widest_float(device), device) if copies.max() > 1 else None

    def add_up(self, small: Tensor, what: str) -> None:
        with self.context.waiting():
            self.context.transport.sum(small, self.window.progress.during(what))

    def _add_up_batch(self, small: Tensor) -> None:
        """Under tensor parallelism, a gradient that is not averaged is still spread over several ranks."""
        if (transport := self.context.same_batch) is not None:
            with self.context.waiting():
                transport.sum(small, self.window.progress.during("the gradient norm"))

    def total(self, squares: Tensor) -> Tensor:
        """The global norm. It is asked for several times in a step."""
        if self._total[0] is not squares:
            self._total = squares, squares[: self.program.common_rows].sum().sqrt()
        return self._total[1]

    def known(self, order: float) -> Tensor | None:
        """What `take` would give, if that needs no other rank."""
        findings = self.window.findings
        return findings.norms.get(order) if findings.weights[1] == self.window.weight else None

    def take(self, order: float, weight: float, sums: SquaredNorms | None = None) -> Tensor:
        """`sums` has this rank's parts, if they were observed in a gradient that the update has used up."""
        findings = self.window.findings
        if findings.weights[0] != weight:
            findings.norms.clear()
        findings.weights = (weight, self.window.weight)
        if order not in findings.norms:
            with phase("norm"):
                findings.norms[order] = (
                    self._squares(weight, sums) if order == 2 else self._of_other_order(order, weight)
                )
        return findings.norms[order]

    def _buckets(self, weight: float) -> Iterator[tuple[OptimizedBucket, float, int, bool]]:
        """Each with its sample weight and its used slots, and whether this rank has reduced it alone."""
        window = self.window
        for bucket in self.program.optimized:
            used, solo = bucket.slots_of(window.contents.used), bool(window.unreduced & bucket.mask)
            yield bucket, window.divisor(bucket, weight), used, solo

    def _squares(self, weight: float, sums: SquaredNorms | None) -> Tensor:
        if sums is None:
            sums = SquaredNorms(len(self.program.norm_names), self.context.device)
            for bucket, divisor, used, solo in self._buckets(weight):
                pipeline.observe(bucket, sums, divisor, used, solo)
        squares, common = sums.result(), self.program.common_rows
        if self._copies is not None:  # Each copy counts for a share, so that an inf in any of them shows.
            squares /= self._copies
        if len(squares) > common:
            squares[common - 1] = squares[common:].sum()
        if not self.window.progress.keeps_local:
            self.add_up(squares[:common], "the gradient norm")
        else:
            self._add_up_batch(squares[:common])
        return squares

    def _of_other_order(self, order: float, weight: float) -> Tensor:
        """These are rare, and are combined on the host, which waits for the device."""
        combine, start = {math.inf: (np.maximum, 0.0), -math.inf: (np.minimum, math.inf)}.get(
            order, (np.add, 0.0)
        )
        power = order if order and math.isfinite(order) else 1.0
        rows, norms, wide = [], [], widest_float(self.context.device)
        for bucket, divisor, used, solo in self._buckets(weight):
            if bucket.reducer.result(divisor) is None or not bucket.counts_in_norm(solo):
                continue
            for slot, run in bucket.reducer.owned_parts(used, solo):
                rows.append(bucket.norm_positions[slot])
                norms.append(torch.linalg.vector_norm(run, order, dtype=wide).to(self.context.device))
        own, common = np.full(len(self.program.norm_names), start), self.program.common_rows

        def merge(parts: Sequence[bytes]) -> bytes:
            return combine.reduce([np.frombuffer(part) for part in parts]).tobytes()

        with np.errstate(all="ignore"):
            if norms:
                combine.at(own, rows, torch.stack(norms).cpu().double().numpy() ** power)
            own[common - 1] = combine.reduce(own[common - 1 :])
            if not self.window.progress.keeps_local:
                what = self.window.progress.during("the gradient norm")
                with self.context.waiting():
                    own[:common] = np.frombuffer(
                        self.context.control.post_merged(own[:common].tobytes(), merge, what)()
                    )
            elif (transport := self.context.same_batch) is not None:
                table = np.zeros((transport.group.size, common))
                table[transport.group.rank] = own[:common]
                self._add_up_batch(everyones := to_device(table, wide, self.context.device))
                own[:common] = combine.reduce(everyones.cpu().numpy())
            return to_device(own ** (1 / power), wide, self.context.device)

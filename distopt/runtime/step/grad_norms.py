"""Each parameter's squared L2 norm of the reduced gradient, without the edits that are pending."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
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

    def of_all_stages(self, number: Tensor) -> Tensor:
        assert self.context.pipe is not None
        with self.context.waiting():
            return self.context.pipe.add_up(number, self.window.progress.during("the other stages' norms"))

    def total(self, squares: Tensor) -> Tensor:
        """The global norm. It is asked for several times in a step, and in a pipeline that is collective."""
        if self.context.pipe is not None:
            return self.of_all_stages(squares[: self.program.common_rows].sum()).sqrt()
        if self._total[0] is not squares:
            self._total = squares, squares[: self.program.common_rows].sum().sqrt()
        return self._total[1]

    def known(self) -> Tensor | None:
        """What `take` would give, if that needs no other rank."""
        findings = self.window.findings
        return findings.squares if findings.weights[1] == self.window.weight else None

    def take(self, weight: float, sums: SquaredNorms | None = None) -> Tensor:
        """`sums` has this rank's parts, if they were observed in a gradient that the update has used up."""
        findings = self.window.findings
        if findings.squares is None or findings.weights[0] != weight:
            with phase("norm"):
                findings.squares = self._squares(weight, sums)
        findings.weights = (weight, self.window.weight)
        return findings.squares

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

"""The edits of consumed gradients, which are recorded, and made as late as possible."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, groupby
from typing import Any, NamedTuple, cast

from torch import Tensor

from distopt._compat.autograd import version
from distopt._compat.tensors import scale_each
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.tensors import widest_float, words

Operand = float | Tensor
"""A tensor is on an accelerator, has no dimensions, and is distopt's own copy."""


class Scale(NamedTuple):
    factor: Operand

    def apply(self, values: list[Tensor]) -> None:
        scale_each(values, self.factor)


class Agreed(Scale):
    """distopt's own factor, from a norm. It is the same on all ranks, so the host never has to read it."""


class Clamp(NamedTuple):
    """Its range includes 0."""

    low: float
    high: float

    def apply(self, values: list[Tensor]) -> None:
        for tensor in values:
            tensor.clamp_(self.low, self.high)


class Replace(NamedTuple):
    """All elements, after an edit of the whole gradient. It is the first of its steps."""

    whole: Tensor
    checksum: Tensor

    @classmethod
    def of(cls, whole: Tensor) -> "Replace":
        return cls(whole, words(whole).sum(dtype=words(whole).dtype))


Edit = Scale | Clamp | Replace
Steps = tuple[Edit, ...]


def only_scale(steps: Iterable[Edit]) -> bool:
    return {Clamp, Replace}.isdisjoint(map(type, steps))


def product(steps: Steps) -> Operand:
    """Of steps that only scale."""
    first, *others = [step[0] for step in steps] or [1.0]
    return math.prod(others, start=first)  # type: ignore[type-var,return-value]


def on_host(steps: Steps) -> Steps:
    """This waits for a device."""
    return tuple(type(step)(*map(Tensor.cpu if isinstance(step, Replace) else float, step)) for step in steps)  # type: ignore[arg-type]


def make(steps: Steps, values: list[Tensor]) -> None:
    """Edit these parts of reduced gradients in place. Some may be on the host."""
    for device in {part.device for part in values}:
        for step in on_host(steps) if device.type == "cpu" else steps:
            cast(Scale | Clamp, step).apply([part for part in values if part.device == device])


class PendingEdits:
    """What has been asked of each parameter's reduced gradient, and is not in its bucket yet."""

    def __init__(self) -> None:
        self.steps: dict[int, Steps] = {}
        self._copied: tuple[Any, ...] = (None,)

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __copy__(self) -> "PendingEdits":
        other = PendingEdits()
        other.steps = self.steps.copy()
        return other

    def operand(self, value: Any, divides: bool) -> Operand:
        """A factor that no longer depends on the user's tensor. One tensor gives one copy, however often."""
        if not isinstance(value, Tensor) or value.is_cpu:
            number = float(value)
            return number if not divides else 1 / number if number else math.copysign(math.inf, number)
        how = (divides, object() if value.is_inference() else version(value))
        if self._copied[0] is not value or self._copied[1] != how:
            copy = value.detach().reshape(()).to(widest_float(value.device), copy=True)
            self._copied = (value, how, copy.reciprocal_() if divides else copy)
        return self._copied[2]

    def record(self, params: Iterable[int], edit: Edit) -> None:
        if not self.steps:  # With thousands of parameters, a loop in Python would be felt.
            self.steps = dict.fromkeys(params, (edit,))
            return
        for index in params:
            steps = self.steps.get(index, ())
            if steps and isinstance(edit, Clamp) and isinstance(last := steps[-1], Clamp):
                self.steps[index] = (*steps[:-1], Clamp(max(last.low, edit.low), min(last.high, edit.high)))
            else:
                self.steps[index] = (*steps, edit)

    def drop(self, params: Bits) -> None:
        for index in bits.members(params if self.steps else 0):
            self.steps.pop(index, None)

    def replace(self, params: Bits, others: Iterable[tuple[Steps, Bits]]) -> None:
        """Take another rank's `groups` in place of this rank's."""
        self.drop(params)
        for steps, chosen in others:
            self.steps.update(dict.fromkeys(bits.members(chosen), steps))

    def groups(self, among: Bits) -> dict[Steps, Bits]:
        """The parameters that have the same steps, in the order of the first of each."""
        groups: dict[Steps, Bits] = defaultdict(int)
        for _, run in groupby(sorted(self.steps), self._identities().__getitem__):
            params = list(run)
            groups[self.steps[params[0]]] |= sum(map((1).__lshift__, params))
        return {steps: params & among for steps, params in groups.items() if params & among}

    def _identities(self) -> dict[int, int]:
        return dict(zip(self.steps, map(id, self.steps.values()), strict=True))

    def only_scale(self) -> bool:
        return only_scale(chain.from_iterable(self.steps.values()))

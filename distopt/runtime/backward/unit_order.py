"""FSDP pairs the ranks' collectives by their order alone, so two blocks of one shape would be mixed up."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from distopt.runtime.core.context import Disagreement
from distopt.runtime.core.header import Call, Section, Verdict


class _Fields(NamedTuple):
    order: int


class UnitOrder:
    """A hash of the parameters whose gradients FSDP has reduced among all ranks, for the header."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._positions = {id(param): position for position, param in enumerate(params)}
        self._order = 0

    def note(self, params: Sequence[Tensor]) -> None:
        self._order = hash((self._order, *(self._positions.get(id(param), -1) for param in params)))

    def section(self, call: Call) -> Section:
        return Section(_Fields(self._order), "q", self._judge)

    def _judge(self, verdict: Verdict) -> None:
        if not verdict.in_backward and len(set(verdict[_Fields].order)) > 1:
            self._order = 0
            raise Disagreement(
                "The ranks have run different blocks or used different parameters, and FSDP has mixed those "
                "up. With sharded weights, all ranks must take the same path through the model. Draw that "
                "alike on all, or use `fast`. To go on, call zero_grad()."
            )

"""How far training has come, and what became of the latest step."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from distopt.meta import Chain
from distopt.runtime.core.tensors import Readback

REPORTED = "reported "
"""Keeps the names of the stages' figures apart from the runtime's."""


class StepResult:
    """What became of one `step()`. The figures are read from the device when they are first asked for."""

    def __init__(
        self,
        progress: "Progress",
        weight: float | None = None,
        figures: Mapping[str, Tensor | None] | None = None,
        names: Sequence[str] = (),
        flushed: bool = False,
        used_rows: Callable[[], Iterable[int]] = tuple,
    ) -> None:
        """`weight` is None while the window is open. `names` go with the rows of the figure "squares"."""
        self.weight, self.flushed, self._names, self._used_rows = weight, flushed, names, used_rows
        self.count_before, self.loss_scale = progress.update_count, progress.chain.loss_scale()
        self.wait_s, self.stop_requested = 0.0, False
        given = {name: value for name, value in (figures or {}).items() if value is not None}
        self.is_known = "skipped" not in given or given["skipped"].is_cpu
        """The host need not wait to learn whether the update was applied."""
        self._figures, self._readback = list(given), Readback(*given.values())

    def figure(self, name: str) -> Any:
        return self._readback.value(self._figures.index(name)) if name in self._figures else None

    def reported(self, name: str) -> float | None:
        return self.figure(REPORTED + name)

    def norms_by_name(self) -> dict[str, float] | None:
        if (squares := self.figure("squares")) is None:
            return None
        return {self._names[row]: math.sqrt(squares[row]) for row in sorted(self._used_rows())}

    @property
    def offender(self) -> str | None:
        position = self.figure("offender")
        return None if position is None or position < 0 else self._names[int(position)]

    @property
    def applied(self) -> bool:
        return bool(self.weight) and not self.figure("skipped")


class Progress:
    """Counts the updates, and tells the stages how each went. For the model's threads only.

    Whether an update was skipped may be known to the device alone, so it is counted later, by `learn`.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.has_own_state = False
        """The user has loaded some state, or has edited it."""
        self._count(0)
        self.record(StepResult(self))

    def _count(self, update_count: int) -> None:
        self.update_count, self.step = update_count, update_count + 1
        self.apart = self.chain.apart(update_count)
        self.keeps_local = self.chain.keeps_local(update_count)
        """The coming update uses each rank's own gradient."""

    def during(self, what: str) -> str:
        return f"{what} in step {self.step}"

    def record(self, result: StepResult) -> None:
        self.result, self._uncounted = result, bool(result.weight)

    def learn(self) -> None:
        if self._uncounted:
            self._uncounted = False
            self._count(self.update_count + self.result.applied)
            for stage in self.chain.stages:
                stage.learn(self.result)

    def state_dict(self) -> dict[str, Any]:
        return {"update_count": self.update_count, **self.chain.state_dict()}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        self._count(int(values["update_count"]))
        for stage in self.chain.stages:
            stage.load_state_dict(values)
        self.record(StepResult(self))

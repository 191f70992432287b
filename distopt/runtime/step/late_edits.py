"""What was done between backward and `step()` that a fixed update can no longer take into account."""

from collections import deque

from distopt._compat.autograd import version
from distopt.plan import INSTEAD, TOO_LATE
from distopt.runtime.buckets.samples import Sample, Sampler
from distopt.runtime.core import bits
from distopt.runtime.grads.window import AccumulationWindow
from distopt.runtime.setup.inventory import Inventory

# An edit of a few rows escapes the samples. So the first update, and one in this many, reads all weights.
_THOROUGH_EVERY = 127


class LateEdits:
    """For the model's threads. An edit through `.data` shows only in the values, so it samples those."""

    def __init__(self, window: AccumulationWindow, inventory: Inventory) -> None:
        self._window, self._inventory, program = window, inventory, window.program
        self._params = list(bits.pick(program.params, program.in_optimizer))
        self._names = [spec.name for spec in bits.pick(program.specs, program.in_optimizer)]
        fixes = window.context.schedule.fixed_in_backward
        self._sampler = Sampler(
            [bucket.flat_params for bucket in program.optimized if fixes], window.context.device
        )
        self._records = 0
        self._pairs: deque[tuple[Sample, Sample]] = deque()
        """Samples from the end of backward and from `step()`. A device's are compared once they arrive."""

    def record(self) -> None:
        """Backward has ended, and has fixed the update."""
        self._window.program.memory.hand_back()
        self._records += 1
        self._versions, self._sample = list(map(version, self._params)), self._take()

    def _take(self) -> Sample:
        thorough = self._records == 1 or self._records % _THOROUGH_EVERY == 0
        return self._sampler.take(self._sampler.wholes() if thorough else ())

    def _edited_weight(self) -> str | None:
        name = self._window.program.memory.take_in()
        self._pairs.append((self._sample, self._take()))
        while self._pairs and (after := self._pairs[0][1]()) is not None:
            if (before := self._pairs.popleft()[0]()) is not None and before != after:
                name = name or self._sampler.first_change(before, after, wholes=True)
        if (versions := list(map(version, self._params))) != self._versions:
            rows = zip(self._names, versions, self._versions, strict=True)
            name = name or next(name for name, now, before in rows if now != before)
        return name

    def complaint(self, other: str | None) -> str | None:
        """In `step()`. `other` is what the caller has found."""
        window, gradients = self._window, self._window.gradients
        if window.fixed is None:
            return None
        remedy, weight = f"To do that there, {INSTEAD}", self._edited_weight()
        if (changed := window.fixed.hyper.changed(self._inventory.groups)) is not None:
            what, remedy = f"The {changed} was changed", f"Change it before backward, or {INSTEAD}"
        elif weight is not None:
            what = f"A weight was edited ({weight})"
        elif gradients.by_hand:
            what, remedy = "A `.grad` was set", f"Add the term to the loss, or {INSTEAD}"
            for index in bits.members(gradients.consumed):
                gradients.take(index)
            gradients.cover()
        elif gradients.cleared & window.contents.contributed:
            what = "Gradients were cleared"
            remedy = f"Leave out a batch with optimizer.backward(loss, weight=0), or {INSTEAD}"
        elif other is not None:
            what = other
        else:
            return None
        return f"{what} between backward and step(), but {TOO_LATE}. {remedy}."

"""This rank's own gradients between two calls of `step()`, and what the user has done to `.grad`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.runtime.consumed import ConsumedGrad, Record, add_gradients
from distopt.runtime.kept import KeptWatch, Touch, address


class LocalGradients:
    """Keeps one invariant: what this rank holds, times `weight`, is what it has yet to add to the sum.

    A kept `.grad` that holds the average of all ranks meets it too, since the ranks' weights add up to the
    average's. A consumed one is covered by a `ConsumedGrad`, except while backward runs.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        names: Sequence[str],
        consumed: Sequence[bool],
        optimized: Sequence[bool],
        reason: str,
    ) -> None:
        self.params = params
        self.kept = [index for index, flag in enumerate(consumed) if not flag]
        self.watch = KeptWatch(params, [index for index in self.kept if optimized[index]])
        self.leftovers = KeptWatch(params, self.watch.indices)
        self.covers = {
            index: ConsumedGrad(params[index], Record(names[index], reason))
            for index, flag in enumerate(consumed)
            if flag
        }
        self.covered: list[int] = []
        self.present = np.zeros(len(params), bool)
        """Where torch.optim would see a tensor in a consumed `.grad`."""
        self.cleared = np.zeros(len(params), bool)
        """Consumed gradients that were cleared since the last reduction."""
        self.zeroed = np.zeros(len(params), bool)
        """Cleared in place. For torch.optim that is a gradient of zero, rather than none."""
        self.published = [0] * len(params)
        """The address of each kept `.grad` that distopt has seen before, and so was not set by hand."""
        self.weight = 0.0
        self.max_norm: float | None = None
        """A clip that was asked for, and is left to the update."""
        self.kept_scale = 1.0
        """The loss scale by which the kept gradients are multiplied now."""
        self.restart()

    def restart(self) -> None:
        """Begin the next micro-batch."""
        self.counted()
        self._forget()
        self.touch = Touch.NONE
        """The most that was done to the kept gradients since the last reduction."""
        self.watch.forget()
        self.leftovers.record()

    def counted(self) -> None:
        """What was cleared has been taken into account. Zeros only are by a micro-batch with a weight."""
        self.cleared[:] = False
        self.zeroed &= not self.weight

    def _forget(self) -> None:
        """What came before does not count."""
        self.weight, self.max_norm = 0.0, None
        self.ran = self.unsent = self.by_hand = False
        self.averaged = False
        """The kept gradients hold other ranks' as well."""

    def _notice_kept(self, another_pass: bool, first: int = -1) -> None:
        touch = self.watch.look(another_pass, first)
        self.touch = max(self.touch, touch)
        # For step(), zeros are an edit like any other.
        if not self.covers and (touch is Touch.GONE or (touch is Touch.ZEROED and another_pass)):
            self._forget()
            self.watch.forget()

    def inspect(self, uncover: bool = False) -> None:
        """Notice what was cleared or set since distopt last looked."""
        params, still = self.params, []
        cleared = 0
        for index in self.covered:
            cover = self.covers[index]
            record = cover.record
            if params[index].grad is not cover:
                record.local, record.zeroed, record.added = None, False, False
                self.present[index] = self.zeroed[index] = False
                self.cleared[index] = True
                cleared += 1
                continue
            if record.zeroed:
                record.zeroed = False
                self.cleared[index] = self.zeroed[index] = True
                cleared += 1
            if uncover:
                params[index].grad, record.local, record.added = record.local, None, False
            else:
                still.append(index)
        if self.covered and cleared == len(self.covered):
            self._forget()
        self.covered = still

    def inspect_outside_backward(self, another_pass: bool = False) -> None:
        """`inspect`, which can here also tell a gradient that was set by hand."""
        self.inspect()
        self._notice_kept(another_pass)
        if self._set_by_hand():
            self.unsent = self.by_hand = True
            self.weight = self.weight or 1.0
        if another_pass:
            self.inspect(uncover=True)

    def _set_by_hand(self) -> bool:
        for index, cover in self.covers.items():
            grad = self.params[index].grad
            if cover.record.added if grad is cover else grad is not None:
                return True
        if self.ran or self.by_hand:
            return False  # Then a new kept `.grad` is an edit of the average.
        grads = ((index, self.params[index].grad) for index in self.kept)
        return any(grad is not None and address(grad) != self.published[index] for index, grad in grads)

    def begin_plain(self, first: int) -> None:
        """`loss.backward()` has weight 1 as the first of a micro-batch. Later ones add to it, undivided."""
        self.inspect(uncover=True)
        self._notice_kept(True, first)
        if self.averaged and not self.weight and first in self.watch.indices:
            self.take(first)
            raise DistoptError(
                "After a backward of weight 0, `.grad` holds only the other ranks' gradients, and "
                "loss.backward() cannot add to those. Call optimizer.backward(loss)."
            )
        self.weight = self.weight or 1.0

    def begin_weighted(
        self, weight: float, loss_scale: float, adds: bool
    ) -> tuple[float, Callable[[], None]]:
        """Make room in the weighted mean for one more loss. Returns its factor, and the way back.

        A pass that `adds` is like a plain one: it is not divided, and has its weight only if it comes first.
        """
        self.inspect_outside_backward(another_pass=True)
        if not self.ran:
            self._forget()
        for index in self.kept if self.averaged and weight and not self.weight else ():
            if (grad := self.peek(index)) is not None:
                grad.zero_()  # It is all the other ranks', who hand it in again.
        before = (self.weight, self.ran, self.unsent)
        total = (self.weight or weight) if adds else self.weight + weight
        shrink = self.weight / total if self.weight else 1.0
        self._multiply(list(self.covers), shrink)
        self.scale_kept(loss_scale, shrink)
        self.weight, self.ran, self.unsent = total, True, True

        def undo() -> None:
            self._multiply(range(len(self.params)), 1 / shrink)
            self.weight, self.ran, self.unsent = before

        if adds:
            return loss_scale, undo
        return (loss_scale * weight / total if weight else 1.0), undo

    def end_weighted(self) -> None:
        self.scale_kept(1.0)
        self.cover()

    def scale_kept(self, loss_scale: float, factor: float = 1.0) -> None:
        self._multiply(self.kept, factor * loss_scale / self.kept_scale)
        self.kept_scale = loss_scale

    @torch.no_grad()
    def _multiply(self, indices: Sequence[int], factor: float) -> None:
        for grad in map(self.peek, indices) if factor != 1 else ():
            if grad is not None:
                grad.mul_(factor)

    def peek(self, index: int) -> Tensor | None:
        grad = self.params[index].grad
        return grad.record.local if isinstance(grad, ConsumedGrad) else grad

    def take(self, index: int) -> Tensor | None:
        param = self.params[index]
        grad, param.grad = param.grad, None
        if isinstance(grad, ConsumedGrad):
            record = grad.record
            grad, record.local, record.added = record.local, None, False
        return grad

    def publish(self, index: int, grad: Tensor | None) -> None:
        self.params[index].grad = grad
        if grad is not None:
            self.published[index] = address(grad)

    def reject(self, index: int) -> None:
        """Undo the first gradient of a backward pass that is refused."""
        cover = self.covers.get(index)
        if cover is not None:
            self.params[index].grad = cover if self.params[index].grad is cover else None
            cover.record.local, cover.record.added = None, False
        elif index >= 0 and not self.ran:
            self.params[index].grad = None

    def give_back(self, index: int, grad: Tensor) -> None:
        held = self.take(index)
        self.params[index].grad = grad if held is None else add_gradients(held, grad)

    def cover(self, used: np.ndarray | None = None) -> None:
        """Put a `ConsumedGrad` wherever torch.optim would see a gradient, and move what is there under it."""
        if used is not None:
            self.present |= used
        present, self.covered = self.present.tolist(), []
        for index, cover in self.covers.items():
            param = self.params[index]
            grad = param.grad
            if grad is not cover:
                if grad is None and not present[index]:
                    continue
                cover.record.local, param.grad = grad, cover
            self.covered.append(index)
        self.present[self.covered] = True
        self.watch.record()

    def discard(self) -> None:
        for index in range(len(self.params)):
            self.take(index)
        self.covered, self.kept_scale = [], 1.0
        self.present[:] = self.zeroed[:] = False
        self.restart()

    def take_over(self, earlier: "LocalGradients") -> None:
        """Go on from the record of fewer parameters, between two updates."""
        earlier.inspect()
        earlier.release()
        known = len(earlier.params)
        self.zeroed[:known], self.present[:known] = earlier.zeroed, earlier.present
        self.cover()
        for index in self.kept:
            self.publish(index, self.params[index].grad)
        self.watch.forget()

    def release(self) -> None:
        for index, cover in self.covers.items():
            if self.params[index].grad is cover:
                self.params[index].grad = None

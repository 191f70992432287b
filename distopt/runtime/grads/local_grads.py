"""This rank's own gradients between two calls of `step()`, and what the user has done to `.grad`."""

import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from operator import is_, is_not
from typing import Any, cast

import torch
from torch import Tensor

from distopt._compat.dtensor import local_tensor
from distopt._compat.stand_in import StandIn
from distopt._compat.tensors import scale_each
from distopt.errors import DistoptError
from distopt.plan import Policy
from distopt.runtime.buckets.program import Program
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.grads.edits import EditWatch, GradEdit, address, gradients_of
from distopt.runtime.grads.operators import Request, on_plain
from distopt.runtime.grads.placeholder import ConsumedGrad, Ledger, add_gradients

_NO_PLACEHOLDER = object()


class LocalGradients:
    """Keeps one invariant: what this rank holds, times `weight`, is what it has yet to add to the sum.

    A kept `.grad` that holds the average of all ranks meets it too, since the ranks' weights add up to the
    average's. A consumed one is covered by a placeholder, except while backward runs.
    For the model's threads.
    """

    def __init__(self, program: Program, policy: Policy) -> None:
        self.params, self.consumed = program.params, program.consumed
        self.kept = program.everything & ~self.consumed
        self._watched = self.kept & program.in_optimizer
        self._accumulates = any(one.steps > 1 for one in policy.accumulations)
        self._watch = EditWatch(self.params, self._watched)
        self.ledger = Ledger([spec.name for spec in program.specs], policy.consumed_by)
        self._placeholders: list[Any] = [_NO_PLACEHOLDER] * len(self.params)
        for index in bits.members(self.consumed):
            self._placeholders[index] = ConsumedGrad.of(self.params[index], self.ledger, index)
        self._unheld = max(self._holders(self.consumed), default=0)
        self._covered: Bits = 0
        """Where distopt has left a placeholder."""
        self._published = [0] * len(self.params)
        """The address of each kept `.grad` that distopt has seen before, and so was not set by hand."""
        self.present: Bits = 0
        """Where torch.optim would see a tensor in a consumed `.grad`."""
        self.zeroed: Bits = 0
        """Cleared in place. For torch.optim that is a gradient of zero, rather than none."""
        self.leftover: Bits = 0
        """Consumed gradients that an update has used, and that were not cleared since."""
        self._foreign: Bits = 0
        """Namesakes whose placeholder stands for other ranks' alone, so that all answer the same norms."""
        self.weight = 0.0
        """The sample weight of the current micro-batch."""
        self.kept_scale = 1.0
        """The loss scale by which the kept gradients are multiplied now."""
        self.restart()

    # The life of a micro-batch.

    def restart(self) -> None:
        """Begin the next micro-batch."""
        self._note_counted()
        self._forget()
        self._watch.forget()
        self.current = False
        """The placeholders stand for this micro-batch, and not for one that `step()` has used up."""

    def note_used_up(self, used: Bits) -> None:
        self.leftover = used & self._covered

    def _note_counted(self) -> None:
        self.cleared: Bits = 0
        """Consumed gradients that were cleared since the last reduction."""
        self.edit = GradEdit.NONE
        """The most that was done to the kept gradients since the last reduction."""
        if self.weight:  # Zeros only count in a micro-batch that has a weight.
            self.zeroed = 0

    def _forget(self) -> None:
        """What came before does not count."""
        self.weight = 0.0
        self.max_norm: float | None = None
        """A clip that was asked for, and that has to wait for the window's whole gradient."""
        self.ran = self.unsent = self.by_hand = False
        """A backward has run; something here is not reduced yet; the user has set a `.grad`."""
        self.wiped = False
        """All consumed gradients were zeroed. `step()` would use those zeros, but a backward starts anew."""
        self._averaged = False
        """The kept gradients hold other ranks' as well."""

    @property
    def counts(self) -> bool:
        """Whether the micro-batch has anything but zeros."""
        return bool(self.weight) and not self.wiped

    def limit_norm(self, max_norm: float) -> None:
        self.max_norm = max_norm if self.max_norm is None else min(max_norm, self.max_norm)

    def forget_limit(self) -> None:
        self.max_norm = None

    def begin_plain(self, first: int) -> None:
        """`loss.backward()` has weight 1 as the first of a micro-batch. Later ones add to it, undivided."""
        self.inspect(uncover=True)
        self._notice_edits(True, first)
        if self._averaged and not self.weight and first >= 0 and self._watched >> first & 1:
            self.take(first)
            raise DistoptError(
                "After a backward of weight 0, `.grad` holds only the other ranks' gradients, and "
                "loss.backward() cannot add to those. Use optimizer.backward(loss) for every micro-batch, "
                "and do not divide the loss by their number."
            )
        self.weight = self.weight or 1.0

    def note_backward(self) -> None:
        self.ran = self.unsent = self.current = True

    def begin_weighted(
        self, weight: float, loss_scale: float, adds: bool
    ) -> tuple[float, Callable[[], None]]:
        """Make room in the weighted mean for one more loss. Returns its factor, and the way back.

        A pass that `adds` is like a plain one: it is not divided, and has its weight only if it comes first.
        """
        self.inspect_outside_backward(another_pass=True)
        if not self.ran:
            self._forget()
        if self._averaged and weight and not self.weight:
            for grad in self._existing(self.kept):
                grad.zero_()  # It is all the other ranks', who hand it in again.
        before = (self.weight, self.ran, self.unsent)
        total = (self.weight or weight) if adds else self.weight + weight
        shrink = self.weight / total if self.weight else 1.0
        self._multiply(self.consumed, shrink)
        self.scale_kept(loss_scale, shrink)
        self.weight = total
        self.note_backward()

        def undo() -> None:
            self.scale_held(1 / shrink)
            self.weight, self.ran, self.unsent = before

        if adds:
            return loss_scale, undo
        return (loss_scale * weight / total if weight else 1.0), undo

    def end_weighted(self) -> None:
        self.scale_kept(1.0)
        self.cover()

    def note_reduced(
        self, used: Bits, averaged: bool, late: Mapping[int, Tensor] | None, loss_scale: float
    ) -> None:
        """A reduction has ended. If any rank had gradients too late for it, `late` has this rank's."""
        self._note_counted()
        self.current = True
        self.kept_scale, self._averaged, self.unsent = 1.0, averaged, late is not None
        if late is not None:
            self.scale_kept(loss_scale)
            for index, grad in late.items():
                self.give_back(index, grad)
        self.cover(used & self.consumed)

    def note_namesakes(self, used_anywhere: Bits, used: Bits) -> None:
        self._foreign = (self._foreign & self.present | used_anywhere & ~self.present) & ~used
        self.present |= used_anywhere

    def note_edits_shared(self) -> None:
        self.edit = GradEdit.NONE
        self._watch.record()

    def discard(self) -> None:
        for index in range(len(self.params)):
            self.take(index)
        self._covered = self.present = self.zeroed = self.leftover = 0
        self.ledger.close(self.consumed)
        self.ledger.edits.drop(self.consumed)
        self.kept_scale = 1.0
        self.restart()

    # What the user has done.

    def _placed(self, grads: Iterable[Tensor | None]) -> Bits:
        """Which of the `.grad` of all parameters are their placeholders."""
        return bits.of(map(is_, grads, self._placeholders))

    def _notice_edits(self, another_pass: bool, first: int = -1) -> None:
        edit = self._watch.look(another_pass, first)
        self.edit = max(self.edit, edit)
        # For step(), zeros are an edit like any other.
        if not self.consumed and (edit is GradEdit.GONE or (edit is GradEdit.ZEROED and another_pass)):
            self._forget()
            self._watch.forget()

    def inspect(self, uncover: bool = False) -> None:
        """Notice which placeholders were cleared or edited since distopt last looked."""
        if not self.consumed:
            return
        grads, covered = gradients_of(self.params), self._covered
        placed = self._placed(grads)
        if others := bits.of(map(is_not, grads, repeat(None))) & self.consumed & ~placed:
            placed |= self._resolve_stand_ins(others)
        if not covered:
            return
        gone = covered & ~placed
        self._renew_held(gone)
        self.ledger.close(gone)
        zeroed = self.ledger.take_zeroed(covered) & ~gone
        self.ledger.drop(gone)
        self.ledger.edits.drop(gone)
        self.leftover &= ~(gone | zeroed)
        self.present &= ~gone
        self.zeroed = self.zeroed & ~gone | zeroed & ~self._foreign
        self.cleared |= gone | zeroed
        self.wiped |= gone | zeroed == covered
        if self.wiped and (uncover or gone == covered or self._accumulates or not self.ran):
            self._forget()
        self._covered = covered & ~gone
        if uncover:
            for index in bits.members(self._covered):
                self.params[index].grad = self.ledger.take(index)
            self._covered = 0

    def _resolve_stand_ins(self, among: Bits) -> Bits:
        """One that the user has assigned to a `.grad` counts as its values, unless it is that `.grad` itself.

        So `param.grad = param.grad.detach().mul_(2)` clears nothing. Returns those.
        """
        own = 0
        for index in bits.members(among):
            if isinstance(grad := self.params[index].grad, StandIn):
                if (
                    grad.is_root
                    and grad.source is self._placeholders[index].source
                    and self._covered >> index & 1
                ):
                    own |= 1 << index
                else:
                    self.params[index].grad = grad.clone()
        self.place(own)
        return own

    def _holders(self, among: Bits) -> list[int]:
        return list(map(sys.getrefcount, bits.pick(self._placeholders, among)))

    def _renew_held(self, gone: Bits) -> None:
        """A placeholder serves again at every step, unless the user still holds it for the old gradient."""
        holders = self._holders(gone)
        if max(holders, default=0) > self._unheld:
            for index, count in zip(bits.members(gone), holders, strict=True):
                if count > self._unheld:
                    self._placeholders[index].source.stay(self.ledger.serve().snapshot(index))
                    self._placeholders[index] = ConsumedGrad.of(self.params[index], self.ledger, index)

    def let_go(self) -> None:
        """At the end. What the user holds keeps its values."""
        self.lift()
        self._renew_held(self._covered)

    def inspect_outside_backward(self, another_pass: bool = False) -> None:
        """`inspect`, which can here also tell a gradient that was set by hand."""
        self.inspect()
        if self.wiped and (another_pass or self.ledger.added):
            self._forget()
        self._notice_edits(another_pass)
        if self._set_by_hand():
            self.unsent = self.by_hand = True
            self.weight = self.weight or 1.0
        if another_pass:
            self.inspect(uncover=True)

    def _set_by_hand(self) -> bool:
        if self.ledger.added and self.ledger.added & self._placed(gradients_of(self.params)):
            return True
        for index in bits.members(self.consumed & ~self._covered):
            grad = self.params[index].grad
            if grad is not None and grad is not self._placeholders[index]:
                return True
        if self.ran or self.by_hand:
            return False  # Then a new kept `.grad` is an edit of the average.
        pairs = bits.pick(zip(gradients_of(self.params), self._published, strict=True), self.kept)
        return any(grad is not None and address(grad) != published for grad, published in pairs)

    def has_leftovers(self) -> bool:
        """Whether some `.grad` still has values from before the last update. This may wait for a device."""
        return bool(self.leftover) or any(grad.any() for grad in self._existing(self._watched))

    def like(self, index: int) -> Tensor:
        return self._placeholders[index].like

    def edit_whole(self, index: int, request: Request) -> None:
        source = self._placeholders[index].source
        whole = source.open(blank=False)
        on_plain(whole, request)
        source.write(whole)

    def make_own(self, index: int, whole: Tensor, replaces: bool) -> None:
        """Let this be the rank's own gradient. It `replaces` a reduced one, or else only the rank's own."""
        if replaces:
            self.cleared |= 1 << index
            self.leftover &= ~(1 << index)
            self.ledger.edits.drop(1 << index)
        if index not in self.ledger.unreduced:
            self.ledger.added |= 1 << index
        self.ledger.put(index, whole)

    # The tensors.

    def holding(self, among: Bits) -> Bits:
        """Those of which this rank holds a gradient."""
        grads = gradients_of(self.params) if among else []
        held = bits.of(map(is_not, grads, repeat(None))) & among
        for index in bits.members(held & self.consumed):
            if self._peek(index) is None:
                held &= ~(1 << index)
        return held

    def _peek(self, index: int) -> Tensor | None:
        grad = self.params[index].grad
        return self.ledger.unreduced.get(index) if grad is self._placeholders[index] else grad

    def _existing(self, among: Bits) -> list[Tensor]:
        return [local_tensor(grad) for grad in map(self._peek, bits.members(among)) if grad is not None]

    def scale_kept(self, loss_scale: float, factor: float = 1.0) -> None:
        self._multiply(self.kept, factor * loss_scale / self.kept_scale)
        self.kept_scale = loss_scale

    def scale_held(self, factor: float) -> None:
        self._multiply(self.kept | self.consumed, factor)

    def _multiply(self, among: Bits, factor: float) -> None:
        if factor != 1:
            with torch.no_grad():
                scale_each(self._existing(among), factor)

    def take(self, index: int) -> Tensor | None:
        param = self.params[index]
        grad, param.grad = param.grad, None
        return self.ledger.take(index) if grad is self._placeholders[index] else grad

    def give_back(self, index: int, grad: Tensor) -> None:
        held = self.take(index)
        self.params[index].grad = grad if held is None else add_gradients(held, grad)

    def publish(self, first: int, grads: Iterable[Tensor | None]) -> None:
        """Set the kept `.grad` of consecutive parameters."""
        params, published = self.params, self._published
        for index, grad in enumerate(grads, first):
            params[index].grad = grad
            if grad is not None:
                published[index] = address(grad)

    def reject(self, index: int) -> None:
        """Undo the first gradient of a backward pass that is refused."""
        if index < 0:
            return
        param = self.params[index]
        if self.consumed >> index & 1:
            self.ledger.take(index)
            if param.grad is not self._placeholders[index]:
                param.grad = None
        elif not self.ran:
            param.grad = None

    def cover(self, used: Bits = 0) -> None:
        """Put a placeholder wherever torch.optim would see a gradient, and move what is there under it."""
        if self.consumed:
            grads = gradients_of(self.params)
            existing = bits.of(map(is_not, grads, repeat(None))) & self.consumed
            placed = self._placed(grads) if existing else 0
            self._covered = self.present = self.present | used | existing
            self.ledger.drop(self._covered & ~placed)
            for index, grad in bits.pick(enumerate(grads), existing & ~placed):
                self.ledger.put(index, cast(Tensor, grad))
            self.place(self._covered & ~placed)
        self._watch.record()

    def place(self, among: Bits) -> None:
        for param, placeholder in bits.pick(zip(self.params, self._placeholders, strict=True), among):
            param.grad = placeholder

    def lift(self) -> Bits:
        """Take the placeholders out of `.grad`, and say where they were."""
        placed = self._placed(gradients_of(self.params))
        for param in bits.pick(self.params, placed):
            param.grad = None
        return placed

    def take_over(self, earlier: "LocalGradients") -> None:
        """Go on from the record of fewer parameters, between two updates."""
        earlier.inspect()
        earlier.let_go()

        def renumbered(chosen: Bits) -> Bits:
            ids = set(map(id, bits.pick(earlier.params, chosen)))
            return bits.of(id(param) in ids for param in self.params) & self.consumed

        self.zeroed, self.present = renumbered(earlier.zeroed), renumbered(earlier.present)
        self.leftover, self.ledger.past = renumbered(earlier.leftover), earlier.ledger.past
        self.cover()
        for index in bits.members(self.kept):
            self.publish(index, [self.params[index].grad])
        self._watch.forget()

"""What stands in `.grad` once the strategy has taken it. It is cleared, added to, scaled and clamped,
and gives its norm, without its elements. For anything else those are fetched."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from distopt._compat import autograd
from distopt._compat.stand_in import StandIn, View
from distopt._compat.tensors import allow_foreach
from distopt.errors import DistoptError
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.whole import Whole
from distopt.runtime.grads.operators import Multiply, Norm, Request, on_plain, requests, widened_to
from distopt.runtime.grads.pending_edits import PendingEdits
from distopt.runtime.grads.snapshot import Snapshot

_aten = torch.ops.aten


def add_gradients(total: Tensor, grad: Tensor) -> Tensor:
    return grad + total if total.is_sparse else total.add_(grad)


class Server(Protocol):
    def answer(self, params: list[int], request: Request) -> Sequence[Tensor | None]:
        """Only a `Norm` has results. Where one is None, it has to be taken from the whole gradient."""

    def snapshot(self, index: int) -> Snapshot:
        """What a parameter's gradient is now."""

    def fetch(self, index: int, device: torch.device, own: bool) -> Tensor: ...

    def require_editable(self, index: int) -> None: ...

    def take_back(self, index: int, whole: Tensor) -> None:
        """Let the gradient have these values."""


class Ledger:
    """What lies under all placeholders, and what was done to them, so that none has to be asked."""

    def __init__(self, names: Sequence[str], reason: str) -> None:
        self.names, self.reason = names, reason
        self.unreduced: dict[int, Tensor] = {}
        """The part of this rank's gradient that has not been reduced, by parameter."""
        self.zeroed: Bits = 0
        self.added: Bits = 0
        self.edits = PendingEdits()
        self.open: dict[int, Gradient] = {}
        """Those that have a whole value on this rank."""
        self.past: weakref.WeakSet[Gradient] = weakref.WeakSet()
        """Those that the user holds, and that are no longer what a `.grad` is."""
        self.server: Callable[[], Server | None] = lambda: None
        """A weak reference, since the server holds all of the optimizer's memory."""

    def serve(self) -> Server:
        if (server := self.server()) is None:
            raise DistoptError("This `.grad` went with its optimizer's close(). Read it before that.")
        return server

    def zero(self, index: int) -> None:
        self.take(index)
        self.edits.drop(1 << index)
        self.zeroed |= 1 << index
        if index in self.open:
            self.open.pop(index).close()

    def add(self, index: int, grad: Tensor, alpha: Any) -> None:
        grad = grad.detach() * alpha  # Always a copy: autograd may pass the same tensor to others.
        held = self.unreduced.get(index)
        self.unreduced[index] = grad if held is None else add_gradients(held, grad)
        self.added |= 1 << index

    def put(self, index: int, grad: Tensor) -> None:
        self.unreduced[index] = grad

    def take(self, index: int) -> Tensor | None:
        self.added &= ~(1 << index)
        return self.unreduced.pop(index, None)

    def drop(self, params: Bits) -> None:
        self.unreduced = {index: grad for index, grad in self.unreduced.items() if not params >> index & 1}
        self.added &= ~params

    def take_zeroed(self, params: Bits) -> Bits:
        zeroed, self.zeroed = self.zeroed & params, self.zeroed & ~params
        return zeroed

    def close(self, dropped: Bits) -> None:
        """Take back what was done to whole values, except for these parameters."""
        while self.open:
            index, gradient = self.open.popitem()
            if not dropped >> index & 1 and (whole := gradient.edited()) is not None:
                self.serve().take_back(index, whole)
            gradient.close()


class Gradient(Whole):
    """One parameter's. It follows the `.grad` until it has a `past`."""

    past: Snapshot | None = None

    def __init__(self, like: Tensor, device: torch.device, ledger: Ledger, number: int) -> None:
        super().__init__(like, device)
        self.ledger, self.number = ledger, number

    def fetch(self, device: torch.device, own: bool) -> Tensor:
        if self.past is None:
            return self.ledger.serve().fetch(self.number, device, own)
        return self.past.whole(device, own).to(self.like.dtype)

    def note_open(self) -> None:
        if self.past is None:
            self.ledger.serve().require_editable(self.number)
            self.ledger.open[self.number] = self

    def stay(self, past: Snapshot) -> None:
        """It keeps the values that it has now."""
        self.past = past
        self.ledger.past.add(self)
        if self.ledger.open.get(self.number) is self:
            del self.ledger.open[self.number]


class ConsumedGrad(StandIn):
    """The placeholder in one parameter's `.grad`, a view of it, or a copy in a wider dtype."""

    source: Gradient
    base: "ConsumedGrad | None" = None
    """The placeholder of which this is a view. That way, its reference count shows who holds either."""

    @classmethod
    def of(cls, like: Tensor, ledger: Ledger, number: int) -> "ConsumedGrad":
        meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
        if type(like.data) is Tensor:
            meta = torch.empty_like(like, device="meta")
        return cls(Gradient(meta, like.device, ledger, number))

    def viewed(self, viewer: View, like: Tensor, covers: bool) -> "ConsumedGrad":
        view = super().viewed(viewer, like, covers)
        view.base = self if self.base is None else self.base
        return view

    @property
    def is_live(self) -> bool:
        """It stands for all of a `.grad`."""
        return self.covers and isinstance(self.source, Gradient) and self.source.past is None

    def __repr__(self) -> str:  # type: ignore[override]
        try:
            return super().__repr__()
        except DistoptError as error:
            return f"<a gradient that cannot be read: {error}>"

    def shortcut(self, func: Any, args: Any, kwargs: Any) -> Any:
        first: Any = args[0] if args else None
        if func is autograd.zero_many:
            for grad in first:
                grad.zero_()
            return None
        if first is self and self.is_live and (result := self._alone(func, args, kwargs)) is not None:
            return result
        if not args or (asked := requests(func, args, kwargs)) is None:
            return NotImplemented
        results = [result for tensors, request in asked for result in _answer(tensors, request)]
        if isinstance(asked[0][1], Norm):
            return results if isinstance(first, list) else results[0]
        return None if isinstance(first, list) else first

    def _alone(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        source, ledger = self.source, self.source.ledger
        if func is _aten.zero_.default or (func is _aten.fill_.Scalar and args[1] == 0):
            ledger.zero(source.number)
            return self
        if func is _aten.add_.Tensor and self.is_root and _can_be_added(args[1], self):
            if autograd.in_backward():  # Its first gradient comes before distopt learns of the pass.
                ledger.close(0)
            if source.edited() is None:
                ledger.add(source.number, args[1], kwargs.get("alpha", 1))
                source.follow(lambda values: values.add_(args[1].to(values.device), **kwargs))
                return self
        if source.value is not None:
            return None
        if (dtype := widened_to(func, self, kwargs)) is not None:
            copy = Gradient(source.like.to(dtype), source.device, ledger, source.number)
            copy.stay(ledger.serve().snapshot(source.number))
            return ConsumedGrad(copy, self.viewer) if self.like.is_contiguous() or self.is_root else None
        return None


allow_foreach(ConsumedGrad)


def _can_be_added(other: Any, grad: Tensor) -> bool:
    plain = isinstance(other, Tensor) and not isinstance(other, StandIn)
    return plain and (other.shape, other.dtype, other.device) == (grad.shape, grad.dtype, grad.device)


def _follows(tensor: Tensor, request: Request) -> bool:
    """Whether the ledger can be asked in its place."""
    if not (
        isinstance(tensor, ConsumedGrad) and tensor.covers and isinstance(source := tensor.source, Gradient)
    ):
        return False
    if source.past is None:
        return source.value is None or source.edited() is None
    server = source.ledger.server()
    unchanged = isinstance(request, Norm) and source.value is None and server is not None
    return unchanged and source.past.is_of(source.ledger, source.number)


def _on_whole(tensor: Tensor, request: Request) -> Tensor:
    if not isinstance(tensor, StandIn):
        return on_plain(tensor, request)
    if isinstance(request, Norm):
        return on_plain(tensor.actual(), request)
    with torch.inference_mode(False):
        on_plain(tensor.viewer(whole := tensor.source.open(blank=False)), request)
    tensor.source.write(whole)
    return tensor


def _answer(tensors: Sequence[Tensor], request: Request) -> list[Any]:
    """A list may mix plain tensors with the placeholders of several optimizers."""
    results: list[Any] = [None] * len(tensors)
    asked: dict[tuple[Ledger, Any], dict[int, Any]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        if not (isinstance(tensor, ConsumedGrad) and _follows(tensor, request)):
            results[position] = _on_whole(tensor, request)
        elif (
            isinstance(request, Multiply)
            and isinstance(request.value, int | float)
            and not request.value
            and not request.divides
        ):
            tensor.zero_()
        else:
            asked[tensor.source.ledger, tensor.dtype if tensor.source.past else None][position] = tensor
    for (ledger, cast), chosen in asked.items():
        own = (
            request._replace(dtype=request.dtype or cast, keepdim=False)
            if isinstance(request, Norm)
            else request
        )
        with torch.inference_mode(False), torch.no_grad():
            answers = ledger.serve().answer([tensor.source.number for tensor in chosen.values()], own)
            if not isinstance(request, Norm):
                for tensor in chosen.values() if ledger.open else ():
                    tensor.source.follow(lambda values: on_plain(values, request))
                continue
        for (position, tensor), norm in zip(chosen.items(), answers, strict=True):
            if norm is None:
                results[position] = _on_whole(tensor, request)
            else:
                results[position] = norm.reshape([1] * tensor.ndim) if request.keepdim else norm
    return results

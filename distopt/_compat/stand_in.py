"""A tensor whose elements are in a compact form, or on other ranks. Any operator works on it."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from distopt._compat import autograd
from distopt._compat.tensors import tree_leaves, tree_map
from distopt.errors import DistoptError

_aten = torch.ops.aten
_OVERWRITES = (_aten.copy_, _aten.fill_, _aten.zero_)
# A view by one of these has each element once, if it has as many as its base.
_REARRANGES = (
    _aten.view,
    _aten.permute,
    _aten.t,
    _aten.transpose,
    _aten.squeeze,
    _aten.unsqueeze,
    _aten.slice,
)
_OWN_VALUES = "Use its clone(), which is an ordinary tensor."
_KEY = "TESTING_ONLY_GenericMode"
_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
View = Callable[[Tensor], Tensor]


class Source(ABC):
    """The elements of some stand-ins."""

    like: Tensor
    """A meta tensor."""
    device: torch.device

    @cached_property
    def aliases(self) -> "weakref.WeakValueDictionary[int, StandIn]":
        """The views that were taken of its stand-ins, by their ids."""
        return weakref.WeakValueDictionary()

    @abstractmethod
    def read(self, on_host: bool = False) -> Tensor:
        """The caller does not change it."""

    def open(self, blank: bool) -> Tensor:
        """For an edit in place, which `write` then gets. If `blank`, that overwrites every element."""
        return self.read()

    @abstractmethod
    def write(self, values: Tensor) -> None: ...

    @abstractmethod
    def lend(self) -> Tensor:
        """For code that reads or writes the memory out of sight."""

    def rebind(self, values: Tensor) -> None:
        """What an assignment to `.data` does."""
        self.write(self.open(blank=True).copy_(values))


def _lent(name: str) -> Any:
    """A method that needs real memory."""
    return lambda self, *args, **kwargs: getattr(self.viewer(self.source.lend()), name)(*args, **kwargs)


def _itself(values: Tensor) -> Tensor:
    return values


def _chained(first: View, second: View) -> View:
    return second if first is _itself else lambda values: second(first(values))


def arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | dict(kwargs)


@cache
def written_names(func: Any) -> list[str]:
    return [one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write]


def is_foreach(func: Any) -> bool:
    return func._schema.name.startswith("aten::_foreach_")


class StandIn(Tensor):
    """All of a source, or a view of it. Views stay stand-ins, so the source sees every write."""

    source: Source
    viewer: View
    """From the source's values to this view of them."""
    like: Tensor
    covers: bool
    """It has each element of the source once."""
    __torch_function__ = autograd.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls, source: Source, viewer: View = _itself, like: Tensor | None = None, covers: bool = True
    ) -> Self:
        with torch.inference_mode(False):
            like = viewer(source.like) if like is None else like
            self: Any = autograd.tensor_without_storage(cls, like, source.device, _extra_dispatch_keys=_KEYS)
        torch._C._set_throw_on_mutable_data_ptr(self)  # For native code that asks for its memory.
        self.source, self.viewer, self.like, self.covers = source, viewer, like, covers
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def viewed(self, viewer: View, like: Tensor, covers: bool) -> Self:
        view = type(self)(self.source, viewer, like, covers)
        self.source.aliases[id(view)] = view
        return view

    @property
    def is_root(self) -> bool:
        return self.viewer is _itself

    def actual(self, on_host: bool = False) -> Tensor:
        """Its values in an ordinary tensor, which may be the source's own."""
        with torch.inference_mode(False):
            return self.viewer(self.source.read(on_host))

    def on_host(self) -> Tensor:
        return self.actual(on_host=True)

    def shortcut(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operator, if a subclass can give that without the elements."""
        return NotImplemented

    # What torch does past the dispatcher.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.viewed(self.viewer, self.like, self.covers)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, StandIn) and (value.source, value.viewer) == (self.source, self.viewer):
            return  # As after `tensor.data *= 2`.
        if value.shape != self.shape:
            raise DistoptError(
                f"This tensor lies in distopt's buffers, so its shape cannot become {tuple(value.shape)}. "
                "To resize a parameter, close() the optimizer and wrap a new one."
            )
        values = value.detach().clone() if isinstance(value, StandIn) else value.detach()
        self.rebind(values)

    def rebind(self, values: Tensor) -> None:
        """As in torch, other views of the same memory keep the old values."""
        source = self.source
        if source.aliases.pop(id(self), None) is not None or not self.is_root:
            self.become(values)
            return
        if aliases := list(source.aliases.values()):
            with torch.inference_mode(False):
                old = _Fixed(source.read().clone())
            source.aliases.clear()
            for alias in aliases:
                alias.source, old.aliases[id(alias)] = old, alias
        source.rebind(values)

    def become(self, values: Tensor) -> None:
        """From now on, it stands for these values."""
        self.source.aliases.pop(id(self), None)
        self.source, self.viewer, self.covers = _Fixed(values), _itself, True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.actual().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.actual())

    def __format__(self, spec: str) -> str:
        return format(self.actual(), spec)

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self.new_empty(0).new(*args, **kwargs)

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Self:
        """Another process gets a copy."""
        return self

    def record_stream(self, stream: Any) -> None:  # type: ignore[override]
        pass

    def apply_(self, function: Callable[..., Any]) -> Self:  # type: ignore[override]
        return self.copy_(self.clone().apply_(function))  # type: ignore[return-value]

    numpy, data_ptr, untyped_storage = map(_lent, ("numpy", "data_ptr", "untyped_storage"))
    __dlpack__, as_subclass = map(_lent, ("__dlpack__", "as_subclass"))

    # The dispatcher.

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if func is _aten.detach.default or func is _aten.alias.default:
            return first.data
        leader = first[0] if isinstance(first, list) and first else first
        if not isinstance(leader, StandIn):
            leader = next(one for one in tree_leaves((args, kwargs)) if isinstance(one, StandIn))
        if (result := leader.shortcut(func, args, kwargs)) is not NotImplemented:
            return result
        # In inference mode, operators such as `to` and `reshape` arrive whole, and may or may not copy.
        if (
            torch.is_inference_mode_enabled()
            and (result := func.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return result
        if leader is first and func.is_view:
            return leader.views_by(func, args[1:], kwargs)
        if torch.Tag.inplace_view in func.tags:
            return _rearranged(func, args, kwargs)
        if func is _aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return func(leader.on_host(), **kwargs)
        if leader is first and func._schema.name.startswith("aten::new_") | func._schema.name.endswith(
            "_like"
        ):
            return func(leader.like, *args[1:], **{**kwargs, "device": kwargs.get("device") or leader.device})
        return _on_values(func, args, kwargs)

    def views_by(self, func: Any, args: Any, kwargs: Any) -> Any:
        def take(values: Tensor) -> Any:
            return func(values, *args, **kwargs)

        with torch.inference_mode(False):
            like = take(self.like)
        if isinstance(like, Tensor):
            covers = self.covers and func.overloadpacket in _REARRANGES and like.numel() == self.numel()
            return self.viewed(_chained(self.viewer, take), like, covers and like.dtype == self.dtype)
        return [self.viewed(_chained(self.viewer, _strided_as(one, self.like)), one, False) for one in like]


class _Fixed(Source):
    """Values that have nothing to do with distopt any more."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.like = values, torch.empty_like(values, device="meta")
        self.device = values.device

    def read(self, on_host: bool = False) -> Tensor:
        return self.values.to("cpu" if on_host else self.device)

    def write(self, values: Tensor) -> None:
        self.values = values

    def lend(self) -> Tensor:
        return self.values


def _strided_as(view: Tensor, base: Tensor) -> View:
    """One of many views, such as those of `unbind`, without making all the others."""
    layout, offset = (view.shape, view.stride()), view.storage_offset() - base.storage_offset()
    return lambda values: values.as_strided(*layout, values.storage_offset() + offset)


def _rearranged(func: Any, args: Any, kwargs: Any) -> Tensor:
    """For the operators that change a tensor's shape or memory in place."""
    first, *rest = args
    if not isinstance(first, StandIn):
        return func(first, *tree_map(_lent_values, rest), **kwargs)
    raise DistoptError(
        f"{func.overloadpacket.__name__}() would change the shape or the memory of a tensor that lies in "
        f"distopt's buffers. Use the operator that returns a view, or copy_(). Or: {_OWN_VALUES}"
    )


def _lent_values(value: Any) -> Any:
    return value.viewer(value.source.lend()) if isinstance(value, StandIn) else value


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    given = arguments(func, args, kwargs)
    everyone = [one for one in tree_leaves(given) if isinstance(one, StandIn)]
    written = tree_leaves([given.get(name) for name in written_names(func)])
    opened: dict[Source, Tensor] = {}  # Views of one source share its values, so no write is lost.
    with torch.inference_mode(False):
        for one in written:
            if isinstance(one, StandIn) and one.source not in opened:
                alone = sum(other.source is one.source for other in everyone) == 1
                blank = alone and one.covers and func.overloadpacket in _OVERWRITES
                opened[one.source] = one.source.open(blank)
        values = dict(opened)
        for source in dict.fromkeys(one.source for one in everyone if one.source not in opened):
            # The collectives do not declare what they write.
            values[source] = source.lend() if func.namespace == "c10d" else source.read()
        views = {id(one): one.viewer(values[one.source]) for one in everyone}
    real_args, real_kwargs = tree_map(lambda one: views.get(id(one), one), (args, kwargs))
    result = func(*real_args, **real_kwargs)
    for source, edited in opened.items():
        source.write(edited)
    originals = {id(views[id(one)]): one for one in everyone if one.source in opened}
    return tree_map(lambda one: originals.get(id(one), one), result)


def _can_share_memory(target: Tensor, values: Tensor) -> bool:
    """torch asks this before `target.data = values`, after which `target` would read from a null pointer."""
    if not isinstance(target, StandIn):
        raise DistoptError(f"This tensor has no memory that another's `.data` could share. {_OWN_VALUES}")
    return False


# Only stand-ins have that key, and it has no other kernel.
_libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]
_libraries[0].fallback(torch.library.fallthrough_kernel, _KEY)
_libraries[1].impl(_aten._has_compatible_shallow_copy_type.default, _can_share_memory, _KEY)

"""State in a compact form, which users and torch.optim see as an ordinary fp32 tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distopt._compat import autograd
from distopt._compat.tensors import tree_leaves, tree_map
from distopt.errors import DistoptError
from distopt.kernels import compact
from distopt.kernels.compact import GROUP


class Column:
    """A flat run of values. This one stores them as they are. A slice begins at a multiple of `GROUP`."""

    stored: Tensor
    """As a kernel takes them."""
    scales: Tensor | None = None
    """Of 8-bit codes."""

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored

    def __getitem__(self, part: slice) -> "Column":
        return Column(self.stored[part])

    def tensor(self) -> Tensor:
        """As anything but a kernel takes them. Writes to it reach the column."""
        return self.stored

    def fill(self, value: float) -> None:
        self.stored.fill_(value)


class CompactColumn(Column, ABC):
    def tensor(self) -> Tensor:
        return Coded(self)

    @abstractmethod
    def read(self) -> Tensor:
        """A new fp32 tensor."""

    @abstractmethod
    def write(self, values: Tensor) -> None: ...


class StateColumn(CompactColumn):
    def __init__(self, stored: Tensor, scales: Tensor | None, signed: bool) -> None:
        self.stored, self.scales, self.signed = stored, scales, signed

    @classmethod
    def zeros(cls, state_format: str, name: str, numel: int, device: torch.device) -> "StateColumn":
        stored, scales = (
            torch.zeros(numel, dtype=compact.state_dtype(state_format, name), device=device),
            None,
        )
        if not stored.is_floating_point():
            scales = stored.new_full((compact.groups(numel),), compact.SMALLEST_SCALE, dtype=torch.float32)
        return cls(stored, scales, name in compact.SIGNED)

    def __getitem__(self, part: slice) -> "StateColumn":
        scales = None if self.scales is None else self.scales[part.start // GROUP : compact.groups(part.stop)]
        return StateColumn(self.stored[part], scales, self.signed)

    def read(self) -> Tensor:
        return compact.decode(self.stored, self.scales)

    def write(self, values: Tensor) -> None:
        stored, scales = compact.encode(values, self.stored.dtype, self.signed, None)
        self.stored.copy_(stored)
        if self.scales is not None and scales is not None:
            self.scales.copy_(scales)

    def fill(self, value: float) -> None:
        """As `write` of that value everywhere, which would take many times the column's memory."""
        one = torch.full((1,), value, dtype=torch.float32, device="cpu")
        stored, scale = compact.encode(one, self.stored.dtype, self.signed, None)
        self.stored.fill_(stored.item())
        if self.scales is not None and scale is not None:
            self.scales.fill_(scale.item())


class PackedColumn(CompactColumn):
    """Master weights. Writing sets only their low bits, so the weights have the last word."""

    def __init__(self, stored: Tensor, weights: Tensor) -> None:
        self.stored, self._weights = stored, weights

    def __getitem__(self, part: slice) -> "PackedColumn":
        return PackedColumn(self.stored[part], self._weights[part])

    def read(self) -> Tensor:
        return compact.unpack(self._weights.to(self.stored.device), self.stored)

    def write(self, values: Tensor) -> None:
        (high, low), weights = compact.pack(values), self._weights.to(values.device)
        # Beside a weight that a tie was rounded down to, the nearest master is one step short of that tie.
        rounded_down = (high != weights) & (values.bfloat16() == weights)
        self.stored.copy_(torch.where(rounded_down, 0x7FFF, low))


def _whole(flat: Tensor) -> Tensor:
    return flat


class Coded(Tensor):
    """A column, or a view of one. Each operator decodes it, and one that writes to it encodes it again."""

    column: CompactColumn
    viewer: Callable[[Tensor], Tensor]
    """From the column's values to this view of them."""
    __torch_function__ = autograd.no_torch_function  # type: ignore[assignment]

    def __new__(cls, column: CompactColumn, viewer: Callable[[Tensor], Tensor] = _whole) -> "Coded":
        view = viewer(torch.empty(len(column.stored), dtype=torch.float32, device="meta"))
        like = column.stored.new_empty(0, dtype=view.dtype)
        self: Any = autograd.tensor_without_storage(cls, view.shape, view.stride(), like)
        self.column, self.viewer = column, viewer
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def decoded(self) -> Tensor:
        return self.viewer(self.column.read())

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return type(self)(self.column, self.viewer)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not (isinstance(value, Coded) and value.column is self.column):  # As after `state.data *= 2`.
            raise DistoptError("This state is compact, and cannot be given other memory. Use copy_().")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decoded()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view and isinstance(first, Coded):
            return first._views(lambda values: func(values, *args[1:], **kwargs))
        flats: dict[CompactColumn, Tensor] = {}  # Views of one column share its values, so no write is lost.
        originals: dict[int, tuple[Coded, Tensor]] = {}

        def open_(value: Any) -> Any:
            if not isinstance(value, Coded):
                return value
            if value.column not in flats:
                flats[value.column] = value.column.read()
            view = value.viewer(flats[value.column])
            originals[id(view)] = (value, view)
            return view

        result = func(*tree_map(open_, args), **tree_map(open_, kwargs))
        given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
        written = (one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write)
        for value in tree_leaves([given.get(name) for name in written]):
            if isinstance(value, Coded):
                value.column.write(flats[value.column])
        return tree_map(lambda value: originals[id(value)][0] if id(value) in originals else value, result)

    def _views(self, take: Callable[[Tensor], Any]) -> Any:
        viewer, kind = self.viewer, type(self)
        sample = take(viewer(torch.empty(len(self.column.stored), dtype=torch.float32, device="meta")))
        if isinstance(sample, Tensor):
            return kind(self.column, lambda flat: take(viewer(flat)))
        return [kind(self.column, lambda flat, at=at: take(viewer(flat))[at]) for at in range(len(sample))]  # type: ignore[misc]


def plain(value: Any) -> Any:
    """For saving. Decoded state goes to the host, since a device may have room for its compact form only."""
    return value.decoded().cpu() if isinstance(value, Coded) else value

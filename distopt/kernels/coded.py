"""State in a compact form, which users and torch.optim see as an ordinary fp32 tensor."""

from typing import Any

import torch
from torch import Tensor

from distopt._compat.stand_in import Source, StandIn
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


class CompactColumn(Column, Source):
    """Each operator on its tensor decodes it, and one that writes to it encodes it again."""

    @property
    def like(self) -> Tensor:  # type: ignore[override]
        return torch.empty(len(self.stored), dtype=torch.float32, device="meta")

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.stored.device

    def tensor(self) -> Tensor:
        return Coded(self)

    def lend(self) -> Tensor:
        raise DistoptError("This state is compact, so its values lie in no memory. Use its clone().")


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

    def read(self, on_host: bool = False) -> Tensor:
        if on_host:
            return compact.decode(self.stored.cpu(), None if self.scales is None else self.scales.cpu())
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

    def read(self, on_host: bool = False) -> Tensor:
        low = self.stored.cpu() if on_host else self.stored
        return compact.unpack(self._weights.to(low.device), low)

    def write(self, values: Tensor) -> None:
        (high, low), weights = compact.pack(values), self._weights.to(values.device)
        # Beside a weight that a tie was rounded down to, the nearest master is one step short of that tie.
        rounded_down = (high != weights) & (values.bfloat16() == weights)
        self.stored.copy_(torch.where(rounded_down, 0x7FFF, low))


class Coded(StandIn):
    """A compact column, or a view of one."""

    def rebind(self, values: Tensor) -> None:
        self.copy_(values)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.actual().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array


def plain(value: Any) -> Any:
    """For saving. Decoded state goes to the host, since a device may have room for its compact form only."""
    return value.actual().cpu() if isinstance(value, Coded) else value

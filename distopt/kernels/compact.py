"""The compact forms of state and master weights, as plain tensor code. Every kernel has these bits.

docs/checkpoint-format.md has the formulas.
All tensors here are flat, and begin at a multiple of `GROUP` in their
parameter. Checkpoints hold the codes and scales, so what they mean cannot change.
"""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 32
SMALLEST_SCALE = 2.0**-90
"""With this, no decoded value is subnormal, and so decoding and encoding again gives the same codes."""
LEAST_SQUARE = 2
"""The code below which no positive square falls. Its root is the part of its scale's that a mean of code 1
is of its own, so a tiny element whose mean is rounded up takes no larger step than its group's largest."""
SIGNED = ("exp_avg", "momentum_buffer")
"""All other state holds squares."""
STATE_FORMATS = ("fp32", "bf16", "int8")
NOISY = ("bf16", "int8")
"""These are rounded by `noise`."""
_WORD = 0xFFFFFFFF


class Storage(NamedTuple):
    """How a parameter's state and master weights are kept."""

    state: str | None = None
    """One of `STATE_FORMATS`. None: in the dtype of the masters, or else of the weights."""
    packed: bool = False

    def __bool__(self) -> bool:
        return self.state is not None or self.packed


PLAIN = Storage()


def state_dtype(state_format: str, name: str) -> torch.dtype:
    if state_format == "int8":
        return torch.int8 if name in SIGNED else torch.uint8
    return torch.bfloat16 if state_format == "bf16" else torch.float32


def groups(numel: int) -> int:
    return -(-numel // GROUP)


def origin(name: str, first: int = 0) -> int:
    """Where the counter of the rounding noise stands at a parameter's element `first`."""
    return (zlib.crc32(name.encode()) + first) & _WORD


def noise(start: int, count: int, step: Tensor) -> Tensor:
    """32 bits for each element, as int64. They depend on nothing but the element and its step count."""
    x = torch.arange(start, start + count, device=step.device) + step.long() * 0x9E3779B9 & _WORD
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * (factor - (1 << 32)) & _WORD  # A negative factor cannot overflow.
    return x ^ x >> 16


def _half(bits: Tensor, signed: bool) -> Tensor:
    return bits & 0xFFFF if signed else bits >> 16


def _by_group(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % GROUP)).view(-1, GROUP)


def decode(stored: Tensor, scales: Tensor | None) -> Tensor:
    """A new fp32 tensor."""
    if scales is None:
        return stored.to(torch.float32, copy=True)
    signed = stored.dtype == torch.int8
    y = _by_group(stored.float()) * (1 / 127 if signed else 1 / 255)
    x = y * y.abs() if signed else (y * y).square()
    return (x * scales[:, None]).view(-1)[: len(stored)]


def encode(
    values: Tensor, dtype: torch.dtype, signed: bool, bits: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """What to store of fp32 `values`, and its scales. It rounds by the `noise` in `bits`, or to nearest."""
    if dtype == torch.float32 or (dtype == torch.bfloat16 and bits is None):
        return values.to(dtype), None
    if bits is None:
        offset: Tensor | float = 0.5
    elif dtype == torch.bfloat16:
        raised = (values.view(torch.int32) + _half(bits, signed).int()) >> 16
        return torch.where(values.isnan(), 0x7FC0, raised).short().view(torch.bfloat16), None
    else:
        # It keeps clear of 0 and 1 by more than the error of the roots, so a value that has a code keeps it.
        offset = _by_group(((_half(bits, signed) >> 4).float() + 0.5) / 4096)
    sizes, top = _by_group(values.abs()), 127.0 if signed else 255.0
    scales = sizes.amax(1).clamp(min=SMALLEST_SCALE)
    roots, largest = (x.sqrt() if signed else x.sqrt().sqrt() for x in (sizes, scales[:, None]))
    codes = roots * (torch.full_like(largest, top) / largest) + offset
    codes = torch.where(codes < top, codes, top).floor().view(-1)[: len(values)]
    codes = (
        torch.where(values < 0, -codes, codes)
        if signed
        else codes.maximum((values > 0) * float(LEAST_SQUARE))
    )
    return codes.to(dtype), scales


def unpack(weights: Tensor, low: Tensor) -> Tensor:
    """The fp32 masters of bf16 weights, from their low 16 bits."""
    high = weights.view(torch.int16).int()
    size = high & 0x7FFF
    # The user may have replaced the weight. Beside a 0 or an inf, old bits could make a NaN.
    stale = (size >= 0x7F80) | ((size == 0) & (low < 0))
    return ((high << 16) + torch.where(stale, 0, low)).view(torch.float32)


def pack(masters: Tensor) -> tuple[Tensor, Tensor]:
    """The bf16 weights, with ties rounded away from zero, and the low 16 bits."""
    bits = masters.view(torch.int32)
    high = torch.where(masters.isnan(), 0x7FC0, (bits + 0x8000) >> 16)
    return high.short().view(torch.bfloat16), ((bits << 16) >> 16).short()

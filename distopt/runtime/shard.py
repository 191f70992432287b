"""One rank's part of a parameter's state: told from the whole, and described to torch's checkpoints.

Saved state dicts name `Shard`, `Mark` and `Extent` by this module, so they stay here for good.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor

from distopt._compat import autograd
from distopt._compat.checkpoint import COPIES
from distopt.errors import CheckpointError
from distopt.runtime.core.boxes import Box, boxes

SHARD = "shard"
MOMENTUM = "momentum_buffer"
PACKED = "packed"
"""The key of a portable entry that holds all of an unknown optimizer's own state."""
Frame = tuple[tuple[int, ...], tuple[int, ...]]
_aten = torch.ops.aten


@dataclass(frozen=True)
class Extent:
    """The elements `start:stop` of a tensor, counted in its memory order and as reals."""

    start: int
    stop: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _refuse() -> NoReturn:
    raise CheckpointError(
        "This state dict is one rank's shard, and a plain optimizer needs the whole. Load each rank's shard "
        "under the strategy that saved it, and then save optimizer.state_dict(), which is whole."
    )


def write_item(key: str, shape: Sequence[int], box: Box) -> Any:
    # Imported here, since that is slow and wrap() does not need it.
    from torch.distributed.checkpoint import metadata, planner

    chunk = metadata.ChunkStorageMetadata(torch.Size(box.offsets), box.values.shape)
    data = planner.TensorWriteData(chunk, metadata.TensorProperties(box.values.dtype), torch.Size(shape))
    return planner.WriteItem(
        metadata.MetadataIndex(key, box.offsets), planner.WriteItemType.SHARD, tensor_data=data
    )


class Shard(Tensor):
    """Has a whole tensor's shape and strides, but only the elements `local`, from `start` in memory order.

    It can be copied, moved and saved. Casting it, which is how torch.optim loads, and arithmetic raise.
    Of the elements that a rank keeps, it writes those that it `owns`.

    If the tensor is cut between the ranks, `shape` and `strides` are those of this rank's part, and `frame`
    has the index at which that begins and the whole shape.
    """

    local: Tensor
    start: int
    owns: tuple[int, int]
    frame: Frame | None
    _order: tuple[tuple[int, ...], tuple[int, ...]]
    __torch_function__ = autograd.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls,
        local: Tensor,
        start: int,
        owns: tuple[int, int],
        shape: Sequence[int],
        strides: Sequence[int],
        frame: Frame | None = None,
    ) -> "Shard":
        meta: dict[str, Any] = {"dtype": local.dtype, "device": "meta"}
        whole = torch.empty(frame[1], **meta) if frame else torch.empty_strided(shape, strides, **meta)
        self: Any = autograd.tensor_without_storage(cls, whole, local.device)
        self.local, self.start, self.owns, self.frame = local, start, owns, frame
        self._order = tuple(shape), tuple(strides)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def like(self) -> Tensor:
        """A meta tensor with the memory order that `start` counts in."""
        return torch.empty_strided(*self._order, device="meta")

    def _with(self, local: Tensor) -> "Shard":
        return Shard(local, self.start, self.owns, *self._order, self.frame)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        arguments = (self.local, self.start, self.owns, *self._order)
        return Shard, (*arguments, self.frame) if self.frame else arguments

    def __deepcopy__(self, memo: Any) -> "Shard":
        return self._with(self.local.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<elements {self.start}:{self.start + len(self.local)} of a tensor of {tuple(self.shape)}>"

    def to(self, *args: Any, **options: Any) -> Tensor:  # type: ignore[override]
        if options.get("dtype") is not None:
            _refuse()
        return self._with(self.local.to(*args, **options))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, options = args[0], kwargs or {}
        if func in COPIES:
            return self._with(func(self.local, **options))
        if func is _aten.new_empty.default and list(args[1]) == list(self.shape):
            return self._with(func(self.local, self.local.shape, **options))
        if func is _aten.copy_.default and all(isinstance(arg, Shard) for arg in args[:2]):
            source = args[1]
            if (self.start, len(self.local), self.frame) == (source.start, len(source.local), source.frame):
                self.local.copy_(source.local)
                return self
        _refuse()

    def _boxes(self, *cuts: int) -> Iterator[Box]:
        for low, high in pairwise(cuts):
            for box in boxes(self.local[low - self.start : high - self.start], low, self.like):
                yield box.moved(self.frame[0]) if self.frame else box

    def _kept_boxes(self) -> Iterator[Box]:
        return self._boxes(self.start, *self.owns, self.start + len(self.local))

    def __create_write_items__(self, key: str, _: Any) -> list[Any]:
        return [write_item(key, self.shape, box) for box in self._boxes(*self.owns)]

    def __create_chunk_list__(self) -> list[Any]:
        return [write_item("", self.shape, box).tensor_data.chunk for box in self._kept_boxes()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(box.values for box in self._kept_boxes() if box.offsets == tuple(index.offset))


class Mark(str):
    """Stands before an unknown optimizer's state of one parameter, or alone if another rank has that."""

    def __iter__(self) -> NoReturn:
        # torch.optim looks inside every iterable that it loads, so it cannot take a shard for the whole.
        _refuse()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Mark, (str(self),)

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self

    def __create_write_items__(self, key: str, _: Any) -> list[Any]:
        return []


torch.serialization.add_safe_globals([Mark, Shard])

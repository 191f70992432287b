"""The keys of a checkpoint, and what stands under them for one rank or for all alike."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.checkpoint.index import Chunk, Stored
from distopt.checkpoint.reader import Reader, Region, copy_overlap, whole_box
from distopt.kernels.compact import GROUP, decode, groups
from distopt.meta import STAGE_STATE
from distopt.runtime import Box

INFO, EXTRA, RANK_EXTRA = "info", "extra", "rank_extra"
MODEL, STATE, PACKED = "model.", "optimizer.state.", "optimizer.packed."
SCALES = "_scales"
"""After the key of 8-bit codes, it makes that of their scales."""
_OF_TORCHS_MUON = {"ns_coefficients", "ns_steps", "adjust_lr_fn", "nesterov", "eps"}


def of_rank(rank: int, key: str) -> str:
    """Where a rank keeps what differs from the first rank's."""
    return f"ranks.{rank}.{key}" if rank else key


class View:
    """What `rank` saved. With None, what all ranks start from on another world size.

    Unless they stay `apart`, replicas that had drifted under `local_sgd` get the mean of their weights, and
    the first rank's state. `reading` is the rank whose experts are wanted, on any world size.
    """

    def __init__(
        self,
        reader: Reader,
        world_size: int,
        rank: int | None,
        apart: bool,
        reading: int | None = None,
        narrow: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        self.reader, self.world_size, self.rank = reader, world_size, rank or 0
        self.info: dict[str, Any] = narrow(reader.read(self._own(INFO, self.rank)))
        # Before it was a known rule, torch's Muon had its class's name, and its state was packed.
        pairs = zip(self.info["kinds"], self.info["groups"], strict=True)
        self.kinds = [
            "muon" if (kind, set(own) >= _OF_TORCHS_MUON) == ("Muon", True) else kind for kind, own in pairs
        ]
        self.experts: dict[str, int] = self.info.get("experts", {})
        """For each name, how many ranks have different tensors under it."""
        self.batches: list[int] = self.info.get("batches", [])
        self.left_out: dict[str, str] = self.info.get("left_out", {})
        """The digest of each frozen weight that the checkpoint does not hold."""
        optimized = {name for group in self.info["groups"] for name in group["params"]}
        self.base = set(self.info["base"]) if "base" in self.info else set(self.info["model"]) - optimized
        """The parameters that training has not changed."""
        self._reading = self.rank if reading is None else reading
        self._merged = set() if apart and rank is not None else set(self.info["drifted"])
        if self._merged and self.rank:
            self.info["progress"] = reader.read(INFO)["progress"]
        self._fields: dict[str, list[str]] = defaultdict(list)
        for key in reader.index:
            stem, _, field = key.rpartition(".")
            self._fields[stem].append(field)

    def _own(self, key: str, *ranks: int) -> str:
        """Of the first of these ranks that has saved one of its own."""
        return next((own for rank in ranks if (own := of_rank(rank, key)) in self.reader.index), key)

    def _ranks_for(self, name: str, rank: int | None = None) -> list[int]:
        if name in self.experts:
            position = self._reading % self.experts[name]
            return [self.rank, position] if self.rank == self._reading else [position]
        if rank is None:
            rank = 0 if name in self._merged else self.rank
        return [rank, self.batches[rank]] if self.batches and name in self.info["drifted"] else [rank]

    def _sources(self, name: str, key: str, weights: bool) -> list[str]:
        if weights and name in self._merged:
            return [self._own(key, *self._ranks_for(name, rank)) for rank in range(self.world_size)]
        return [self._own(key, *self._ranks_for(name))]

    def model(self, name: str) -> "Source":
        return Source(self.reader, self._sources(name, MODEL + name, weights=True))

    def state(self, name: str) -> dict[str, "Source"]:
        """The tensors that distopt keeps of a parameter."""
        stem = STATE + name
        own = (field for rank in self._ranks_for(name) for field in self._fields.get(of_rank(rank, stem), ()))
        fields = list(dict.fromkeys(own)) or self._fields.get(stem, [])
        sources = {
            field: Source(self.reader, self._sources(name, f"{stem}.{field}", weights=field in STAGE_STATE))
            for field in fields
        }
        for field in [field for field in fields if field + SCALES in sources]:
            sources[field] = Codes(sources[field], sources.pop(field + SCALES), self.info["coded"][name])
        return sources

    def packed(self, name: str) -> "Source | None":
        """What an unknown optimizer keeps of a parameter."""
        key = self._own(PACKED + name, *self._ranks_for(name))
        return Source(self.reader, [key]) if key in self.reader.index else None


class Source:
    """One tensor or value, or the mean of several tensors."""

    def __init__(self, reader: Reader, keys: Sequence[str]) -> None:
        self.reader, self.keys = reader, keys
        self.stored: Stored = reader.index[keys[0]]

    def chunks(self, regions: list[Region] | None = None) -> list[Chunk]:
        """Those that it takes to read these parts, or all."""
        if len(self.keys) == 1:
            return self.reader.chunks(self.keys[0], regions)
        return [chunk for key in self.keys for chunk in self.reader.chunks(key)]

    def read(self) -> Any:
        first = self.reader.read(self.keys[0])
        if len(self.keys) == 1:
            return first
        # As an offset from the first, so that equal replicas keep their bits.
        base: Tensor = first.to(torch.promote_types(first.dtype, torch.float64))
        offset = sum(self.reader.read(key) - base for key in self.keys[1:])
        return (base + offset / len(self.keys)).to(first.dtype)

    def read_into(self, targets: Sequence[Box]) -> None:
        if len(self.keys) == 1:
            self.reader.read_into(self.keys[0], targets)
        elif targets:
            mean = whole_box(self.read())
            for target in targets:
                copy_overlap(target, mean)


class Codes(Source):
    """State that was saved as 8-bit codes, in its parameter's memory order. It is read as fp32.

    Encoding those values gives the same codes and scales again.
    """

    def __init__(self, codes: Source, scales: Source, layout: dict[str, Any]) -> None:
        super().__init__(codes.reader, codes.keys)
        self._scales, self._complex = scales, layout["complex"]
        self.order = (tuple(layout["shape"]), tuple(layout["strides"]))
        """Of the parameter's reals."""

    def _groups(self, start: int, stop: int) -> tuple[int, int, int]:
        """The first and the last of those that have this range, and how many codes they have."""
        first, last = start // GROUP, groups(stop)
        return first, last, min(last * GROUP, self.stored.shape[0]) - first * GROUP

    def range_chunks(self, start: int, stop: int) -> list[Chunk]:
        first, last, length = self._groups(start, stop)
        codes = super().chunks([((first * GROUP,), (length,))])
        return [*codes, *self._scales.chunks([((first,), (last - first,))])]

    def chunks(self, regions: list[Region] | None = None) -> list[Chunk]:
        return self.range_chunks(0, self.stored.shape[0])

    def read_range(self, start: int, stop: int) -> Tensor:
        first, last, length = self._groups(start, stop)
        codes = torch.empty(length, dtype=self.stored.dtype, device="cpu")
        scales = torch.empty(last - first, dtype=torch.float32, device="cpu")
        super().read_into([Box((first * GROUP,), codes)])
        self._scales.read_into([Box((first,), scales)])
        return decode(codes, scales)[start - first * GROUP : stop - first * GROUP]

    def read(self) -> Tensor:
        reals = self.read_range(0, self.stored.shape[0]).clone().as_strided(*self.order)
        return torch.view_as_complex(reals) if self._complex else reals

    def read_into(self, targets: Sequence[Box]) -> None:
        whole = whole_box(self.read())
        for target in targets:
            copy_overlap(target, whole)

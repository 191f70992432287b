"""Which rank writes what: its own shard of the state, and an equal part of what all ranks have."""

import heapq
import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from distopt._compat.dtensor import is_dtensor, local_tensor, origin
from distopt.checkpoint import values
from distopt.checkpoint.digests import digests, has_digest
from distopt.checkpoint.index import CHUNK_BYTES
from distopt.checkpoint.names import Names
from distopt.checkpoint.reader import whole_box
from distopt.checkpoint.stages import merged
from distopt.checkpoint.view import EXTRA, INFO, MODEL, PACKED, RANK_EXTRA, SCALES, STATE, of_rank
from distopt.checkpoint.writer import Parts
from distopt.kernels.coded import Coded, StateColumn, plain
from distopt.kernels.compact import GROUP, groups
from distopt.plan import Spread
from distopt.runtime import Box, Engine, Frame, ParamState, boxes, digest, fingerprint, unfilled

_OPTIONS = "An option in the optimizer's groups"


def _chunks(flat: Tensor, start: int, like: Tensor) -> list[Box]:
    if not like.numel():
        return [whole_box(flat.new_empty(like.shape))]
    return list(boxes(flat, start, like, CHUNK_BYTES // flat.element_size()))


def _all_chunks(tensor: Tensor) -> list[Box]:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.nbytes <= CHUNK_BYTES and tensor.is_contiguous():
        return [whole_box(tensor)]
    like = torch.empty_like(tensor, device="meta")
    if tensor.stride() != like.stride():
        tensor = torch.empty_like(tensor).copy_(tensor)
    return _chunks(tensor.as_strided([tensor.numel()], [1]), 0, like)


class Contents:
    """Holds the live tensors. Whatever is wrong with the model or the extras raises when this is made."""

    def __init__(self, model: Any, engine: Engine, extra: Any, rank_extra: Any) -> None:
        self.engine, self.names = engine, Names(model, engine).take_groups()
        context, inventory, names = engine.context, engine.inventory, self.names
        unfilled.require_filled(names.module, names.keys)
        self.rank, self.parts = context.rank, Parts()
        self._loads: dict[Spread | None, list[tuple[int, int]]] = {}
        self._spreads = {name: names.spread(name) for name in names.keys}
        self._experts = {name: one.count for name, one in self._spreads.items() if one and not one.cut}
        self._coded: dict[str, Any] = {}
        """How the elements lie in memory, for each parameter whose state is 8-bit codes."""
        if not (in_job := context.job_control.group.rank):
            self.parts.add_value(EXTRA, values.encode(extra, "`extra`"))
        self.parts.add_value(of_rank(in_job, RANK_EXTRA), values.encode(rank_extra, "`rank_extra`"))

        # Those that are unshared, and those of a model of which only a part was wrapped.
        ignored = set(names.module.parameters()) - set(inventory.shared_parameters().values())
        self.ignored = [name for name, param in names.params.items() if param in ignored]
        self.drifts = context.size > 1 and engine.progress.apart
        moving = {state.param for state in engine.state.params()} - ignored if self.drifts else set()
        self.drifted = {name for name, param in names.params.items() if param in moving}
        stepped = {state.param for state in engine.state.params() if _has_stepped(state)}
        untouched = engine.frozen.untouched(names.module) - stepped
        self.base = [name for name, param in names.params.items() if param in untouched]
        """The parameters that training has not changed, as far as this rank can tell."""
        self._left_out: dict[str, str] = {}
        self.of_stage: tuple[bytes, dict[str, str]] | None = None
        """In a pipeline, on the first rank of each stage: its info and its ties, after `gather`."""

    def digests_of(self, base: set[str]) -> dict[str, str]:
        """Collective. Also of the entries that belong to those parameters, as the scales of 4-bit ones do."""
        names = self.names
        owners = {name: accumulate(name.split("."), "{}.{}".format) for name in names.keys}
        values = {name: names.value(name) for name, own in owners.items() if not base.isdisjoint(own)}
        return digests({name: value for name, value in values.items() if has_digest(value)})

    def look(self, base: set[str], left_out: dict[str, str]) -> None:
        """Before `gather`, with what all ranks agree on."""
        names, self._left_out = self.names, left_out
        self.base = [name for name in self.base if name in base]
        self._stored = [name for name in names.keys if name not in left_out]
        self._encoded = {
            name: values.encode(names.value(name), f"The model's {name}")
            for name in self._stored
            if not names.is_tensor(name)
        }
        self.prints = {
            name: digest(self._encoded[name]) if name in self._encoded else _print(names.value(name))
            for name in self._stored
            if (name not in names.params or name in self.ignored or name in self._encoded)
            and not is_dtensor(names.value(name))
        }
        """Stand for what nothing keeps equal between the ranks: buffers above all."""

    def gather(self, prints: Sequence[Mapping[str, Any]], ignored: Sequence[Sequence[str]]) -> Parts:
        """This rank's parts, given every rank's `prints` and `ignored`."""
        names = self.names
        for name in (name for name in self._stored if name not in names.ties):
            position = self.rank % self._experts.get(name, 1)
            fallback = 0 if position == self.rank else position
            if name in self.prints and self.rank and self.prints[name] == prints[fallback].get(name):
                continue
            if name in self._encoded:
                self.parts.add_value(of_rank(self.rank, MODEL + name), self._encoded[name])
            else:
                value, own = names.value(name), name in self.prints or name in self.drifted
                spread, frame = (
                    None if name in self.prints else self._spreads[name],
                    (origin(value), value.shape),
                )
                self._add(MODEL + name, local_tensor(value), own, spread, frame)
        self.parts.end_section()
        self._add_state()
        self.parts.end_section()
        # Between two averagings, an unknown optimizer's counters follow its own rank's gradients.
        if self.engine.context.pipe is not None:
            if not self.rank:
                self.of_stage = values.encode(self._info([]), _OPTIONS), names.ties
        elif not self.rank or any(ignored) or (self.drifts and None in self.engine.inventory.rules):
            candidates = sorted({name for some in ignored for name in some})
            unshared = [name for name in candidates if len({other.get(name) for other in prints}) > 1]
            unshared += [
                names.of[s.param] for s in self.engine.state.params() if s.per_rank and not s.spec.local
            ]
            info = values.encode(self._info(unshared), _OPTIONS)
            self.parts.add_value(of_rank(self.rank, INFO), info)
        return self.parts

    def join_stages(self, stages: Sequence[tuple[bytes, dict[str, str]]]) -> None:
        """Given every `of_stage` that there is."""
        if not self.engine.context.job_control.group.rank:
            info = merged([values.decode(own, "a stage's info") for own, _ in stages])
            self.parts.add_value(INFO, values.encode(info, _OPTIONS))
        self.names.ties = {name: first for _, ties in stages for name, first in ties.items()}

    def aliases(self) -> dict[str, str]:
        """A weight with several names is written once."""
        ties, size = self.names.ties.items(), self.engine.context.size
        return {
            of_rank(r, MODEL + name): of_rank(r, MODEL + first) for name, first in ties for r in range(size)
        }

    def _key(self, key: str, own: bool, spread: Spread | None) -> str:
        several = own or (spread is not None and not spread.cut)
        return of_rank(self.engine.context.namesake(spread), key) if several else key

    def _add(
        self, key: str, tensor: Tensor, own: bool, spread: Spread | None, frame: Frame | None = None
    ) -> None:
        """A tensor that is this rank's `own`, or else one that all its holders add in the same order."""
        start, shape = frame or ((0,) * tensor.ndim, tensor.shape)
        if frame and spread and spread.cut and not tensor.numel():
            if math.prod(shape) or spread.parts[self.rank]:
                return
            tensor, start = tensor.new_empty(shape), (0,) * len(shape)
        for box in _all_chunks(tensor):
            if own or self._turn(box.values.nbytes, spread):
                self.parts.add_box(self._key(key, own, spread), shape, box.moved(start))

    def _turn(self, size: int, spread: Spread | None) -> bool:
        if spread not in self._loads:
            holders = spread.holders(self.rank) if spread else range(self.engine.context.size)
            self._loads[spread] = [(0, rank) for rank in holders]
        load, rank = self._loads[spread][0]
        heapq.heapreplace(self._loads[spread], (load + size, rank))
        return rank == self.rank

    def _add_state(self) -> None:
        self.engine.state.complete()
        for state in self.engine.state.params():
            param = state.param
            name, own = self.names.of[param], state.per_rank or self.drifts
            buffers, rest = state.split()
            for field, flat in buffers.items():
                key = f"{STATE}{name}.{field}"
                column = flat.source if isinstance(flat, Coded) else None
                # The groups of a part that was cut from a tensor are not the whole's, so that is decoded.
                if (
                    isinstance(column, StateColumn)
                    and column.scales is not None
                    and param.numel()
                    and not state.frame
                ):
                    self._add_codes(key, state, column, own)
                else:
                    self._add_field(key, state.of(field), plain(flat), own)
            if state.known:
                self._add(f"{STATE}{name}.step", rest["step"], own, state.spread if state.namesake else None)
            elif self._writes_packed(state, own):
                encode = partial(values.encode, rest, f"The optimizer's state of {name}")
                self.parts.add_value(self._key(PACKED + name, own, state.spread), encode)

    def _writes_packed(self, state: ParamState, own: bool) -> bool:
        if state.spec.joint or state.spec.piecewise or (state.sharded and not own):
            return state.writes()
        return own or self._turn(state.param.nbytes, state.spread)

    def _add_field(self, key: str, state: ParamState, flat: Tensor, own: bool) -> None:
        if state.adapter.repeats:
            return
        if not state.sharded or not state.param.numel():
            flat, _, like = state.adapter.locate(flat, 0)
            self._add(key, flat.as_strided(like.shape, like.stride()), own, state.spread, state.frame)
            return
        for box in state.boxes(flat, CHUNK_BYTES // (flat.element_size() * (1 + state.adapter.complex))):
            self.parts.add_box(self._key(key, own, state.spread), state.param.shape, box)

    def _add_codes(self, key: str, state: ParamState, column: StateColumn, own: bool) -> None:
        """Both they and their scales are vectors. A cut between ranks is always between two groups."""
        adapter, (low, high), start = state.adapter, state.owned(), state.extent.start
        layout = {"shape": list(adapter.shape), "strides": list(adapter.strides), "complex": adapter.complex}
        self._coded[self.names.of[state.param]] = layout
        if state.sharded:
            column = column[low - start : high - start] if low < high else column[0:0]
        assert column.scales is not None
        for part_key, flat, first, length in (
            (key, column.stored, low, state.spec.numel),
            (key + SCALES, column.scales, low // GROUP, groups(state.spec.numel)),
        ):
            if not state.sharded:
                self._add(part_key, flat, own, state.spread)
                continue
            for box in _chunks(flat, first, torch.empty(length, device="meta")):
                self.parts.add_box(self._key(part_key, own, state.spread), (length,), box)

    def _info(self, unshared: list[str]) -> dict[str, Any]:
        inventory = self.engine.inventory
        optional = {"coded": self._coded, "counted": self.engine.state.rounds_by_count}
        optional |= {
            "experts": {name: count for name, count in self._experts.items() if name not in self._left_out},
            "left_out": self._left_out,
            "batches": self.drifts and list(self.engine.context.split.batches),
        }
        return {
            "model": self._stored,
            "base": self.base,
            # A function in a group is part of the script, which makes it again.
            "groups": [
                {key: value for key, value in group.items() if not callable(value)} | {"params": members}
                for group, members in zip(inventory.groups, self.names.groups, strict=True)
            ],
            "kinds": self.names.kinds,
            "owners": inventory.owners,
            "progress": self.engine.state.progress(),
            "drifted": sorted(self.drifted),
            "unshared": unshared,
        } | {key: value for key, value in optional.items() if value}


def _has_stepped(state: ParamState) -> bool:
    if state.param.requires_grad:
        return False  # That says enough, and the host need not wait for the count.
    rest = state.split()[1]
    return bool(rest["step"] if state.known else rest)


def _print(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), str(tensor.dtype), fingerprint(tensor)

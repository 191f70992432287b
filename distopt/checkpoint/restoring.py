"""Overwrites the model and the state in place, so that no more than one bucket is in memory beside them.

A restorer says which chunks it needs, then reads the values, which may be refused, and last the tensors.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from distopt._compat.dtensor import is_dtensor, local_tensor, origin
from distopt.checkpoint.digests import digests
from distopt.checkpoint.fit import ModelFit, StateFit, some
from distopt.checkpoint.index import Chunk
from distopt.checkpoint.names import Names
from distopt.checkpoint.reader import Region
from distopt.checkpoint.view import Codes, Source, View
from distopt.errors import CheckpointError
from distopt.kernels.coded import plain
from distopt.meta import STAGE_STATE
from distopt.plan import MASTER
from distopt.runtime import MOMENTUM, SHARD, Box, Engine, ParamState, boxes, tiles


class ModelRestorer:
    def __init__(self, fit: ModelFit, names: Names) -> None:
        self._fit, self._names = fit, names
        self._values: dict[str, Any] = {}

    def value_chunks(self) -> Iterator[Chunk]:
        twins = (source for pair in self._fit.twins.values() for source in pair)
        return chain.from_iterable(source.chunks() for source in (*twins, *self._fit.values.values()))

    def tensor_chunks(self) -> Iterator[Chunk]:
        for name, source in self._fit.in_place.items():
            value = self._names.value(name)
            yield from source.chunks(
                [(origin(value), local_tensor(value).shape)] if is_dtensor(value) else None
            )

    def read_values(self) -> None:
        self._fit.check_twins()
        self._values = {name: source.read() for name, source in self._fit.values.items()}

    def overwrite(self) -> None:
        names, module = self._names, self._names.module
        # A tensor that was made under inference mode can only be written under it.
        inference = any(isinstance(one, Tensor) and one.is_inference() for one in names.state_dict.values())
        with (
            torch.inference_mode(inference or any(map(Tensor.is_inference, module.buffers()))),
            torch.no_grad(),
        ):
            for name, source in self._fit.in_place.items():
                value = names.value(name)
                source.read_into([Box(origin(value), local_tensor(value))])
            names.state_dict.update({names.keys[name]: value for name, value in self._values.items()})
            # This copies nothing that is in place already. It is for hooks and extra state. It is not strict,
            # since a model may leave things out of its state dict, such as a frozen backbone.
            outcome = module.load_state_dict(names.state_dict, strict=False)
            if untaken := getattr(outcome, "unexpected_keys", None):
                self._require_restored(untaken)

    def _require_restored(self, keys: list[str]) -> None:
        """A quantized layer gives entries that it does not take. They were read in place, or are derived."""
        wanted, now = self._names.state_dict, self._names.module.state_dict()
        keys = [key for key in keys if key in now and type(wanted.get(key)) is type(now[key]) is Tensor]
        ours, theirs = (digests({key: one[key] for key in keys}) for one in (now, wanted))
        if other := [key for key in keys if ours[key] != theirs[key]]:
            raise CheckpointError(
                f"The model's load_state_dict() does not take {some(other)}, which its state_dict() gives, "
                "and which differs from what was saved. Add a load hook that takes it."
            )


class StateRestorer:
    def __init__(self, view: View, fit: StateFit, names: Names, engine: Engine) -> None:
        self._view, self._fit, self._names, self._engine = view, fit, names, engine
        self._states = [state for state in engine.state.params() if names.of[state.param] in fit.takes]
        self._sources = {state.param: view.state(names.of[state.param]) for state in self._states}
        self._unknown = {
            state.param: source
            for state in self._states
            if state.present and (source := view.packed(names.of[state.param]))
        }
        self._packed: dict[Tensor, dict[Any, Any]] = {}

    def value_chunks(self) -> Iterator[Chunk]:
        return chain.from_iterable(source.chunks() for source in self._unknown.values())

    def tensor_chunks(self) -> Iterator[Chunk]:
        for state in self._states:
            for field, source in self._wanted(state):
                yield from (
                    source.chunks() if _is_whole(state, field) else _own_chunks(source, state.of(field))
                )

    def _wanted(self, state: ParamState) -> Iterator[tuple[str, Source]]:
        for field, source in self._sources[state.param].items():
            if state.keeps(field) if field in STAGE_STATE else state.known or state.present:
                yield field, source

    def read_values(self) -> None:
        states = (state for state in self._states if state.param in self._unknown)
        self._packed = {one.param: one.own_entry(self._unknown[one.param].read()) for one in states}

    def overwrite(self) -> None:
        names, base = self._names, self._view.base
        self._engine.state.restore(self._fit.groups, self._entry, self._fit.progress)
        saved = set(self._view.info["model"])
        self._engine.frozen.restart(
            {p for name, p in names.params.items() if name in saved and name not in base}
        )

    def _entry(self, state: ParamState) -> dict[str, Any]:
        if (sources := self._sources.get(state.param)) is None:
            flat, rest = state.split()
            return {field: plain(one).clone() for field, one in flat.items()} | rest | {SHARD: state.extent}
        entry = self._packed.pop(state.param, {}) | {SHARD: state.extent}
        if state.known and "step" not in sources:  # It was saved as an unknown optimizer's.
            buffer: Any = entry.pop(MOMENTUM, None)
            entry |= {"step": int(buffer is not None)} | (
                {} if buffer is None else {MOMENTUM: state.own_range(buffer)}
            )
        if MASTER in sources and not state.known:
            entry = state.narrowed(entry, sources[MASTER].stored.dtype)
        for field, source in self._wanted(state):
            entry[field] = (
                source.read() if _is_whole(state, field) else _own_range(source, state.of(field), field)
            )
        return entry


def _is_whole(state: ParamState, field: str) -> bool:
    """An unknown optimizer's tensor may have been saved in parts, by a run that had it so."""
    return field == "step" or not (state.known or field in STAGE_STATE or field in state.by_element)


def _in_same_order(source: Source, state: ParamState) -> bool:
    return isinstance(source, Codes) and source.order == (state.extent.shape, state.extent.strides)


def _own_chunks(source: Source, state: ParamState) -> list[Chunk]:
    extent, adapter = state.extent, state.adapter
    if not extent.stop:
        return []
    if _in_same_order(source, state):
        assert isinstance(source, Codes)
        return source.range_chunks(extent.start, extent.stop)
    if len(source.stored.chunks) == 1:
        return source.chunks()
    reals = 1 + adapter.complex
    regions: list[Region] = [
        ([at + first for at, first in zip(offsets, adapter.origin, strict=True)], sizes)
        for _, offsets, sizes in tiles(extent.start // reals, extent.stop // reals, adapter.like)
    ]
    return source.chunks(regions)


def _own_range(source: Source, state: ParamState, field: str) -> Tensor:
    if not state.extent.stop:
        return torch.empty(0, dtype=state.dtype(field), device="cpu")
    if _in_same_order(source, state):
        assert isinstance(source, Codes)
        return source.read_range(state.extent.start, state.extent.stop)
    flat = state.live(field)  # Where the state is plain, it is read in place.
    if type(flat) is not Tensor or not flat.is_cpu or flat.dtype != state.dtype(field):
        flat = torch.empty(state.extent.stop - state.extent.start, dtype=state.dtype(field), device="cpu")
    elements, start, like = state.adapter.locate(flat, state.extent.start)
    if len(elements) == like.numel():
        source.read_into([Box(state.adapter.origin, elements.as_strided(like.shape, like.stride()))])
    else:
        source.read_into([box.moved(state.adapter.origin) for box in boxes(elements, start, like)])
    return flat

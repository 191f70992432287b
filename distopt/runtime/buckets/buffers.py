"""A model's buffers: which there are now, and which of them the ranks keep equal."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from distopt._compat.tensors import module_tables

_values = methodcaller("values")


def is_writable(tensor: Tensor) -> bool:
    """An expanded or sparse tensor cannot be copied into."""
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    return tensor.is_contiguous() or all(
        stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def describe(buffers: Mapping[str, Tensor]) -> dict[str, Any]:
    return {f"the buffer {name}": (*buffer.shape, buffer.dtype) for name, buffer in buffers.items()}


class Buffers:
    """Those that `syncs` picks. Each is looked up afresh at each use, since a module may assign it anew.

    A buffer is *late* if it was not registered at `wrap`. It may be a cache that each rank makes for itself.
    """

    def __init__(self, model: nn.Module, syncs: Callable[[str, Tensor], bool]) -> None:
        self._model, self._syncs = model, syncs
        self._synced: dict[str, bool] = {}
        self._walk()
        self._early = {
            (prefix, key)
            for prefix, table in zip(self._prefixes, self._tables, strict=True)
            for key, _ in table.items()
        }
        self.refresh()

    def _walk(self) -> None:
        self._prefixes, self._tables, self._children = zip(*module_tables(self._model), strict=True)
        self._modules = self._all_children()
        self._owners: tuple[set[str], list[nn.Module]] = set(), []

    def _all_children(self) -> list[Any]:
        return list(chain.from_iterable(map(_values, filter(None, self._children))))

    def refresh(self) -> None:
        """Take in the buffers and the modules that were added. Without any, this has no loop in Python."""
        if self._all_children() != self._modules:
            self._walk()
        self._places: list[tuple[str, bool, Any, str]] = []
        if not any(self._tables):
            return
        for prefix, table in zip(self._prefixes, self._tables, strict=True):
            for key, buffer in table.items():
                name = f"{prefix}.{key}".lstrip(".")
                if buffer is not None and name not in self._synced:
                    self._synced[name] = self._syncs(name, buffer)
                if self._synced.get(name, True):
                    self._places.append((name, (prefix, key) not in self._early, table, key))

    def __bool__(self) -> bool:
        return bool(self._places)

    def owners(self) -> list[nn.Module]:
        """The modules that have any of them, or have such a module."""
        names = {name for name, *_ in self._places}
        if self._owners[0] != names:
            prefixes = {
                ".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)
            }
            self._owners = names, [one for prefix, one in self._model.named_modules() if prefix in prefixes]
        return self._owners[1]

    def named(self, late: bool = False) -> dict[str, Tensor]:
        found = {name: table[key] for name, kind, table, key in self._places if kind == late and key in table}
        return {name: buffer for name, buffer in found.items() if buffer is not None and name in self._synced}


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undoes whatever is done to the model's buffers inside."""
    tables = [(table, dict(table.items())) for _, table, _ in module_tables(model) if table]
    values = [(buffer, buffer.data.clone()) for buffer in filter(is_writable, model.buffers())]
    try:
        yield
    finally:
        for table, before in tables:
            for key, buffer in before.items():
                table[key] = buffer
        for buffer, value in values:
            with torch.inference_mode(buffer.is_inference()):
                buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value

"""Lets a module wait for its pending weights: when it is called, and when one is looked up on it.

A C++ extension reads a tensor's memory past all of that tensor's guards. And compiled code cannot read a
pending parameter: it would be compiled again, with a break at every weight. The gates stand only while
weights are pending. Unlike hooks, they change neither what a module computes nor what a copy of it has.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distopt._compat.autograd import (
    CALL_IN_PLACE,
    PARAMETERS,
    before_compiling,
    is_compiled,
    own_call,
    was_compiled,
)
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.step.waits import await_all, await_params


class _WaitingTable(dict[str, Any]):
    """Stands in for a module's table of parameters."""

    def __getitem__(self, name: str) -> Any:
        await_params(param := super().__getitem__(name))
        return param

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


def _gate(params: list[Tensor], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        await_params(*params)
    return call(*args, **kwargs)


class _Gate(partial[Any]):
    def __reduce__(self) -> Any:
        return type(None), ()  # For a module whose own `__getstate__` does not leave it out.


class Gated(NamedTuple):
    module: nn.Module
    params: list[Tensor]
    """Its own or, if it is compiled, also those of its parts."""

    def close(self) -> Callable[[], None]:
        """Returns what opens the gate again."""
        own = vars(self.module)
        if type(own[PARAMETERS]) is _WaitingTable:  # It is another optimizer's gate.
            await_params(*self.params)
        table, call = own[PARAMETERS], own.get(CALL_IN_PLACE)
        own[PARAMETERS] = _WaitingTable(table)
        own[CALL_IN_PLACE] = gate = _Gate(_gate, self.params, call or own_call(self.module))
        return partial(_open, own, table, gate, call)


def _open(own: dict[str, Any], table: dict[str, Any], gate: object, call: object) -> None:
    table.clear()
    table.update(own[PARAMETERS])  # The user may have added or replaced a parameter meanwhile.
    own[PARAMETERS] = table
    if own.get(CALL_IN_PLACE) is gate:  # Or the user has compiled it.
        own[CALL_IN_PLACE] = call


class ModuleGates:
    """For the model's threads."""

    def __init__(self, model: nn.Module, params: Sequence[Tensor]) -> None:
        self._model, self._params = model, params
        self._made_for: object = None
        self._gated: list[list[Gated]] | None = None

    def by_task(self, tasks: list[tuple[FlatParams, ...]]) -> list[list[Gated]] | None:
        """For each task, the modules that it is the last to finish.

        None if compiled code outside of the model's compiled modules reads a parameter. A module that reuses
        another's graph is never traced, so the traced ones have to speak for all.
        """
        before_compiling(await_all)  # Or the compiler would trace the gates, and give up on the model.
        traced = list(filter(was_compiled, self._params))
        if self._made_for != (tasks, len(traced)):
            self._made_for, self._gated = (tasks, len(traced)), self._assign(tasks, traced)
        return self._gated

    def _assign(self, tasks: list[tuple[FlatParams, ...]], traced: list[Tensor]) -> list[list[Gated]] | None:
        task_of = {
            id(param): i for i, task in enumerate(tasks) for bucket in task for param in bucket.objects
        }
        gated: list[list[Gated]] = [[] for _ in tasks]
        inside: set[int] = set()
        for module in self._model.modules():
            params: list[Tensor] = list(module.parameters(recurse=is_compiled(module)))
            if is_compiled(module):
                inside.update(map(id, params))
            last = max((task_of.get(id(param), -1) for param in params), default=-1)
            if last >= 0 and isinstance(vars(module).get(PARAMETERS), dict):  # A scripted module's is not.
                gated[last].append(Gated(module, params))
        return gated if inside.issuperset(map(id, traced)) else None

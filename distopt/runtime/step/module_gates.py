"""Lets a module wait for its pending weights: when it is called, and when one is looked up on it.

A C++ extension reads a tensor's memory past all of that tensor's guards. And compiled code cannot read a
pending parameter: it would be compiled again, with a break at every weight. The gates stand only while
weights are pending.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distopt._compat.autograd import PARAMETERS, before_compiling, was_compiled
from distopt._compat.calls import intercept, is_compiled, release
from distopt._compat.dtensor import local_tensor
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.step.waits import await_params, call_exposed, settle_all, settle_params


class _WaitingTable(dict[str, Any]):
    """Stands in for a module's table of parameters."""

    module: nn.Module

    def __getitem__(self, name: str) -> Any:
        # In inference, torch's attention takes other kernels for plain weights. No timing may decide that.
        wait = await_params if self.module.training or torch.is_grad_enabled() else settle_params
        wait(param := super().__getitem__(name))
        return param

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class Gate:
    """`params` are the module's own or, if it is compiled, also those of its parts."""

    def __init__(self, module: nn.Module, params: list[Tensor]) -> None:
        self._module, self._params = module, list({id(one): one for one in params}.values())
        self.parts: list[Gate] | None = None
        """If it is compiled: the gates inside, which the compiler may not see."""
        self._table: dict[str, Any] | None = None

    def close(self) -> Callable[[], None]:
        """Returns what opens it again."""
        own = vars(self._module)
        if type(own[PARAMETERS]) is _WaitingTable:  # It is another optimizer's gate.
            settle_params(*self._params)
        self._table = own[PARAMETERS]
        own[PARAMETERS] = _WaitingTable(own[PARAMETERS])
        own[PARAMETERS].module = self._module
        intercept(self._module, self._enter)
        return self.open

    def _enter(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        await_params(*self._params)
        if self.parts is None:
            return call(*args, **kwargs)
        self._open_table()
        for part in self.parts:
            part.open()
        return call_exposed(self._params, partial(call, *args, **kwargs))

    def _open_table(self) -> None:
        own, table, self._table = vars(self._module), self._table, None
        if table is not None:
            table.clear()
            table.update(own[PARAMETERS])  # The user may have added or replaced a parameter meanwhile.
            own[PARAMETERS] = table

    def open(self) -> None:
        self._open_table()
        release(self._module, self._enter)


class ModuleGates:
    """For the model's threads."""

    def __init__(self, model: nn.Module, params: Sequence[Tensor]) -> None:
        self._model, self._params = model, params
        self._made_for: object = None
        self._gated: list[list[Gate]] | None = None

    def by_task(self, tasks: list[tuple[FlatParams, ...]]) -> list[list[Gate]] | None:
        """For each task, the modules that it is the last to finish.

        None if compiled code outside of the model's compiled modules reads a parameter. A module that reuses
        another's graph is never traced, so the traced ones have to speak for all.
        """
        before_compiling(settle_all)  # Or the compiler would trace the gates, and give up on the model.
        traced = list(filter(was_compiled, self._params))
        if self._made_for != (tasks, len(traced)):
            self._made_for, self._gated = (tasks, len(traced)), self._assign(tasks, traced)
        return self._gated

    def _assign(self, tasks: list[tuple[FlatParams, ...]], traced: list[Tensor]) -> list[list[Gate]] | None:
        task_of = {
            id(param): i for i, task in enumerate(tasks) for bucket in task for param in bucket.objects
        }
        gated: list[list[Gate]] = [[] for _ in tasks]
        inside: set[int] = set()
        gates: dict[nn.Module, Gate] = {}
        for module in self._model.modules():
            params: list[Tensor] = list(module.parameters(recurse=is_compiled(module)))
            if is_compiled(module):
                inside.update(map(id, params))
            last = max((task_of.get(id(param), -1) for param in params), default=-1)
            if last >= 0 and isinstance(vars(module).get(PARAMETERS), dict):  # A scripted module's is not.
                gates[module] = Gate(module, [*params, *map(local_tensor, params)])
                gated[last].append(gates[module])
        for module in filter(is_compiled, gates):
            gates[module].parts = [gates[part] for part in module.modules() if part in gates][1:]
        return gated if inside.issuperset(map(id, traced)) else None

"""For an unknown optimizer that finds its parameters outside its groups, and has to find their stand-ins."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from distopt._compat.tensors import parameter_tables


@contextlib.contextmanager
def in_modules(model: nn.Module, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """Inside, the modules hold their parameters' stand-ins. Nothing else may use the model meanwhile."""
    tables = parameter_tables(model)
    places = [
        (table, name, param) for table in tables for name, param in table.items() if id(param) in stand_ins
    ]
    try:
        for table, name, param in places:
            table[name] = stand_ins[id(param)]
        yield
    finally:
        for table, name, param in places:
            table[name] = param


@contextlib.contextmanager
def noticing(notice: Callable[[Any], None]) -> Iterator[None]:
    """Inside, `notice` gets every parameter, buffer or child that is looked up on any module."""
    look_up = nn.Module.__getattr__

    def noticed(module: nn.Module, name: str) -> Any:
        notice(found := look_up(module, name))
        return found

    nn.Module.__getattr__ = noticed  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        nn.Module.__getattr__ = look_up  # type: ignore[method-assign]


def translate_overrides(original: Optimizer, clone: Any, stand_ins: Mapping[int, Tensor]) -> None:
    """bitsandbytes keeps the options of single parameters in a global manager, by ids and positions."""
    manager: Any = vars(original).get("mng")
    if not hasattr(manager, "module_weight_config_triple"):
        return
    by_module = {id(getattr(module, name)): own for module, name, own in manager.module_weight_config_triple}
    by_id = {
        id(stand_ins[id(param)]): manager.index2config.get((number, position), {})
        | by_module.get(id(param), manager.pid2config.get(id(param), {}))
        for number, group in enumerate(original.param_groups)
        for position, param in enumerate(group["params"])
        if id(param) in stand_ins
    }
    clone.mng = copy.copy(manager)
    clone.mng.module_weight_config_triple, clone.mng.pid2config = [], by_id
    clone.mng.index2config = {
        (number, position): by_id[id(param)]
        for number, group in enumerate(clone.param_groups)
        for position, param in enumerate(group["params"])
    }

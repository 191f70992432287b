"""The model by name, as saving, loading and exporting see it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from distopt._compat.dtensor import is_dtensor, local_tensor
from distopt.errors import CheckpointError
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.plan import Spread
from distopt.runtime import WRAPPED, Engine, Stages, named_parameters, plain_name, unwrap


def require_model(model: Any) -> nn.Module:
    if isinstance(model, list | tuple) and model and all(isinstance(one, nn.Module) for one in model):
        return Stages(model)
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"The second argument is a {type(model).__name__}. Pass the model.")
    return model


def engines_of(model: nn.Module) -> list[Engine]:
    """Those that update any of its parameters. FSDP may be showing others, which it has gathered."""
    modules = set(model.modules())
    own = {id(param) for param in model.parameters()}
    found = (
        one for key, one in list(WRAPPED.items()) if key in own or getattr(one, "model", None) in modules
    )
    return [engine for engine in dict.fromkeys(found) if isinstance(engine, Engine)]


def require_wrapped(optimizer: Any) -> Engine:
    if not isinstance(optimizer, DistributedOptimizer):
        holds = isinstance(getattr(optimizer, "optimizer", None), DistributedOptimizer)
        remedy = "its `optimizer`" if holds else "what distopt.wrap() returned"
        raise CheckpointError(f"The third argument is a {type(optimizer).__name__}. Pass {remedy}.")
    return engine_of(optimizer)


class Names:
    """A model's state and its optimizer's groups, by names that DDP and `torch.compile` do not change."""

    def __init__(self, model: Any, engine: Engine | None) -> None:
        self.module = unwrap(require_model(model))[0]
        self.state_dict = self.module.state_dict()
        self.of = {param: name for name, param in named_parameters(self.module).items()}
        self.keys = {plain_name(key): key for key in self.state_dict}
        """For each name, its key in `state_dict`."""
        every = self.module.named_parameters(remove_duplicate=False)
        self.params: dict[str, Tensor] = {
            plain_name(key): p for key, p in every if plain_name(key) in self.keys
        }
        self._follow_renaming()
        self._inventory = engine.inventory if engine else None
        if inventory := self._inventory:
            self._own_names = {param: name for name, param in named_parameters(inventory.module).items()}
            # The model that was wrapped may be a part of this one.
            inner = (name for name, module in self.module.named_modules() if module is inventory.module)
            self._prefix = next((f"{plain_name(name)}." for name in inner), "")

    def take_groups(self) -> "Names":
        """For a model that has all of the optimizer's parameters."""
        inventory = self._inventory
        assert inventory is not None
        for param, spec in zip(inventory.params, inventory.specs, strict=True):
            if param not in self.of:
                raise CheckpointError(
                    f"The optimizer's {spec.name} is not in this model. Pass the model that was wrapped."
                )
        self.groups = [[self.of[param] for param in group["params"]] for group in inventory.groups]
        self.kinds = [
            rule.name if rule else type(inventory.optimizers[owner]).__name__
            for rule, owner in zip(inventory.rules, inventory.owners, strict=True)
        ]
        return self

    @cached_property
    def ties(self) -> dict[str, str]:
        """For each further name of a parameter, its first."""
        firsts: dict[Any, str] = {}
        ties = {}
        for name in (name for name in self.keys if name in self.params and self.is_tensor(name)):
            value = self.value(name)  # A hook may have put something else there.
            first = firsts.setdefault((id(self.params[name]), is_dtensor(value) or _place(value)), name)
            if first != name:
                ties[name] = first
        return ties

    def require_values(self) -> None:
        for name, value in self.state_dict.items():
            if isinstance(value, Tensor) and (is_lazy(value) or value.is_meta):
                remedy = "Run a forward first" if is_lazy(value) else "Call model.to_empty(device=...) first"
                raise CheckpointError(f"The model's {name} has no memory yet. {remedy}.")

    def _follow_renaming(self) -> None:
        """A state dict may have other names for parameters, as it does under torch's `checkpoint_wrapper`."""
        renamed = {_place(p): p for p, name in self.of.items() if name not in self.keys and _place(p)}
        # A rank's part of a DTensor may be empty, and then has no address to know it by.
        values = (
            self.module.state_dict(keep_vars=True)
            if any(map(is_dtensor, renamed.values()))
            else self.state_dict
        )
        for name, key in self.keys.items() if renamed else ():
            if self.is_tensor(name) and (param := renamed.get(_place(values[key]))) is not None:
                self.params[name] = param
                if self.of[param] not in self.keys:
                    self.of[param] = name

    def spread(self, name: str) -> Spread | None:
        """Of an entry of the state dict."""
        value = self.params.get(name, self.value(name))
        if not isinstance(value, Tensor) or self._inventory is None:
            return None
        return self._inventory.spread(self._own_names.get(value, name.removeprefix(self._prefix)), value)

    def value(self, name: str) -> Any:
        return self.state_dict[self.keys[name]]

    def is_plain(self, name: str) -> bool:
        value = self.value(name)
        value = local_tensor(value).data if is_dtensor(value) else value
        return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized

    def is_tensor(self, name: str) -> bool:
        """Whether it is stored in chunks, and loaded in place. Extra state may change its shape."""
        return self.is_plain(name) and name.rpartition(".")[2] != "_extra_state"


def _place(tensor: Tensor) -> tuple[Any, ...] | None:
    if is_dtensor(tensor):
        return (id(tensor),)
    dense = tensor.layout == torch.strided and tensor.numel()
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if dense else None

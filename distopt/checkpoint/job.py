"""What saving and loading share: the model by name, and steps that succeed or fail on all ranks together."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import is_dtensor, local_tensor
from distopt.errors import CheckpointError, DistoptError
from distopt.fields import format_ranks
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.plan import Spread
from distopt.runtime import Engine, named_parameters, unwrap
from distopt.transport import Control

Result = TypeVar("Result")


def require_wrapped(optimizer: Any) -> Engine:
    if not isinstance(optimizer, DistributedOptimizer):
        raise CheckpointError(
            f"The third argument is a {type(optimizer).__name__}. Pass what distopt.wrap() returned."
        )
    return engine_of(optimizer)


class Names:
    """A model's state and its optimizer's groups, by names that DDP and `torch.compile` do not change."""

    def __init__(self, model: Any, engine: Engine) -> None:
        if not isinstance(model, nn.Module):
            raise CheckpointError(f"The second argument is a {type(model).__name__}. Pass the model.")
        self.module, inventory = unwrap(model)[0], engine.inventory
        self.of = {param: name for name, param in named_parameters(self.module).items()}
        for param, spec in zip(inventory.params, inventory.specs, strict=True):
            if param not in self.of:
                raise CheckpointError(
                    f"The optimizer's {spec.name} is not in this model. Pass the model that was wrapped."
                )
        self.state_dict = self.module.state_dict()
        self.keys = {_plain(key): key for key in self.state_dict}
        """For each name, its key in `state_dict`."""
        every = self.module.named_parameters(remove_duplicate=False)
        self.params: dict[str, Tensor] = {_plain(key): p for key, p in every if _plain(key) in self.keys}
        self._follow_renaming()
        self._inventory, self._own_names = (
            inventory,
            {p: n for n, p in named_parameters(inventory.module).items()},
        )
        # The model that was wrapped may be a part of this one.
        self._prefix = next(
            (f"{_plain(n)}." for n, m in self.module.named_modules() if m is inventory.module), ""
        )
        self.groups = [[self.of[param] for param in group["params"]] for group in inventory.groups]
        self.kinds = [
            rule.name if rule else type(inventory.optimizers[owner]).__name__
            for rule, owner in zip(inventory.rules, inventory.owners, strict=True)
        ]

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
        if not isinstance(value, Tensor):
            return None
        return self._inventory.spread(self._own_names.get(value, name.removeprefix(self._prefix)), value)

    def value(self, name: str) -> Any:
        return self.state_dict[self.keys[name]]

    def is_tensor(self, name: str) -> bool:
        """Whether it is stored in chunks, and loaded in place. Extra state may change its shape."""
        value = self.value(name)
        value = local_tensor(value).data if is_dtensor(value) else value
        plain = type(value) is Tensor and value.layout == torch.strided and not value.is_quantized
        return plain and name.rpartition(".")[2] != "_extra_state"


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _place(tensor: Tensor) -> tuple[Any, ...] | None:
    if is_dtensor(tensor):
        return (id(tensor),)
    dense = tensor.layout == torch.strided and tensor.numel()
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if dense else None


class Ranks:
    """`guard` surrounds whatever leaves the ranks out of step if it is cut short."""

    def __init__(
        self, control: Control, guard: Callable[[], AbstractContextManager[Any]], action: str
    ) -> None:
        self.control, self.guard, self.action = control, guard, action
        self.rank, self.size = control.group.rank, control.group.size

    def run(
        self, work: Callable[[], Result], tell: Callable[[Result], Any] = lambda _: None
    ) -> tuple[Result, list[Any]]:
        """This rank's result, and what each rank tells of its own. If one rank raises, all do."""
        result: Any = None
        cause = None
        with self.guard():
            try:
                result = work()
                told, message = tell(result), None
            except Exception as error:
                cause, told, message = error, None, self._explain(error)
            everyone = self.control.exchange(
                (message, told), f"the other ranks to {self.action} a checkpoint"
            )
        if complaint := self.control.first_complaint([message for message, _ in everyone]):
            message, ranks = complaint
            where = f"On {format_ranks(ranks)}: " if len(ranks) < self.size else ""
            try:
                raise CheckpointError(where + message) from (
                    None if isinstance(cause, DistoptError) else cause
                )
            finally:
                del cause  # Or the frames, and a snapshot in them, would wait for the cycle collector.
        return result, [told for _, told in everyone]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, DistoptError):
            return str(error)
        remedy = {
            "save": "Earlier checkpoints are intact. Mend the cause, such as a full disk, and save again.",
            "load": "Check the files and the file system, or load an older checkpoint.",
        }[self.action]
        return f"Could not {self.action} the checkpoint ({type(error).__name__}: {error}). {remedy}"

"""The public face of the runtime: one real `torch.optim.Optimizer`."""

import atexit
import math
import multiprocessing.util
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt._compat import distributed as compat
from distopt.errors import CheckpointError, DistoptError
from distopt.functional.known import rule_for
from distopt.functional.wrapping import find_equivalent, retire_functional
from distopt.last_step import LastStep
from distopt.meta.ema import averaged_weights
from distopt.plan import Plan
from distopt.runtime import REPLACED, Engine, attributes, own_methods, step_takes


def _retire(optimizer: Optimizer) -> None:
    """Its state has moved, so whatever it did on its own would be wrong in silence."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise DistoptError(
            "This optimizer was passed to wrap(), which took over its state. Use what wrap() returned."
        )

    for name in REPLACED:
        setattr(optimizer, name, refuse)
    compat.replace_step(optimizer, refuse)
    retire_functional(optimizer, refuse)


def _call_each(calls: Sequence[Callable[..., Any]], /, *args: Any, **kwargs: Any) -> list[Any]:
    return [call(*args, **kwargs) for call in calls]


def _close_at_exit(engine: "weakref.ref[Engine]") -> None:
    if (alive := engine()) is not None:
        alive.close()


def is_retired(optimizer: Optimizer) -> bool:
    return vars(optimizer).keys() >= set(REPLACED)


def _number(name: str, value: Any, finite: bool = True) -> float:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not number >= 0 or (finite and number == math.inf):
        kind = "finite number" if finite else "number"
        raise DistoptError(f"{name} is {value!r}. Pass one {kind}, 0 or more.")
    return number


class DistributedOptimizer(Optimizer):
    """What `distopt.wrap` returns. Call the methods marked collective on every rank, in the same order."""

    def __init__(self, engine: Engine) -> None:
        super().__init__([{"params": []}], {})
        self._engine = engine
        first, *others = originals = engine.inventory.optimizers
        common = {
            key: value for key, value in first.defaults.items() if all(key in o.defaults for o in others)
        }
        self.defaults = common if others else first.defaults
        for original in originals:
            compat.move_hooks(original, self)
            _retire(original)
        self._forward_methods()
        self._built = True
        # Registered now, it runs before the handler that ends the default group, and with it all others.
        atexit.register(_close_at_exit, weakref.ref(engine))
        # A child of multiprocessing may end without those handlers.
        engine.on_close(
            multiprocessing.util.Finalize(None, _close_at_exit, [weakref.ref(engine)], exitpriority=0).cancel
        )

    def __del__(self) -> None:
        # `weakref.finalize` would hold the engine, and so for good a model that refers to this optimizer.
        if "_built" in vars(self):
            self._engine.close()

    def _forward_methods(self) -> None:
        """The methods that the user's classes add go through the engine, from here and from the originals."""
        calls: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        for original in self._engine.inventory.optimizers:
            for name in own_methods(type(original)) if rule_for(original) is None else ():  # type: ignore[arg-type]
                vars(original)[name] = call = partial(self._engine.call_own_method, original, name)
                calls[name].append(call)
        for name in calls.keys() - dir(self):
            vars(self)[name] = calls[name][0] if len(calls[name]) == 1 else partial(_call_each, calls[name])

    def _having(self, name: str) -> list[Optimizer]:
        """The unknown optimizers that have this public attribute, unless the wrapper has it too."""
        if (
            name.startswith("_")
            or name in vars(self)
            or hasattr(type(self), name)
            or "_built" not in vars(self)
        ):
            return []
        originals = self._engine.inventory.optimizers
        return [one for one in originals if rule_for(one) is None and name in attributes(one)]

    if not TYPE_CHECKING:  # Or any name would pass.

        def __getattr__(self, name):
            for original in self._having(name):
                return getattr(original, name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def __setattr__(self, name, value):
            for target in self._having(name):
                setattr(target, name, value)
            if not self._having(name):
                super().__setattr__(name, value)

    @property
    def plan(self) -> Plan:
        """What runs where. Print it."""
        return self._engine.plan

    @property
    def last_step(self) -> LastStep:
        return LastStep(self._engine.progress.result)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._engine.inventory.groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if hasattr(self, "_engine"):
            self._engine.inventory.replace_groups(groups)

    @property  # type: ignore[override]
    def state(self) -> dict[Tensor, Any]:
        """The whole state, by parameter. Sharded tensors are fetched when their elements are needed."""
        with torch.inference_mode(False):
            return self._engine.live_state()

    @state.setter
    def state(self, value: Any) -> None:
        if hasattr(self, "_engine"):
            self._engine.replace_state(value)

    def backward(self, loss: Tensor, weight: float | Tensor = 1) -> None:
        """Backward of a `loss` that is a mean over `weight` items. The update uses the mean over all items.

        Weight 0 discards the gradient, even one that is not finite. A weight on an accelerator is read, which
        waits for the device.
        """
        self._engine.backward(loss, _number("weight", weight))

    def no_sync(self) -> AbstractContextManager[None]:
        """As DDP's: gradients of the forward and backward passes inside add up on this rank, undivided."""
        return self._engine.synced(False)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Collective. End a micro-batch; if that ends the window, update. Returns what `closure` returns.

        The `options` go to the `step` of each wrapped optimizer that takes them.
        """
        for key in options:
            if not any(step_takes(type(one), key) for one in self._engine.inventory.optimizers):
                raise TypeError(f"step() got the keyword argument {key!r}, which no wrapped optimizer takes.")
        loss = None
        if closure is not None:
            self._engine.require_no_use_of_closure()
            with torch.enable_grad():
                loss = closure()
        self._step(False, options)
        return loss

    def flush(self) -> None:
        """Collective. Apply the open window, however short. Under `local_sgd`, also average the weights."""
        self._step(True, {})

    def _step(self, flush: bool, options: dict[str, Any]) -> None:
        for optimizer in (self, *self._engine.inventory.optimizers):
            compat.note_step(optimizer)
        with torch.no_grad():
            self._engine.step(flush, options)

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.before_zero_grad()
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float | Tensor) -> Tensor:
        """Collective. Clip the coming update's gradient by its global L2 norm, and return that norm.

        Inside an accumulation window there is no norm yet: the limit holds for the window, and this is NaN.
        """
        return self._engine.clip(_number("max_norm", max_norm, finite=False))

    def synchronize(self) -> None:
        """Wait until all weights are those of the last update. Not collective."""
        self._engine.synchronize()

    def request_stop(self) -> None:
        """Let all ranks see `last_step.stop_requested` after one and the same update. Not collective.

        It only sets a flag, so a signal handler may call it.
        """
        self._engine.notices.request_stop()

    def join_hook(self, **_: Any) -> NoReturn:
        raise DistoptError(
            "distopt does not work with Join. With uneven data, pass the plain module to wrap(), and let a "
            "rank that has run out call step() without a backward, until optimizer.last_step.weight is 0."
        )

    def check_replicas(self) -> None:
        """Collective. Raise `DistoptError` on every rank unless all have the same weights, bit for bit."""
        self._engine.check_replicas()

    def add_param_group(self, param_group: dict[str, Any], optimizer: Optimizer | None = None) -> None:
        """Collective, between updates. If a list was wrapped, `optimizer` says which takes the group."""
        if hasattr(self, "_engine"):
            taker = find_equivalent(optimizer, self._engine.inventory.optimizers)
            with torch.no_grad():
                self._engine.add_param_group(param_group, taker)

    def ema_weights(self) -> AbstractContextManager[None]:
        """Collective. Inside this context the model holds the `ema` average, and afterwards its own bits."""
        return averaged_weights(self._engine.chain.stages, self._engine)

    def asleep(self) -> AbstractContextManager[None]:
        """Between updates. Inside, the state and distopt's buffers are off the device. Not collective."""
        return self._engine.asleep()

    @torch.inference_mode(False)
    @torch.no_grad()
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Until the next update, `state_dict()` on the global rank `to` is a copy in host memory."""
        group = self._engine.context.control.group
        if to not in group.ranks:
            raise DistoptError(f"Rank {to} does not take part in this optimizer. Pass one of {group.ranks}.")
        self._engine.state_dicts("consolidate_state_dict()").consolidate(here=group.ranks[group.rank] == to)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as torch.optim has it. Not collective: one rank alone may read or save it."""
        return self._hooked(lambda: self._engine.state_dicts("state_dict()").whole())

    def local_state_dict(self) -> dict[str, Any]:
        """This rank's shard, which only the same rank of a like job can load. Never communicates."""
        return self._hooked(lambda: self._engine.state_dicts("local_state_dict()").local())

    @torch.inference_mode(False)
    @torch.no_grad()
    def _hooked(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        before, after = compat.hooks_around(self, "state_dict")
        for hook in before:
            hook(self)
        state_dict = make()
        for hook in after:
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On every rank: load a whole state, as torch.optim saves it, or this rank's own shard."""
        before, after = compat.hooks_around(self, "load_state_dict")
        for hook in before:
            state_dict = hook(self, dict(state_dict)) or state_dict
        self._engine.load_state_dict(state_dict)
        for hook in after:
            hook(self)

    def close(self) -> None:
        """Finish pending work, remove the hooks, and free buffers and state. The model stays usable."""
        if sys.exc_info()[0] is None:  # A rank that is handling an exception may be the only one.
            self._engine.expect_all_to_close()
        self._engine.close()

    def __getstate__(self) -> NoReturn:
        raise CheckpointError(
            "A DistributedOptimizer cannot be pickled or copied. Save its state_dict(), or use "
            "distopt.save()."
        )


def engine_of(optimizer: DistributedOptimizer) -> Engine:
    """For checkpoints, the frameworks' adapters and the command line."""
    return optimizer._engine

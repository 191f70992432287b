"""Hugging Face Accelerate with a strategy in place of DDP: see `DistoptAccelerator`."""

import contextlib
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import accelerate  # type: ignore[import-untyped]
import torch
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from accelerate.scheduler import AcceleratedScheduler  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.errors import Caller, DistoptError, StrategyError
from distopt.integrations import _huggingface, _idle, _shared, _split
from distopt.meta import Chain
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import Source, layout, unwrap
from distopt.strategy import Strategy
from distopt.strategy.resolution import overridden
from distopt.wrapping import wrap

__all__ = ["DistoptAccelerator"]

_TESTED = ("1.10.1", "1.16.0")
_IF_IDLE = (
    "Pass that to prepare(), freeze the model with requires_grad_(False), or prepare it with "
    "prepare_model(model, evaluation_mode=True)."
)
_open: "weakref.WeakSet[_Prepared]" = weakref.WeakSet()


def _ids(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params}


def _same_gradients(first: list[Tensor], second: list[Tensor]) -> bool:
    common = _ids(first) & _ids(second)
    return bool(common) and all(id(param) in common or param.grad is None for param in (*first, *second))


def _are_optimizers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, Optimizer) for item in value)


def _numbered(stem: str, number: int) -> str:
    return f"{stem}_{number}" if number else stem


class _Prepared(AcceleratedOptimizer):
    """Accelerate's wrapper around what `wrap` returns."""

    def __init__(self, model: nn.Module, originals: list[Optimizer], strategy: Strategy, scaler: Any) -> None:
        # `wrap` has put the state on the parameters' device.
        super().__init__(wrap(model, originals, strategy), device_placement=False, scaler=scaler)
        self._model = model
        self._originals, self._served = originals, _ids(model.parameters())
        self._is_accelerate_prepared = True
        _open.add(self)

    @property
    def step_was_skipped(self) -> bool:
        last = self.optimizer.last_step
        return super().step_was_skipped or (bool(last.weight) and not last.applied)


class DistoptAccelerator(accelerate.Accelerator):
    """An `Accelerator` whose `prepare` passes each optimizer to `distopt.wrap`, and builds no DDP.

    Args:
        strategy: A preset's name, a path, a dict, a `Strategy`, or None for plain data parallel. All other
            arguments are those of `accelerate.Accelerator`.

    Raises:
        StrategyError: If the strategy and Accelerate's settings contradict each other.
        DistoptError: If the installed accelerate is not supported.
    """

    _models: list[nn.Module]
    _optimizers: list[_Prepared]
    _call = "accelerator.prepare()"

    def __init__(self, *args: Any, strategy: Source = None, **kwargs: Any) -> None:
        strategy = Strategy(strategy)
        _huggingface.require_no_other_engine(kwargs)
        super().__init__(*args, **kwargs)
        self._start(strategy)

    @classmethod
    def _take_over(cls, accelerator: accelerate.Accelerator, strategy: Strategy) -> None:
        """Turn an unused `Accelerator` into one of these, with all the settings that it was built with.

        A Trainer can neither be told which class to build, nor be asked for the arguments that it passed.
        """
        if type(accelerator) is not accelerate.Accelerator:
            raise StrategyError(
                f"The Trainer built a {type(accelerator).__name__}, whose methods distopt would replace. "
                "Use a Trainer that builds a plain Accelerator."
            )
        accelerator.__class__ = cls
        accelerator._call = "trainer.train()"
        accelerator._start(strategy)

    def _start(self, strategy: Strategy) -> None:
        _shared.require_release(accelerate, _TESTED, accelerate.Accelerator, "_prepare_one")
        _shared.require_release(accelerate, _TESTED, self, "_optimizers")
        self._strategy = strategy
        _huggingface.require_data_parallel(self)
        if self.ddp_handler is not None and not self.ddp_handler.broadcast_buffers:
            self._strategy = overridden(self._strategy, {"sync_buffers": False})
        self._chain = Chain(_shared.foresee(self._strategy))
        _huggingface.require_fit(self, self._chain)
        if self._chain.loss_scale():
            self.scaler = None
        # Unlike `_models`, this outlives the free_memory() with which a Trainer begins each train().
        self._seen: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """As Accelerate's. A list of optimizers over one model becomes one optimizer."""
        # An optimizer is wrapped with its models, so those come first.
        order = sorted(range(len(args)), key=lambda position: not isinstance(args[position], nn.Module))
        if device_placement is not None and len(device_placement) == len(args):
            device_placement = [device_placement[position] for position in order]
        prepared = super().prepare(*(args[position] for position in order), device_placement=device_placement)
        if len(args) == 1:
            return prepared
        return tuple(prepared[order.index(position)] for position in range(len(args)))

    def _prepare_one(self, obj: Any, first_pass: bool = False, device_placement: bool | None = None) -> Any:
        if _are_optimizers(obj):
            return self.prepare_optimizer(obj)
        if not isinstance(obj, nn.Module):
            return super()._prepare_one(obj, first_pass, device_placement)
        if first_pass:
            # That builds no DDP. Only after this pass is it known whether the model has an optimizer.
            return self.prepare_model(obj, device_placement, evaluation_mode=True)
        self._hold_if_idle(obj)
        return obj

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._seen[model] = None
        if self._is_sharded(model):
            _split.place(model, self._strategy, self.device, self._call)
            device_placement = False
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode:
            self._hold_if_idle(prepared)
        return prepared

    def _is_sharded(self, model: nn.Module) -> bool:
        return _split.is_sharded(model, self._strategy)

    def _hold_if_idle(self, model: nn.Module) -> None:
        served = {key for prepared in self._optimizers for key in prepared._served}
        _idle.hold(model, served, self.num_processes > 1, self._chain.job.settings[0], _IF_IDLE)

    def prepare_optimizer(
        self, optimizer: Optimizer | list[Optimizer], device_placement: bool | None = None
    ) -> AcceleratedOptimizer:
        if not isinstance(optimizer, _Prepared):
            optimizer = self._wrap(optimizer if isinstance(optimizer, list) else [optimizer])
        elif _shared.chain_of(optimizer.optimizer).job.settings != self._chain.job.settings:
            raise StrategyError(
                "This optimizer was prepared under another strategy. Pass a new one; to keep the state, "
                "go through a checkpoint."
            )
        self._chain = _shared.chain_of(optimizer.optimizer)  # This one knows the nodes.
        _idle.release(optimizer._served)
        return super().prepare_optimizer(optimizer)

    def _wrap(self, originals: list[Optimizer]) -> _Prepared:
        for original in originals:
            if isinstance(original, AcceleratedOptimizer):
                raise StrategyError("Another accelerator has prepared this optimizer. Pass a new one.")
        model = _shared.model_of(originals, self._seen, "prepare()")
        for part in (
            part for part in list(self._seen) if part in set(model.modules()) and self._is_sharded(part)
        ):
            _split.place(part, self._strategy, self.device, self._call)
        trained = _ids(param for param in model.parameters() if param.requires_grad)
        for earlier in [earlier for earlier in _open if earlier._served & trained]:
            if earlier in self._optimizers:
                raise StrategyError(
                    "This model has a prepared optimizer already. Pass all of them as one list, which "
                    "becomes one optimizer: prepare(model, [first, second]). To replace the earlier one, "
                    "call free_memory() first."
                )
            _open.remove(earlier)
            earlier.optimizer.close()
        with Caller.named(self._call):
            return _Prepared(model, originals, self._strategy, self.scaler)

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        prepared = super().prepare_scheduler(scheduler)
        # Accelerate does not find the optimizer that it was built on, and would stop it when any skips.
        if own := [
            one for one in self._optimizers if getattr(scheduler, "optimizer", None) in one._originals
        ]:
            prepared.optimizers = own
        return prepared

    def _serving(self, model: nn.Module) -> list[DistributedOptimizer]:
        params = _ids(model.parameters())
        return [one.optimizer for one in self._optimizers if not params.isdisjoint(one._served)]

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """As Accelerate's, but stage 2 goes on reducing where it can, so as to hold no whole gradient."""
        with _shared.accumulating(self._serving(model)):
            yield

    @contextlib.contextmanager
    def trigger_sync_in_backward(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._serving(model):
                stack.enter_context(engine_of(optimizer).synced(True))
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if not (self._chain.loss_scale() and self._optimizers):
            super().backward(loss, **kwargs)
            return
        if len(self._optimizers) > 1:
            raise self._chain.job.refusal(
                "precision.loss_scale",
                "each optimizer has a scale of its own, and backward() cannot tell which one is meant. "
                "Prepare them as one list, or remove this key to let Accelerate's GradScaler scale.",
            )
        loss = loss / self.gradient_accumulation_steps
        _shared.scaled_backward(self._optimizers[0].optimizer, loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.scaler is not None:  # Under `precision.loss_scale`, `.grad` never shows the scale.
            super().unscale_gradients(optimizer)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor | None:
        """As Accelerate's. Under `overlap: {into: backward}`, the norm is None unless `monitor` is on."""
        chain = self._chain
        if chain.policy.schedule.fixed_in_backward and not chain.observers and max_norm == math.inf:
            return None
        parameters = list(parameters)
        for prepared in self._optimizers if norm_type == 2 and self.sync_gradients else ():
            if _same_gradients(parameters, _shared.parameters(prepared)):
                self.unscale_gradients()
                return prepared.optimizer.clip_grad_norm_(max_norm)
        return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DistoptError("join_uneven_inputs() needs DDP. Leave `even_batches` on, and remove this call.")

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """As Accelerate's. Sharded weights take all ranks, and only the main process gets them."""
        if not layout.is_split(model):
            return super().get_state_dict(model, unwrap)
        return _split.gathered(model, self.is_main_process)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if layout.is_split(model):
            _split.save(save_directory, model, None)
        else:
            super().save_model(model, save_directory, *args, **kwargs)

    def _parts(self, taken: Callable[[str, nn.Module], bool]) -> dict[str, tuple[nn.Module, Any]]:
        """By their folders' names, the models that are `taken` out of Accelerate's files, with optimizers."""
        parts = {f"sharded_{n}": (one._model, one.optimizer) for n, one in enumerate(self._optimizers)}
        parts = {name: pair for name, pair in parts.items() if taken(name, pair[0])}
        trained = {module for model, _ in parts.values() for module in model.modules()}
        for number, model in enumerate(self._models):
            if unwrap(model)[0] not in trained and taken(name := f"sharded_model_{number}", model):
                parts[name] = model, None
        return parts

    def _others(self, parts: dict[str, tuple[nn.Module, Any]]) -> tuple[list[nn.Module], list[_Prepared]]:
        """Those that Accelerate's files have, in their order."""
        modules = {module for model, _ in parts.values() for module in model.modules()}
        optimizers = [optimizer for _, optimizer in parts.values()]
        models = [one for one in self._models if unwrap(one)[0] not in modules]
        return models, [one for one in self._optimizers if one.optimizer not in optimizers]

    @contextlib.contextmanager
    def _showing(self, models: list[nn.Module], optimizers: list[_Prepared]) -> Iterator[None]:
        before, self._models, self._optimizers = (self._models, self._optimizers), models, optimizers
        try:
            yield
        finally:
            self._models, self._optimizers = before

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As Accelerate's. If the weights are sharded, it is collective, and each rank writes its part."""
        parts = self._parts(lambda _, model: layout.is_split(model))
        with self._showing(*self._others(parts)):
            folder = Path(super().save_state(*args, **kwargs))
        for name, (model, optimizer) in parts.items():
            _split.save(folder / name, model, optimizer)
        if self.is_main_process:
            ours = (path for path in folder.iterdir() if re.fullmatch(r"sharded_(model_)?\d+", path.name))
            _split.remove(*(path for path in ours if path.name not in parts))
        return folder

    def load_state(
        self, input_dir: Any = None, *args: Any, map_location: str | None = None, **kwargs: Any
    ) -> None:
        """The state goes through the host by default, since a device may have room for its shard only."""
        load = partial(super().load_state, input_dir, *args, map_location=map_location or "cpu", **kwargs)
        folder = Path(input_dir).expanduser() if input_dir else self._newest_state()
        parts = self._parts(lambda name, _: folder is not None and (folder / name).is_dir())
        models, optimizers = self._others(parts)
        if folder is None or not (parts or any(map(layout.is_split, models))):
            load()
            return
        with self._showing([], []):
            load()
        for name, (model, optimizer) in parts.items():
            _split.load(folder / name, model, optimizer)
        for number, model in enumerate(models):
            _split.load(folder / f"{_numbered('model', number)}.safetensors", model)
        for number, prepared in enumerate(optimizers):
            file = folder / f"{_numbered('optimizer', number)}.bin"
            prepared.load_state_dict(torch.load(file, "cpu", weights_only=True, mmap=True))

    def _newest_state(self) -> Path | None:
        """The one that Accelerate's automatic naming would load."""
        automatic = self.project_configuration.automatic_checkpoint_naming
        found = Path(self.project_dir, "checkpoints").glob("checkpoint_*") if automatic else ()
        return max(found, key=lambda path: int(path.name.rpartition("_")[2]), default=None)

    def _synchronize(self) -> None:
        for prepared in self._optimizers:
            if not engine_of(prepared.optimizer).context.closed:
                prepared.optimizer.synchronize()

    def end_training(self) -> None:
        self._synchronize()  # Weights may still be travelling, and the process groups are about to end.
        super().end_training()

"""A strategy for Lightning Fabric: see `DistoptStrategy`."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal

import lightning
import torch
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from distopt.checkpoint.places import as_path
from distopt.errors import Caller, CheckpointError, DistoptError
from distopt.integrations import _idle, _shared, _split
from distopt.meta import Chain
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import Source
from distopt.strategy import Strategy
from distopt.wrapping import wrap

__all__ = ["DistoptStrategy"]

_TESTED = ("2.6", "2.6.6")
_FOLDERS = "distopt_folders"
_IF_IDLE = "Pass that to fabric.setup_optimizers(), or freeze these parameters with requires_grad_(False)."


class DistoptStrategy(DDPStrategy):
    """Takes the place of `strategy="ddp"`: `Fabric(strategy=DistoptStrategy("strategy.yaml"))`.

    Args:
        strategy: A preset's name, a path, a dict, a `Strategy`, or None for plain data parallel.
        process_group_backend, timeout, start_method: As for `DDPStrategy`.
    """

    def __init__(
        self,
        strategy: Source = None,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    ) -> None:
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method
        )
        _shared.require_release(lightning, _TESTED, self, "_backward_sync_control")
        self._backward_sync_control: Any = self
        self._strategy = Strategy(strategy)
        # Weak, since one Fabric may train many models in turn. Lists, since `spawn` pickles the strategy.
        self._modules: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[DistributedOptimizer]] = []

    @property
    def _live(self) -> list[DistributedOptimizer]:
        optimizers = (ref() for ref in self._optimizers)
        return [one for one in optimizers if one is not None and not engine_of(one).context.closed]

    def _serving(self, module: nn.Module) -> list[DistributedOptimizer]:
        params = set[Tensor](module.parameters())
        return [one for one in self._live if not params.isdisjoint(_shared.parameters(one))]

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        """What `fabric.no_backward_sync` calls."""
        return _shared.accumulating(self._serving(module) if enabled else [])

    def _place_if_sharded(self, module: nn.Module) -> bool:
        if sharded := _split.is_sharded(module, self._strategy):
            is_called = not isinstance(module, lightning.LightningModule)
            _split.place(module, self._strategy, self.root_device, "fabric.setup()", is_called)
        return sharded

    def module_to_device(self, module: nn.Module) -> None:
        if not self._place_if_sharded(module):
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        """The module stays plain: DDP's buckets would hold the whole gradient, whatever the strategy."""
        self._place_if_sharded(module)
        self._modules.append(weakref.ref(module))
        self._hold_if_idle(module, _shared.parameters(*self._live))
        return module

    def _hold_if_idle(self, module: nn.Module, served: Iterable[Tensor]) -> None:
        settings = self._foreseen().job.settings[0]
        _idle.hold(module, set(map(id, served)), self.world_size > 1, settings, _IF_IDLE)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        self._require_fit(self._foreseen())
        self._place_if_sharded(module)
        _shared.require_disjoint(module, optimizers, "passed to fabric.setup()")
        self._modules.append(weakref.ref(module))
        model = self._model_of(optimizers)
        self._hold_if_idle(module, model.parameters())  # The optimizers may all be for earlier modules.
        pairs = zip(optimizers, _shared.foreign(model, optimizers), strict=True)
        return module, [self._wrap(model, optimizer, others) for optimizer, others in pairs], scheduler

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """It takes only its own parameters, since another optimizer may follow for the rest."""
        self._require_fit(self._foreseen())
        model = self._model_of([optimizer])
        return self._wrap(
            model, optimizer, set[Tensor](model.parameters()) - set(_shared.parameters(optimizer))
        )

    def _foreseen(self) -> Chain:
        return Chain(_shared.foresee(self._strategy))

    def _require_fit(self, chain: Chain) -> None:
        if chain.job.having("optimizer"):
            raise chain.job.refusal(
                "optimizer", "Fabric sets up the optimizer that you pass to it. Remove this block."
            )
        accumulation = "step once in {steps} batches, with the others inside fabric.no_backward_sync(model)"
        _shared.require_fit(chain, accumulation, getattr(self.precision, "scaler", None) is not None)

    def _model_of(self, optimizers: list[Optimizer]) -> nn.Module:
        newest_first = (ref() for ref in reversed(self._modules))
        modules = [module for module in newest_first if module is not None]
        return _shared.model_of(optimizers, modules, "fabric.setup()")

    def _wrap(self, model: nn.Module, optimizer: Optimizer, others: set[Tensor]) -> DistributedOptimizer:
        """Collective. Gradients of the `others` are left to other optimizers."""
        with _shared.frozen(others), Caller.named("fabric.setup()"):
            wrapped = wrap(model, optimizer, self._strategy)
        self._optimizers.append(weakref.ref(wrapped))
        _idle.release({id(param) for param in model.parameters() if param not in others})
        if _shared.chain_of(wrapped).loss_scale():
            vars(self.precision)["scaler"] = None
            # Set on the instance, since Fabric forbids `loss.backward()` once `backward` is overridden.
            vars(self)["backward"] = self._scaled_backward
        return wrapped

    def _scaled_backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        optimizers = self._live
        if len(optimizers) > 1:
            raise _shared.chain_of(optimizers[0]).job.refusal(
                "precision.loss_scale",
                "each optimizer has a scale of its own, and fabric.backward() cannot tell which one is "
                "meant. Remove this key, and let Fabric(precision='16-mixed') scale the loss.",
            )
        if not optimizers:
            super().backward(tensor, module, *args, **kwargs)
            return
        self.precision.pre_backward(tensor, module)
        _shared.scaled_backward(optimizers[0], tensor, *args, **kwargs)
        self.precision.post_backward(tensor, module)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if norm_type != 2 or not isinstance(optimizer, DistributedOptimizer):
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        self.precision.unscale_gradients(optimizer)
        norm = optimizer.clip_grad_norm_(max_norm)
        if error_if_nonfinite and not torch.isfinite(norm):
            raise DistoptError(
                f"The norm of the gradients is {norm.item()}, so they cannot be clipped. If a loss scale or "
                "`skip_nonfinite` is there to skip such an update, pass error_if_nonfinite=False."
            )
        return norm

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Lightning would have the first rank gather a copy, which saving does not need."""
        return optimizer.state_dict()

    def _pairs(self, state: Mapping[str, Any], among: Iterable[str]) -> dict[str, tuple[str, Any]]:
        """Each of these modules' keys with each of its optimizers, by the key that names their folder."""
        pairs: dict[str, tuple[str, Any]] = {}
        for key in among:
            serving = self._serving(state[key])
            own = {name: (key, one) for name, one in state.items() if any(one is other for other in serving)}
            pairs |= own or {key: (key, None)}
        return pairs

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        """If a module's weights are sharded, `path` becomes a folder."""
        modules = {key: one for key, one in state.items() if isinstance(one, nn.Module)}
        sharded = [key for key, module in modules.items() if _split.is_sharded(module, self._strategy)]
        if self.is_global_zero:
            _split.clear_for(path, bool(sharded))
        if not sharded:
            super().save_checkpoint(path, state, storage_options, filter)
            return
        folder, pairs = self.broadcast(str(path)), self._pairs(state, sharded)
        if filtered := {*pairs, *sharded} & set(filter or ()):
            raise CheckpointError(
                f"`filter` cannot apply to {min(filtered)!r}, which is sharded. To leave out a frozen base, "
                "use distopt.save(frozen=False)."
            )
        for name, (key, optimizer) in pairs.items():
            _split.replace(f"{folder}/{name}", state[key], optimizer, self.is_global_zero)
        others = {key: value for key, value in state.items() if key not in (*pairs, *sharded)}
        others[_FOLDERS] = {name: key for name, (key, _) in pairs.items()}
        super().save_checkpoint(f"{folder}/{_split.OTHERS}", others, storage_options, filter)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None
    ) -> Any:
        if not as_path(path, "path").is_dir():
            return super().load_checkpoint(path, state, strict, weights_only)
        if not (isinstance(state, dict) and state):
            raise CheckpointError(f"{path} has sharded weights. Pass fabric.load() a dict of what to fill.")
        file = f"{path}/{_split.OTHERS}"
        folders = super().load_checkpoint(file, None, strict, weights_only)[_FOLDERS]
        of_modules = {key: name for name, key in folders.items() if key in state}
        pairs = self._pairs(state, sharded := list(of_modules))
        for name, (key, optimizer) in pairs.items():
            if name in folders:
                _split.load(f"{path}/{name}", state[key], optimizer, strict)
            elif optimizer is None or not strict:
                _split.load(f"{path}/{of_modules[key]}", state[key], None, strict)
            else:
                raise CheckpointError(
                    f"{path} was saved without {name!r}. Leave that out, or pass strict=False."
                )
        others = {key: value for key, value in state.items() if key not in (*pairs, *sharded)} | {
            _FOLDERS: None
        }
        left = super().load_checkpoint(file, others, strict, weights_only)
        state.update({key: value for key, value in others.items() if key != _FOLDERS})
        return left

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        if _split.is_sharded(module, self._strategy):
            _split.load_whole(module, state_dict, strict)
        else:
            super().load_module_state_dict(module, state_dict, strict)

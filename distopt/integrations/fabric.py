"""A strategy for Lightning Fabric: see `DistoptStrategy`."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Literal

import lightning
import torch
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from distopt.errors import DistoptError
from distopt.integrations import _idle, _shared
from distopt.meta import Chain
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import Source
from distopt.strategy import Strategy
from distopt.wrapping import wrap

__all__ = ["DistoptStrategy"]

_TESTED = ("2.6", "2.6.6")
_IF_IDLE = "Pass that to fabric.setup_optimizers(), or freeze these parameters with requires_grad_(False)."


class _SyncControl:
    """What `fabric.no_backward_sync` calls."""

    def __init__(self, serving: Callable[[nn.Module], list[DistributedOptimizer]]) -> None:
        self._serving = serving

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return _shared.accumulating(self._serving(module) if enabled else [])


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
        self._backward_sync_control: Any = _SyncControl(self._serving)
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

    def setup_module(self, module: nn.Module) -> Any:
        """The module stays plain: DDP's buckets would hold the whole gradient, whatever the strategy."""
        _shared.require_whole(module)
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
        model = _shared.model_of(optimizers, modules, "fabric.setup()")
        _shared.require_whole(model)
        return model

    def _wrap(self, model: nn.Module, optimizer: Optimizer, others: set[Tensor]) -> DistributedOptimizer:
        """Collective. Gradients of the `others` are left to other optimizers."""
        with _shared.frozen(others):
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

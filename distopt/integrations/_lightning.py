"""The parts of `TrainerStrategy` that stand alone: its refusals, and a safe place for Slurm's requeue."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from distopt.errors import StrategyError
from distopt.integrations import _shared
from distopt.meta import Chain, Job

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy


class Package:
    """What the strategy needs from `lightning.pytorch` or from `pytorch_lightning`."""

    def __init__(self, name: str) -> None:
        optimizers = import_module(f"{name}.core.optimizer")
        self._proxy, self._placeholder = optimizers.LightningOptimizer, optimizers._MockOptimizer
        self.slurm = import_module(f"{name}.plugins.environments").SLURMEnvironment
        self.signal_handlers = import_module(f"{name}.trainer.connectors.signal_connector")._HandlersCompose
        self.is_overridden = import_module(f"{name}.utilities.model_helpers").is_overridden

    def without_proxy(self, optimizer: Any) -> Optimizer:
        return optimizer.optimizer if isinstance(optimizer, self._proxy) else optimizer

    def is_placeholder(self, optimizer: Optimizer) -> bool:
        """Whether Lightning made it up because `configure_optimizers()` returned None."""
        return isinstance(optimizer, self._placeholder)


def require_optimizers_fit(
    package: Package, module: LightningModule, optimizers: Sequence[Optimizer], job: Job
) -> None:
    given = not package.is_placeholder(optimizers[0])
    if given and job.having("optimizer"):
        raise job.refusal(
            "optimizer",
            "configure_optimizers() returned one as well. Return None there, or remove the block.",
        )
    if not given and not job.having("optimizer"):
        raise StrategyError(
            "There is no optimizer. Return one from configure_optimizers(), "
            "or add an `optimizer` block to the strategy."
        )
    _shared.require_disjoint(module, optimizers, "that configure_optimizers() returned")


def require_fit(package: Package, trainer: Trainer, chain: Chain) -> None:
    """Refuse what Lightning and the strategy both ask for, and what one rules out for the other."""
    policy, module = chain.policy, trainer.lightning_module
    _shared.require_fit(chain, "set accumulate_grad_batches={steps}", trainer.scaler is not None)
    if trainer.gradient_clip_algorithm != "value":
        _shared.require_clipping_fits(chain, "gradient_clip_val", trainer.gradient_clip_val)
    elif trainer.gradient_clip_val and policy.schedule.fixed_in_backward:
        raise chain.job.refusal(
            "overlap",
            "the Trainer clips by value after backward, and with `into: backward` the update is made by "
            "then. Use `overlap: {into: auto}`, or move the limit to the strategy's `clip.max_value`.",
        )
    if chain.loss_scale() and (len(trainer.optimizers) > 1 or package.is_overridden("backward", module)):
        raise chain.job.refusal(
            "precision.loss_scale",
            "it has to start each backward, and so needs a single optimizer and Lightning's own "
            "backward(). Remove it, and let Trainer(precision='16-mixed') scale the loss.",
        )


class Requeue:
    """Holds back Slurm's requeue signal. Lightning would save wherever it finds each rank, even in a step."""

    def __init__(self, number: signal.Signals) -> None:
        self.number, self.received = number, False
        self.handler: Any = signal.signal(number, self._note)  # Lightning puts the first one back.

    @classmethod
    def install(cls, package: Package, environment: Any) -> Requeue | None:
        number = environment.requeue_signal if isinstance(environment, package.slurm) else None
        if number and isinstance(signal.getsignal(number), package.signal_handlers):
            return cls(number)
        return None

    def _note(self, *_: object) -> None:
        self.received = True

    def poll(self, strategy: DDPStrategy) -> None:
        """Collective. If any rank has had the signal, all handle it now."""
        if strategy.reduce_boolean_decision(self.received, all=False):
            self.handler(self.number, None)
            self.received = False

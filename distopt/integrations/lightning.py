"""A strategy for Lightning, which starts the ranks and runs the loop, while distopt does the job of DDP."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer, _MockOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from distopt.errors import CheckpointError, DistoptError, StrategyError
from distopt.integrations import _shared
from distopt.meta import Chain
from distopt.runtime.optimizer import DistributedOptimizer
from distopt.runtime.site import Disagreement, Site
from distopt.runtime.wrap import Source, wrap
from distopt.strategy import Strategy

__all__ = ["DistoptStrategy"]
_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")


class DistoptStrategy(DDPStrategy):
    """Takes the place of `strategy="ddp"`: `Trainer(strategy=DistoptStrategy("strategy.yaml"))`.

    Args:
        strategy: A path, a dict, a `Strategy`, or None for plain data parallel.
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
        self._strategy = Strategy(strategy)
        self._live: list[DistributedOptimizer] = []
        """The optimizers of the fit that is under way."""
        self._final_states: dict[Optimizer, dict[str, Any]] = {}
        """What those of the last fit left, for a checkpoint after it."""
        self._undo: contextlib.ExitStack | None = None

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _site(self) -> Site:
        return self._live[0]._pipeline.site

    def configure_ddp(self) -> None:
        """The module stays plain: DDP's buckets would hold the whole gradient, whatever the strategy."""

    def setup(self, trainer: Trainer) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fit will run with no optimizer")  # The strategy builds one.
            super().setup(trainer)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        module, plugin = trainer.lightning_module, self.precision_plugin
        _check_optimizers(module, self.optimizers, _shared.chain_of(self._strategy))
        self._final_states = {}
        self._undo = undo = contextlib.ExitStack()
        for optimizer, others in zip(self.optimizers, _foreign(module, self.optimizers), strict=True):
            given = None if isinstance(optimizer, _MockOptimizer) else optimizer
            with _frozen(others):
                self._live.append(wrap(module, given, self._strategy))
            undo.callback(self._live[-1].close)
        self.optimizers = list(self._live)
        _check_settings(trainer, self._site.chain)
        # Lightning clips and scales in the precision plugin, which is the user's choice and not a strategy's.
        vars(plugin)["clip_grad_by_norm"] = _clip_by_norm
        undo.callback(delattr, plugin, "clip_grad_by_norm")
        if self._site.policy.loss_scaled and trainer.scaler is not None:
            undo.callback(setattr, plugin, "scaler", trainer.scaler)
            vars(plugin)["scaler"] = None

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Around each micro-batch but the last. Stage 2 reduces them all, and so holds no whole gradient."""
        site = self._site
        stage_2 = any(each.sharded and each.sharded.stage == 2 for each in site.chain.job.settings)
        with contextlib.ExitStack() as stack:
            for optimizer in self._live if site.policy.early or not stage_2 else ():
                stack.enter_context(optimizer.no_sync())
            yield

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not (self._live and self._site.policy.loss_scaled):
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        module = self._trainer.lightning_module
        loss = self.precision_plugin.pre_backward(closure_loss, module)
        _shared.backward(self._live[0], loss, **dict(zip(_BACKWARD_ARGUMENTS, args, strict=False)), **kwargs)
        return self.precision_plugin.post_backward(loss, module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Collective. The whole state on the first rank, in torch.optim's layout."""
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if optimizer in self._final_states:
            return self._final_states[optimizer]
        if optimizer not in self._live:
            raise CheckpointError(
                "fit() ended in an exception, and the optimizer's state went with it. Save it earlier, with "
                "ModelCheckpoint(save_on_exception=True), or pass weights_only=True."
            )
        try:
            return super().optimizer_state(optimizer)
        except Disagreement:
            if not self._trainer.interrupted:
                raise
        # The exception was this rank's alone. Now the others have one too, and come here to save.
        return super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self._live, checkpoint["optimizer_states"], strict=False):
            # On resuming, the finetuning callbacks replace the list of groups with a longer one.
            groups, known = optimizer.param_groups, optimizer._pipeline.inventory.optimizers[0].param_groups
            optimizer.param_groups = known
            for group in groups[len(known) :]:
                optimizer.add_param_group(group)
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """Leave the model without hooks, so that it can be moved, or trained by somebody else."""
        optimizers, self.optimizers = self.optimizers, []  # Lightning would move their state.
        try:
            self._finish()
        finally:
            super().teardown()
            self.optimizers = optimizers

    def _finish(self) -> None:
        undo, self._undo = self._undo, None
        if undo is None:
            return
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_live", [])
            if self._trainer.interrupted:
                # The ranks may be out of step, and the first exception is the one to show.
                with contextlib.suppress(DistoptError):
                    undo.close()
                return
            stack.push(undo)
            for optimizer in self._live:
                if self._site.chain.job.having("local_sgd"):
                    optimizer.zero_grad()
                    optimizer.flush()
                self._final_states[optimizer] = self.optimizer_state(optimizer)


def _params(optimizer: Optimizer) -> set[Tensor]:
    return {param for group in optimizer.param_groups for param in group["params"]}


def _foreign(module: LightningModule, optimizers: Sequence[Optimizer]) -> list[set[Tensor]]:
    """For each optimizer, the parameters that another one averages. The first takes those of none."""
    others = [_params(optimizer) for optimizer in optimizers[1:]]
    return [set().union(*others), *(set[Tensor](module.parameters()) - params for params in others)]


@contextlib.contextmanager
def _frozen(params: set[Tensor]) -> Iterator[None]:
    """`wrap` leaves alone what is frozen and outside its optimizer."""
    with contextlib.ExitStack() as stack:
        for param in params:
            stack.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_(False)
        yield


def _clip_by_norm(optimizer: DistributedOptimizer, clip_val: float) -> None:
    optimizer.clip_grad_norm_(clip_val)


def _check_optimizers(module: LightningModule, optimizers: Sequence[Optimizer], chain: Chain) -> None:
    given = not isinstance(optimizers[0], _MockOptimizer)
    if given and chain.job.having("optimizer"):
        raise chain.job.refusal(
            "optimizer",
            "configure_optimizers() returned one as well. Return None there, or remove the block.",
        )
    if not given and not chain.job.having("optimizer"):
        raise StrategyError(
            "There is no optimizer. Return one from configure_optimizers(), "
            "or add an `optimizer` block to the strategy."
        )
    if getattr(module, "_ddp_params_and_buffers_to_ignore", None):
        raise StrategyError(
            "The module tells DDP to ignore some of its tensors, but DistoptStrategy uses no DDP, and keeps "
            "all of them equal on all ranks. Remove that list, or use Lightning's DDPStrategy."
        )
    owned = [_params(optimizer) for optimizer in optimizers]
    for name, param in module.named_parameters():
        if sum(param in params for params in owned) > 1:
            raise StrategyError(
                f"{name} is in several of the optimizers that configure_optimizers() returned. "
                "Give each parameter to one."
            )


def _check_settings(trainer: Trainer, chain: Chain) -> None:
    """Refuse what Lightning and the strategy both ask for, and what one rules out for the other."""
    job, policy, module = chain.job, chain.policy, trainer.lightning_module
    if job.having("accumulate"):
        raise job.refusal(
            "accumulate",
            "Lightning counts the micro-batches itself, for its schedulers and checkpoints. "
            "Remove the block, and pass Trainer(accumulate_grad_batches=...).",
        )
    if trainer.gradient_clip_val:
        setting = f"Trainer(gradient_clip_val={trainer.gradient_clip_val})"
        if job.having("clip"):
            raise job.refusal("clip", f"{setting} clips as well. Remove one of the two.")
        if trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE and policy.consumers:
            raise StrategyError(
                f"Clipping by value reads `.grad`, which is consumed by {' and '.join(policy.consumers)}. "
                "Clip by norm, or use `sharded.stage: 1` without `overlap`."
            )
        if policy.early:
            raise job.refusal(
                "overlap",
                f"the update is made during backward, before {setting} could clip. "
                "Use `overlap: {into: forward}`.",
            )
    if policy.loss_scaled:
        if len(trainer.optimizers) > 1 or is_overridden("backward", module):
            raise job.refusal(
                "precision.loss_scale",
                "it has to start each backward, and so needs a single optimizer and Lightning's own "
                "backward(). Remove it, and let Trainer(precision='16-mixed') scale the loss.",
            )
    elif trainer.scaler is not None and policy.consumers:
        raise StrategyError(
            f"Lightning's GradScaler reads `.grad`, which is consumed by {' and '.join(policy.consumers)}. "
            "Add `precision: {loss_scale: dynamic}` to the strategy, which then takes the scaler's place, "
            "or use Trainer(precision='bf16-mixed')."
        )

"""The strategy for Lightning's Trainer, which starts the ranks and runs the loop, while distopt replaces DDP.

`lightning.pytorch` and `pytorch_lightning` have the same code but separate classes, and a user may have
only one of them. So this module imports neither.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from distopt.errors import CheckpointError, DistoptError
from distopt.integrations import _lightning, _shared
from distopt.meta import Job
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import Disagreement, Op, Source
from distopt.strategy import Strategy
from distopt.wrapping import wrap

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object


class TrainerStrategy(DDPStrategy):
    """A mixin that goes before one package's `DDPStrategy` among the bases."""

    _package: ClassVar[_lightning.Package]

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
        self._requeue: _lightning.Requeue | None = None

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _loss_scaled(self) -> bool:
        return bool(self._live) and _shared.chain_of(self._live[0]).loss_scale() is not None

    def configure_ddp(self) -> None:
        """The module stays plain: DDP's buckets would hold the whole gradient, whatever the strategy."""

    def setup(self, trainer: Trainer) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fit will run with no optimizer")  # The strategy builds one.
            super().setup(trainer)
        if trainer.state.fn != "fit":
            return
        self._final_states = {}
        self._undo = undo = contextlib.ExitStack()
        self._wrap_new_optimizers()
        plugin = self.precision_plugin
        # Lightning clips and scales in the precision plugin, which is the user's choice and not a strategy's.
        vars(plugin)["clip_grad_by_norm"] = _clip_by_norm
        undo.callback(delattr, plugin, "clip_grad_by_norm")
        if self._loss_scaled and trainer.scaler is not None:
            undo.callback(setattr, plugin, "scaler", trainer.scaler)
            vars(plugin)["scaler"] = None

    def _wrap_new_optimizers(self) -> None:
        """Collective if there are any: at the start of a fit, and after a callback has replaced them."""
        optimizers = list(map(self._package.without_proxy, self.optimizers))
        if optimizers == self._live or self._undo is None:
            return
        module = self._trainer.lightning_module
        job = Job(_shared.foresee(self._strategy))
        _lightning.require_optimizers_fit(self._package, module, optimizers, job)
        for optimizer in self._live:
            if optimizer not in optimizers:
                optimizer.close()
        kept, self._live = self._live, []
        for given, others in zip(optimizers, _shared.foreign(module, optimizers), strict=True):
            if isinstance(given, DistributedOptimizer) and given in kept:
                self._live.append(given)
                continue
            with _shared.frozen(others):
                _shared.require_whole(module)
                wrapped = wrap(module, None if self._package.is_placeholder(given) else given, self._strategy)
            self._live.append(wrapped)
            self._undo.callback(wrapped.close)
        self.optimizers = list(self._live)
        _lightning.require_fit(self._package, self._trainer, _shared.chain_of(self._live[0]))

    def on_train_start(self) -> None:
        self._requeue = self._requeue or _lightning.Requeue.install(self._package, self.cluster_environment)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._wrap_new_optimizers()
        if self._requeue is not None:
            self._requeue.poll(self)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with _shared.accumulating(self._live):
            yield

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not self._loss_scaled:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        module = self._trainer.lightning_module
        loss = self.precision_plugin.pre_backward(closure_loss, module)
        _shared.scaled_backward(self._live[0], loss, *args, **kwargs)
        return self.precision_plugin.post_backward(loss, module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The whole state, in torch.optim's layout. It is fetched by the rank that saves it."""
        optimizer = self._package.without_proxy(optimizer)
        if optimizer in self._final_states:
            return self._final_states[optimizer]
        if isinstance(optimizer, DistributedOptimizer) and optimizer not in self._live:
            raise CheckpointError(
                "fit() ended in an exception, and the optimizer's state went with it. Save it earlier, with "
                "ModelCheckpoint(save_on_exception=True), or pass weights_only=True."
            )
        if self._trainer.interrupted and isinstance(optimizer, DistributedOptimizer):
            # If only this rank has an exception, the first meeting gives the others one, and they save too.
            with contextlib.suppress(Disagreement):
                return self._saved_together(optimizer)
            return self._saved_together(optimizer)
        return optimizer.state_dict()

    @staticmethod
    def _saved_together(optimizer: DistributedOptimizer) -> dict[str, Any]:
        with engine_of(optimizer).collective(Op.SAVE):
            pass
        optimizer.consolidate_state_dict()  # The other ranks are about to end with an exception.
        return optimizer.state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._wrap_new_optimizers()
        for optimizer, state in zip(self._live, checkpoint["optimizer_states"], strict=False):
            # On resuming, the finetuning callbacks replace the list of groups with a longer one.
            groups, known = optimizer.param_groups, engine_of(optimizer).inventory.optimizers[0].param_groups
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
        undo, self._undo, self._requeue = self._undo, None, None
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
                self._final_states[optimizer] = self.optimizer_state(optimizer)


def _clip_by_norm(optimizer: DistributedOptimizer, clip_val: float) -> None:
    optimizer.clip_grad_norm_(clip_val)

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

from distopt.checkpoint.names import engines_of
from distopt.checkpoint.places import as_path
from distopt.errors import Caller, CheckpointError, DistoptError
from distopt.integrations import _lightning, _shared, _split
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
        self._folder: str | None = None
        """Of the checkpoint that is being loaded, if that is in parts."""

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _loss_scaled(self) -> bool:
        return bool(self._live) and _shared.chain_of(self._live[0]).loss_scale() is not None

    @property
    def _is_sharded(self) -> bool:
        return self.lightning_module is not None and _split.is_sharded(self.lightning_module, self._strategy)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return self._is_sharded

    def model_to_device(self) -> None:
        if self._is_sharded:  # Lightning calls training_step(), so only the module's parts have a forward.
            _split.place(
                self._trainer.lightning_module,
                self._strategy,
                self.root_device,
                "trainer.fit()",
                is_called=False,
            )
        else:
            super().model_to_device()

    def configure_ddp(self) -> None:
        """The module stays plain: DDP's buckets would hold the whole gradient, whatever the strategy."""

    def setup(self, trainer: Trainer) -> None:
        if (
            trainer.state.fn != "fit" and self._is_sharded
        ):  # DDPStrategy would broadcast the first rank's shards.
            assert self.accelerator is not None
            self.accelerator.setup(trainer)
            self.precision_plugin.convert_module(trainer.lightning_module)
            self.model_to_device()
            self.setup_precision_plugin()
            return
        if trainer.state.fn == "fit" and self._is_sharded:
            self._finish()
            for earlier in engines_of(trainer.lightning_module):  # Another Trainer has left it open.
                earlier.close()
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
            with _shared.frozen(others), Caller.named("trainer.fit()"):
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
        if self._is_sharded and not self._trainer.interrupted:
            return {}  # `save_checkpoint` writes it in parts.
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

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {} if self._is_sharded else super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """If the weights are sharded, `filepath` becomes a folder."""
        is_sharded = self._is_sharded
        if self.is_global_zero:
            _split.clear_for(filepath, is_sharded)
        if not is_sharded:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        folder, module = self.broadcast(str(filepath)), self._trainer.lightning_module
        states = zip(self._live, checkpoint.get("optimizer_states", ()), strict=False)
        in_parts: list[Any] = [optimizer for optimizer, state in states if not state]
        for number, optimizer in enumerate(in_parts or [None]):
            _split.replace(f"{folder}/{number}", module, optimizer, self.is_global_zero)
        super().save_checkpoint(checkpoint, f"{folder}/{_split.OTHERS}", storage_options)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        others = as_path(checkpoint_path, "ckpt_path") / _split.OTHERS
        self._folder = str(checkpoint_path) if others.parent.is_dir() else None
        return super().load_checkpoint(str(others) if self._folder else checkpoint_path, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self._trainer.lightning_module
        if self._folder is not None:
            _split.load(f"{self._folder}/0", module, strict=strict)
        elif self._is_sharded:
            _split.load_whole(module, checkpoint["state_dict"], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._wrap_new_optimizers()
        for number, (optimizer, state) in enumerate(
            zip(self._live, checkpoint["optimizer_states"], strict=False)
        ):
            # On resuming, the finetuning callbacks replace the list of groups with a longer one.
            first, *others = engine_of(optimizer).inventory.optimizers
            if not others:
                groups, optimizer.param_groups = optimizer.param_groups, first.param_groups
                for group in groups[len(first.param_groups) :]:
                    optimizer.add_param_group(group)
            if state:
                optimizer.load_state_dict(state)
            else:
                _split.load(f"{self._folder}/{number}", self._trainer.lightning_module, optimizer)

    def teardown(self) -> None:
        """Leave the model without hooks, so that it can be moved, or trained by somebody else."""
        optimizers, self.optimizers = self.optimizers, []  # Lightning would move their state.
        own = vars(self.lightning_module) if self._is_sharded else {}
        own["cpu"] = lambda: None  # FSDP cannot follow a move, so shards stay where they are.
        try:
            # Sharded weights keep their optimizer until the next fit, so that it can be saved in parts.
            if self._trainer.interrupted or not self._is_sharded:
                self._finish()
        finally:
            super().teardown()
            del own["cpu"]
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
            for optimizer in () if self._is_sharded else self._live:
                self._final_states[optimizer] = optimizer.state_dict()


def _clip_by_norm(optimizer: DistributedOptimizer, clip_val: float) -> None:
    optimizer.clip_grad_norm_(clip_val)

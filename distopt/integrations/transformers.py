"""Hugging Face's Trainer with a strategy in place of DDP: see `DistoptTrainer`."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from distopt.errors import StrategyError
from distopt.integrations import _huggingface, _shared, _split
from distopt.integrations.accelerate import DistoptAccelerator
from distopt.meta import Chain, Job
from distopt.optimizer_block import build_optimizers
from distopt.runtime import Source, layout, plain_name
from distopt.strategy import Strategy
from distopt.strategy.resolution import overridden
from distopt.strategy.schema import OPTIMIZER_OPTIONS

__all__ = ["DistoptTrainer"]

_TESTED = ("4.57.1", "5.27.1")
# No callback can take the place of the private ones: they place the model, and read and write its files.
_OVERRIDDEN = (
    "create_accelerator_and_postprocess",
    "create_optimizer",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_best_model",
    "_load_from_checkpoint",
    "_move_model_to_device",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
)

_WEIGHTS = ("*.safetensors", "*.index.json", "pytorch_model*.bin")


def _load_adapter(model: Any, folder: str) -> None:
    """PEFT's files have the names of its parameters without the adapter's."""
    from peft import load_peft_weights

    saved, own = load_peft_weights(folder, device="cpu"), model.active_adapters[0]
    names = {
        re.sub(rf"(\.modules_to_save)?\.{re.escape(own)}\b", "", name): name for name in model.state_dict()
    }
    _split.load_whole(model, {names[name]: value for name, value in saved.items()}, strict=False)


class DistoptTrainer(transformers.Trainer):
    """A `Trainer` that runs on a `DistoptAccelerator`. For another subclass, list this one first as a base.

    Args:
        strategy: A preset's name, a path, a dict, a `Strategy`, or None for plain data parallel. All other
            arguments are those of `transformers.Trainer`.

    Raises:
        StrategyError: If the strategy and the training arguments contradict each other.
        DistoptError: If the installed transformers or accelerate is not supported.
    """

    accelerator: DistoptAccelerator
    model: Any
    _checkpointing = False

    def __init__(self, *args: Any, strategy: Source = None, **kwargs: Any) -> None:
        _shared.require_release(transformers, _TESTED, transformers.Trainer, *_OVERRIDDEN)
        self._strategy = Strategy(strategy)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _huggingface.require_no_other_engine(vars(self.args))
        super().create_accelerator_and_postprocess()
        strategy = self._strategy
        if (
            Chain(_shared.foresee(strategy)).policy.schedule.fixed_in_backward
            and "monitor" not in strategy.to_dict()
        ):
            strategy = overridden(strategy, {"monitor": True})  # For the `grad_norm` in the log.
        if self.args.ddp_broadcast_buffers is False:  # Older Trainers tell Accelerate only in train().
            strategy = overridden(strategy, {"sync_buffers": False})
        self._job = Job(_shared.foresee(strategy))
        if self._builds_muon():
            strategy = overridden(strategy, {"optimizer": False})
        DistoptAccelerator._take_over(self.accelerator, strategy)
        self._require_fit()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """A model that is to be sharded waits where it is, unless it has yet to be filled."""
        if not self.accelerator._is_sharded(model):
            super()._move_model_to_device(model, device)
        elif any(gather_object([any(param.is_meta for param in model.parameters())])):
            _split.place(model, self.accelerator._strategy, device, "DistoptTrainer()")

    def _builds_muon(self) -> bool:
        """TrainingArguments has the other optimizers."""
        block = self._job.settings[0].optimizer
        return block is not None and block.name == "muon"

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        layout.is_split(self.model)  # After an evaluation, FSDP may be showing weights that it has gathered.
        if not self._builds_muon():
            return super().create_optimizer(*args, **kwargs)
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            self.optimizer = self._muon = self._build_muon()
        if self.optimizer is None or self.optimizer is not getattr(self, "_muon", None):
            raise self._job.refusal(
                "optimizer", "the Trainer was given an optimizer as well. Remove one of the two."
            )
        return self.optimizer

    def _build_muon(self) -> Any:
        """What the block leaves out comes from the training arguments. Those spare gains and biases."""
        args, block = self.args, self._job.settings[0].optimizer
        model = self.model
        shared = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
        of_adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        defaults = {name: shared | (of_adam if name.startswith("adam") else {}) for name in OPTIMIZER_OPTIONS}
        optimizers = build_optimizers(block, model, self._job, defaults)
        if len(optimizers) > 1 and not (
            block.rest and (block.rest.weight_decay is not None or block.rest.groups)
        ):
            decaying = {model.get_parameter(name) for name in self.get_decay_parameter_names(model)}
            members = optimizers[1].param_groups[0]["params"]
            spared, members[:] = (
                [p for p in members if p not in decaying],
                [p for p in members if p in decaying],
            )
            optimizers[1].add_param_group({"params": spared, "weight_decay": 0.0})
        self.accelerator._seen[model] = None
        return self.accelerator.prepare_optimizer(optimizers)

    def _require_fit(self) -> None:
        args, chain = self.args, self.accelerator._chain
        if args.n_gpu > 1:
            raise StrategyError(
                f"This process sees {args.n_gpu} GPUs, so the Trainer would use nn.DataParallel. "
                "Start one process per GPU, with torchrun or `accelerate launch`."
            )
        if "lomo" in args.optim or "layerwise" in args.optim:
            raise StrategyError(
                "The `optim` of TrainingArguments updates from hooks of its own, before gradients are "
                "averaged. Choose another; `overlap: true` updates during backward too."
            )
        if (args.bf16_full_eval or args.fp16_full_eval) and _split.asks_for_it(self._strategy):
            raise StrategyError(
                "bf16_full_eval and fp16_full_eval cast the model, which FSDP cannot follow. Set `bf16` or "
                "`fp16` in their place."
            )
        _shared.require_clipping_fits(chain, "max_grad_norm", args.max_grad_norm)
        saves_on_signal = getattr(args, "enable_jit_checkpoint", False)  # New in transformers 5.
        if saves_on_signal and chain.policy.schedule.fixed_in_backward:
            raise chain.job.refusal(
                "overlap",
                "with enable_jit_checkpoint, the Trainer may save between backward and step(), when `into: "
                "backward` has made half of the update. Use `overlap: {into: auto}`, or save_steps.",
            )

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and isinstance(optimizer or self.optimizer, list):
            raise StrategyError(
                f"transformers {transformers.__version__} builds the scheduler before a list of optimizers "
                "has become one optimizer. Pass a single optimizer, or upgrade transformers."
            )
        return super().create_scheduler(num_training_steps, optimizer)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        self.accelerator._synchronize()
        return output

    # Sharded weights. Their checkpoints are distopt's own, in a folder inside the Trainer's.

    @property
    def _has_adapters(self) -> bool:
        return hasattr(self.model, "peft_config")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the Trainer's. If the weights are sharded, call it on every rank."""
        args, folder = self.args, Path(output_dir or self.args.output_dir or ".")
        is_split = layout.is_split(self.model)
        if self._checkpointing and args.should_save:  # An earlier run may have used this folder.
            if args.save_only_model or not is_split:
                _split.remove_parts(folder)
            if is_split:
                _split.remove(
                    *(path for pattern in (*_WEIGHTS, OPTIMIZER_NAME) for path in folder.glob(pattern))
                )
        if not is_split:
            super().save_model(output_dir, _internal_call)
            return
        saves = args.should_save or getattr(self, "is_distributed_loading_by_transformers", False)
        if self._has_adapters:
            adapters = _split.gathered(self.model, saves, self._is_of_an_adapter())
            if saves:
                self._save(str(folder), state_dict=adapters)
        else:
            with tempfile.TemporaryDirectory() as others:
                if saves:
                    self._save(others, state_dict={})
                if args.should_save:
                    shutil.copytree(
                        others, folder, ignore=shutil.ignore_patterns(*_WEIGHTS), dirs_exist_ok=True
                    )
            if not self._checkpointing or args.save_only_model or args.push_to_hub:
                _split.save(folder, self.model, None)
        if args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def _is_of_an_adapter(self) -> Callable[[str], bool]:
        """PEFT also saves embeddings, if it finds that they were resized."""
        ends = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        tables = {param for end in ends if end is not None for param in end.parameters()}
        named = self.model.named_parameters(remove_duplicate=False)
        wanted = {plain_name(name) for name, one in named if one.requires_grad or one in tables}
        return lambda name: name in wanted or not self.model.peft_config.keys().isdisjoint(name.split("."))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._checkpointing = True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._checkpointing = False

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not layout.is_split(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler
        _split.save(output_dir, self.model, optimizer.optimizer, frozen=not self._has_adapters)
        if self.args.should_save:
            torch.save(scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_weights(self, folder: str) -> None:
        if self._has_adapters and not _split.holds(folder):
            _load_adapter(self.model, folder)
        else:
            _split.load(folder, self.model)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if _split.holds(resume_from_checkpoint):
            return  # The weights come with the optimizer's state.
        if layout.is_split(self.model):
            self._load_weights(resume_from_checkpoint)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if _split.holds(best := str(self.state.best_model_checkpoint)) or layout.is_split(self.model):
            self._load_weights(best)
        else:
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The Trainer would put the whole state on every device, which may have room for its shard only."""
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler
        if checkpoint and _split.holds(checkpoint):
            _split.load(checkpoint, self.model, optimizer.optimizer)
            scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
            return
        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)] if checkpoint else []
        if not files or not all(file.is_file() for file in files):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        optimizer.load_state_dict(torch.load(files[0], map_location="cpu", weights_only=True, mmap=True))
        scheduler.load_state_dict(torch.load(files[1], weights_only=True))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # `precision.loss_scale` has replaced it.
            super()._load_scaler(checkpoint)

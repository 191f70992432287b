"""The settings of Accelerate and of the Trainer that a strategy cannot run with, and what to do instead."""

import os
from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator, DDPCommunicationHookType, DistributedType  # type: ignore[import-untyped]

from distopt.errors import StrategyError
from distopt.integrations import _shared
from distopt.meta import Chain

_ENGINES = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "megatron_lm": "Megatron-LM"}


def _other_engine(name: str) -> StrategyError:
    return StrategyError(
        f"{name} is on, and distopt cannot share the gradients and the optimizer with it. Turn it off, in "
        "the arguments and in `accelerate config`. The strategy `fast` shards the optimizer, and `zero3` "
        "the weights too."
    )


def require_no_other_engine(arguments: Mapping[str, Any]) -> None:
    """To be called before Accelerate sees a plugin, since it then turns that on for the whole process."""
    for key, name in _ENGINES.items():
        given = any(arguments.get(key + suffix) for suffix in ("", "_plugin", "_plugins"))
        if given or os.environ.get(f"ACCELERATE_USE_{key.upper()}", "").lower() == "true":
            raise _other_engine(name)
    if (parallelism := arguments.get("parallelism_config")) and parallelism.non_data_parallel_size > 1:
        raise _other_engine("Tensor, context or sequence parallelism")


def require_data_parallel(accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type
    if kind != DistributedType.NO and not kind.value.startswith("MULTI_"):
        raise _other_engine(kind.value)
    parallelism = accelerator.parallelism_config
    if parallelism and parallelism.total_size > parallelism.dp_replicate_size:
        raise _other_engine("A `parallelism_config` that splits the model")
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) > accelerator.num_processes:
        raise StrategyError(
            f"{launched} ranks were started, but Accelerate runs each by itself, on all the data. On CPUs, "
            "pass cpu=True to the accelerator, or use_cpu=True to TrainingArguments."
        )
    if accelerator.ddp_handler and accelerator.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
        raise StrategyError(
            "There is no DDP to take the `comm_hook` of DistributedDataParallelKwargs. Remove it; to send "
            "narrow gradients, use the strategy's `precision.reduce_dtype`."
        )


def require_fit(accelerator: Accelerator, chain: Chain) -> None:
    job, policy = chain.job, chain.policy
    if block := job.settings[0].optimizer:
        raise job.refusal(
            "optimizer",
            f"the framework has an optimizer of its own. Remove this block, and choose {block.name} and its "
            "options in TrainingArguments, or in the optimizer that you pass to prepare().",
        )
    _shared.require_fit(chain, "set gradient_accumulation_steps={steps}", accelerator.scaler is not None)
    if chain.loss_scale() and accelerator.scaler_handler is not None:
        raise job.refusal(
            "precision.loss_scale",
            "this replaces the GradScaler, so GradScalerKwargs would do nothing. Move its options here.",
        )
    if policy.schedule.fixed_in_backward and accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
        raise job.refusal(
            "overlap",
            "with `sync_each_batch`, the first micro-batch's backward would make the update. Turn that off, "
            "or use `overlap: {into: forward}`.",
        )

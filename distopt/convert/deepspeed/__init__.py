"""DeepSpeed's JSON config, as version 0.20 reads it. gpt-neox and Accelerate build on this."""

from typing import Any

from distopt.convert import blocks
from distopt.convert.deepspeed import gradients, optimizer, precision, zero
from distopt.convert.deepspeed.gradients import MICRO, TOTAL
from distopt.convert.deepspeed.zero import ZERO
from distopt.convert.draft import Draft, Kind

NAME = "DeepSpeed config"
MARKS = f"{ZERO} or {MICRO}"
CLIPS_BY_DEFAULT = (
    "DeepSpeed 0.20 then clips at 1.0, and so does this strategy. Earlier versions did not clip: for "
    "those, remove `clip`."
)

_DEGREES = ("tensor_parallel.autotp_size", "sequence_parallel_size")


def _in_zero(keys: str) -> str:
    return " ".join(f"{ZERO}.{key}" for key in keys.split())


REMARKS = {
    (
        Kind.SCRIPT,
        f"{blocks.SCHEDULE} The classes in deepspeed.runtime.lr_schedules take these params. Some of them, "
        "such as warmup_max_lr, replace the optimizer's lr.",
    ): "scheduler",
    (Kind.SCRIPT, blocks.RECOMPUTE): "activation_checkpointing",
    (Kind.SCRIPT, "Your DataLoader decides this."): "dataloader_drop_last",
    (Kind.LOST, blocks.WHOLE_MODEL): "pipeline tensor_parallel expert_parallel",
    (Kind.LOST, "distopt does not choose batch sizes or stages."): "autotuning elasticity",
    (Kind.LOST, "distopt does not log or profile."): (
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler "
        "comms_logger tensorboard wandb comet csv_monitor"
    ),
    (Kind.LOST, "Checkpoints are written by distopt.save(), and load on any number of ranks."): (
        "checkpoint " + _in_zero("elastic_checkpoint load_from_fp32_weights")
    ),
    (
        Kind.NEEDLESS,
        "Gradients are always reduced while backward runs. distopt's `overlap` is another thing: it moves "
        "the update.",
    ): _in_zero("overlap_comm"),
    (Kind.NEEDLESS, "This tunes how DeepSpeed moves or sums tensors, which distopt decides by itself."): (
        "prescale_gradients gradient_predivide_factor disable_allgather "
        + _in_zero(
            "contiguous_gradients reduce_scatter reduce_bucket_size allgather_* round_robin_gradients "
            "use_multi_rank_bucket_allreduce sub_group_size *.pin_memory cpu_offload_use_pin_memory"
        )
    ),
    (Kind.NEEDLESS, zero.STAGE_3_ONLY): _in_zero("stage3_* zero_hpz_partition_size"),
    (Kind.NEEDLESS, "distopt allows this without being told."): (
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer sparse_gradients "
        + _in_zero("ignore_unused_parameters")
    ),
}


def recognises(config: dict[str, Any]) -> bool:
    """Other trainers have keys such as `optimizer` and `bf16` too, but not with these inside."""
    inside = {key: set(value) for key, value in config.items() if isinstance(value, dict)}
    return (
        ZERO in config
        or MICRO in config
        or {TOTAL, "gradient_clipping"} <= config.keys()
        or inside.get("optimizer") in ({"type"}, {"type", "params"})
        or any("enabled" in inside.get(key, ()) for key in ("fp16", "bf16", "bfloat16"))
    )


def translate(draft: Draft) -> None:
    optimizer.translate(draft)
    translate_engine(draft, None, CLIPS_BY_DEFAULT)


def translate_engine(
    draft: Draft,
    dtype_key: str | None,
    default_clipping: str,
    default_stage: int = 0,
    degrees: tuple[str, ...] = (),
) -> None:
    """All but the optimizer. A trainer around DeepSpeed may name the model's dtype under `dtype_key`."""
    gradients.accumulation(draft, (*degrees, *_DEGREES))
    gradients.clipping(draft, default_clipping)
    stage = zero.sharding(draft, default_stage)
    dtype = precision.translate(draft, dtype_key)
    blocks.note_averaging(draft, "gradient_allreduce_op", "mean")
    zero.buckets(draft, dtype)
    zero.offload(draft)
    zero.quantization(draft, stage)

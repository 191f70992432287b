"""The file that `accelerate config` writes for `accelerate launch`, as version 1.16 reads it."""

from typing import Any

from distopt.convert import blocks, deepspeed, fsdp
from distopt.convert.deepspeed import optimizer, zero
from distopt.convert.deepspeed.precision import named_dtype
from distopt.convert.draft import Draft, Kind, as_count
from distopt.fields.values import as_whole, as_word, is_off, show

NAME = "Accelerate config"
MARKS = "distributed_type"

_TYPE, _DTYPE, _FILE = "distributed_type", "mixed_precision", "deepspeed_config.deepspeed_config_file"
# DeepSpeed's keys, and what they are called under `deepspeed_config`.
_INLINE = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_optimizer": "offload_optimizer_device",
    "zero_optimization.offload_param": "offload_param_device",
}
_SIZE = "parallelism_config.parallelism_config_{}_size"
_DEGREES = tuple(_SIZE.format(kind) for kind in ("tp", "cp", "sp"))

REMARKS = deepspeed.REMARKS | fsdp.REMARKS
REMARKS |= {
    (Kind.SCRIPT, "Use torch.compile on the model."): "dynamo_config dynamo_backend",
    (Kind.NEEDLESS, "This follows from the number of ranks."): _SIZE.format("dp_*"),
    (Kind.NEEDLESS, "This tunes a way to split the model."): "parallelism_config.*_[cs]p_*",
    (Kind.NEEDLESS, "Accelerate uses this only with mixed_precision: fp8."): "fp8_config",
    (Kind.NEEDLESS, "distopt loads and saves sharded weights by itself."): "deepspeed_config.zero3_*",
    (Kind.NEEDLESS, "This says how to start the ranks, which is still up to your launcher."): (
        "compute_environment num_processes num_machines machine_rank gpu_ids main_* rdzv_* same_network "
        "use_cpu debug enable_cpu_affinity downcast_bf16 tpu_* command* mpirun_config "
        "deepspeed_config.deepspeed_hostfile deepspeed_config.*_launcher deepspeed_config.*_filter"
    ),
}


def recognises(config: dict[str, Any]) -> bool:
    return _TYPE in config or "compute_environment" in config


def translate(draft: Draft) -> None:
    if not draft.gives(_TYPE):
        raise draft.error(_TYPE, "Accelerate needs this key. Add it, as in distributed_type: DEEPSPEED.")
    kind = draft.get(_TYPE, _as_type, "")
    if draft.world_size is None and (ranks := draft.get("num_processes", _as_ranks, None)):
        draft.world_size = ranks
    for user in ("deepspeed", "fsdp", "megatron_lm"):
        if kind != user:
            text = f"Accelerate uses this only under distributed_type: {user.upper()}."
            draft.note_if_given(Kind.NEEDLESS, f"{user}_config", text)
    if kind in ("deepspeed", "fsdp"):
        draft.note(Kind.NEEDLESS, _TYPE, "distopt takes its place. Launch with MULTI_GPU or torchrun.")
    else:
        draft.note(Kind.NEEDLESS, _TYPE, "distopt averages the gradients of however many ranks you start.")
    if kind == "deepspeed":
        _deepspeed(draft)
    else:
        _torch(draft, is_fsdp=kind == "fsdp")
    blocks.point_to_huggingface(draft, _TYPE)


def _torch(draft: Draft, is_fsdp: bool) -> None:
    if is_fsdp:
        _fsdp(draft)
    _old_fp16_switch(draft)
    if dtype := named_dtype(draft, _DTYPE):
        blocks.mixed_precision(draft, dtype, _DTYPE, is_fsdp)
    blocks.accumulate(draft, "gradient_accumulation_steps")
    blocks.note_model_parallelism(draft, *_DEGREES)


def _old_fp16_switch(draft: Draft) -> None:
    """Early files have this in place of `mixed_precision`. It must not be taken for DeepSpeed's block."""
    node = draft.node("fp16")
    if node is not None and not isinstance(node.value, dict):
        if not draft.gives(_DTYPE):
            draft.alias(_DTYPE, "fp16")
        draft.alias("fp16", "deepspeed_config.fp16")


def _as_type(value: Any) -> str:
    kind = "no" if value is False else str(as_word(value))
    if kind not in ("no", "deepspeed", "fsdp") and not kind.startswith("multi_"):
        raise ValueError(
            f"{show(value)} is not converted. Use DEEPSPEED, FSDP, MULTI_GPU, MULTI_CPU or 'NO'."
        )
    return kind


def _as_ranks(value: Any) -> int | None:
    """A template, or -1, leaves the number to the command line."""
    try:
        return as_whole(value) if as_whole(value) > 0 else None
    except ValueError:
        return None


def _deepspeed(draft: Draft) -> None:
    if is_off(draft.get(_FILE, str, None)):
        for key, name in _INLINE.items():
            draft.alias(key, f"deepspeed_config.{name}")
        _old_fp16_switch(draft)
        clips = "Accelerate then clips at 1.0, or at the Trainer's max_grad_norm. This strategy clips at 1.0."
        deepspeed.translate_engine(draft, _DTYPE, clips, default_stage=2, degrees=_DEGREES)
        if not draft.gives(key := f"{zero.ZERO}.stage"):
            draft.note(Kind.ASSUMED, key, "Accelerate then takes stage 2.")
        return
    for name in _INLINE.values():
        if draft.gives(key := f"deepspeed_config.{name}"):
            raise draft.error(key, "Accelerate refuses this beside a deepspeed_config_file. Move it there.")
    config = blocks.named_file(draft, _FILE)
    if not (isinstance(config.value, dict) and deepspeed.recognises(config.plain())):
        raise draft.error(_FILE, f"that is no DeepSpeed config. Name a file with {deepspeed.MARKS}.")
    draft.source.value.update(config.value)
    draft.note(Kind.NEEDLESS, _FILE, "That file's settings are converted too.")
    optimizer.translate(draft)
    _old_fp16_switch(draft)
    deepspeed.translate_engine(draft, _DTYPE, deepspeed.CLIPS_BY_DEFAULT, degrees=_DEGREES)


def _fsdp(draft: Draft) -> None:
    fsdp.drop_prefixes(draft)
    key, other = "fsdp_config.sharding_strategy", fsdp.RESHARD
    if draft.get("fsdp_config.version", as_whole, 1) == 2 or not draft.gives(key):
        key, other = other, key
    draft.note_if_given(Kind.NEEDLESS, other, f"This version of FSDP goes by {key.rpartition('.')[2]}.")
    ranks, machines = (draft.get(name, _as_ranks, None) for name in ("num_processes", "num_machines"))
    per_machine = ranks // machines if ranks and machines and ranks % machines == 0 else None
    fsdp.shard(draft, draft.get(key, fsdp.as_way, "full_shard"), key, per_machine)
    if draft.has("sharded") and draft.get(_SIZE.format("dp_replicate"), as_count, 1) > 1:
        # A group is the ranks that have one copy of the model between them.
        key = _SIZE.format("dp_shard")
        blocks.shard_within(draft, blocks.ranks_per_model(draft, key, *_DEGREES), key)
    fsdp.offload_if_on(draft, "fsdp_config.offload_params")

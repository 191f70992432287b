"""The file that `accelerate config` writes for `accelerate launch`, as version 1.16 reads it."""

import os
from pathlib import Path
from typing import Any

from distopt.convert import blocks, deepspeed
from distopt.convert.deepspeed import optimizer, zero
from distopt.convert.deepspeed.auto import is_auto
from distopt.convert.deepspeed.precision import named_dtype
from distopt.convert.draft import Draft, Kind, as_mapping, one_of
from distopt.fields.values import as_switch, as_whole, as_word, is_off, show
from distopt.strategy.reader import read

NAME = "Accelerate config"

_TYPE, _DTYPE, _FILE = "distributed_type", "mixed_precision", "deepspeed_config.deepspeed_config_file"
# DeepSpeed's keys, and what they are called under `deepspeed_config`.
_INLINE = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_optimizer": "offload_optimizer_device",
    "zero_optimization.offload_param": "offload_param_device",
}
# The ZeRO stage of each of FSDP's ways to shard: by its name, its number, or FSDP2's switch.
_FSDP_STAGES: dict[Any, int] = {
    **{"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2},
    **{"1": 3, "2": 2, "3": 0, "4": 3, "5": 2, True: 3, False: 2},
}
_HYBRID = ("hybrid_shard", "hybrid_shard_zero2", "4", "5")

REMARKS = deepspeed.REMARKS | {
    (Kind.SCRIPT, "Use torch.compile on the model."): "dynamo_config dynamo_backend",
    (
        Kind.SCRIPT,
        "FSDP recomputes activations. " + blocks.RECOMPUTE,
    ): "fsdp_config.*activation_checkpointing",
    (Kind.LOST, blocks.WHOLE_MODEL): ("megatron_lm_config parallelism_config"),
    (Kind.NEEDLESS, "distopt finds the blocks, and saves and loads the shards, by itself."): (
        "fsdp_config.*wrap* fsdp_config.*prefetch* fsdp_config.*state* fsdp_config.*version "
        "fsdp_config.*num_params fsdp_config.*orig_params fsdp_config.*loading fsdp_config.*after_forward"
    ),
    (Kind.NEEDLESS, "distopt loads and saves sharded weights by itself."): "deepspeed_config.zero3_*",
    (Kind.NEEDLESS, "This says how to start the ranks, which is still up to your launcher."): (
        "compute_environment num_processes num_machines machine_rank gpu_ids main_* rdzv_* same_network "
        "use_cpu debug enable_cpu_affinity downcast_bf16 tpu_* command* mpirun_config "
        "deepspeed_config.deepspeed_hostfile deepspeed_config.*_launcher deepspeed_config.*_filter"
    ),
}


def recognises(key: str, value: Any) -> bool:
    return key in (_TYPE, "compute_environment") or (key == "deepspeed_config" and isinstance(value, dict))


def translate(draft: Draft) -> None:
    if not draft.gives(_TYPE):
        raise draft.error(_TYPE, "Accelerate needs this key. Add it, as in distributed_type: DEEPSPEED.")
    kind = draft.get(_TYPE, _as_type, "")
    if draft.world_size is None and (ranks := draft.get("num_processes", _as_ranks, None)):
        draft.world_size = ranks
    for user in ("deepspeed", "fsdp"):
        if kind != user:
            text = f"Accelerate uses this only under distributed_type: {user.upper()}."
            draft.note_if_given(Kind.NEEDLESS, f"{user}_config", text)
    if kind == "deepspeed":
        draft.note(
            Kind.NEEDLESS, _TYPE, "distopt takes DeepSpeed's place. Launch with MULTI_GPU or torchrun."
        )
        _deepspeed(draft)
        return
    if kind == "fsdp":
        _fsdp(draft)
    elif kind == "no" or kind.startswith("multi_"):
        draft.note(Kind.NEEDLESS, _TYPE, "distopt averages the gradients of however many ranks you start.")
    else:
        draft.note(Kind.LOST, _TYPE, "distopt does not run on this back end.")
    _old_fp16_switch(draft)
    _autocast(draft)
    blocks.accumulate(draft, "gradient_accumulation_steps")
    blocks.point_to_huggingface(draft, _TYPE)


def _old_fp16_switch(draft: Draft) -> None:
    """Early files have this in place of `mixed_precision`. It must not be taken for DeepSpeed's block."""
    node = draft.node("fp16")
    if node is not None and not isinstance(node.value, dict):
        if not draft.gives(_DTYPE):
            draft.alias(_DTYPE, "fp16")
        draft.alias("fp16", "deepspeed_config.fp16")


def _as_type(value: Any) -> str:
    kind = "no" if value is False else str(as_word(value))
    if kind not in ("no", "deepspeed", "fsdp", "megatron_lm", "xla", "tpu") and not kind.startswith("multi_"):
        raise ValueError(f"{show(value)} is not known. Use DEEPSPEED, FSDP, MULTI_GPU, MULTI_CPU or 'NO'.")
    return kind


def _as_ranks(value: Any) -> int | None:
    """A template, or -1, leaves the number to the command line."""
    try:
        return as_whole(value) if as_whole(value) > 0 else None
    except ValueError:
        return None


def _deepspeed(draft: Draft) -> None:
    has_file = not is_off(draft.get(_FILE, str, None))
    if has_file:
        _include(draft)
        optimizer.translate(draft)
    _old_fp16_switch(draft)
    for key, name in _INLINE.items():
        inline = f"deepspeed_config.{name}"
        is_open = not draft.gives(key) or is_auto(draft, key) or is_auto(draft, f"{key}.device")
        if not has_file:
            draft.alias(key, inline)
        elif draft.gives(inline) and not is_open:
            draft.note(Kind.LOST, inline, "DeepSpeed's own file has this setting too, and decides.")
        elif draft.gives(inline):
            draft.note_if_given(Kind.NEEDLESS, key, "The launcher's file fills this in.")
            draft.alias(key, inline)
    if has_file:
        deepspeed.translate_engine(draft, _DTYPE, deepspeed.CLIPS_BY_DEFAULT)
    else:
        clips = "Accelerate then clips at 1.0, or at the Trainer's max_grad_norm. This strategy clips at 1.0."
        deepspeed.translate_engine(draft, _DTYPE, clips, default_stage=2)
        if not draft.gives(key := f"{zero.ZERO}.stage"):
            draft.note(Kind.ASSUMED, key, "Accelerate then takes stage 2.")
    blocks.point_to_huggingface(draft, _TYPE)


def _include(draft: Draft) -> None:
    """Accelerate looks for the file in the folder that it is started from, which may not be this one."""
    name = draft.get(_FILE, str, "")
    beside = Path(draft.path).parent
    places = (Path(os.path.expanduser(name)), beside / name, beside / Path(name).name)
    path = next((place for place in places if os.path.isfile(place)), None)
    if path is None:
        raise draft.error(
            _FILE,
            f"DeepSpeed's settings are in {show(name)}, and there is no such file. Run this from the folder "
            "that you launch from, or convert that file itself.",
        )
    config = read(path)
    keys = config.value if isinstance(config.value, dict) else {}
    if not any(deepspeed.recognises(key, node.value) for key, node in keys.items()):
        raise draft.error(_FILE, f"{path} has none of DeepSpeed's keys. Name a DeepSpeed config.")
    draft.source.value.update(keys)
    draft.note(Kind.ASSUMED, _FILE, f"This is {os.fspath(path)!a}, whose settings are converted too.")


def _fsdp(draft: Draft) -> None:
    for name in draft.get("fsdp_config", as_mapping, dict[str, Any]()):
        if name.isidentifier() and draft.node(full := f"fsdp_config.fsdp_{name}") is None:
            draft.alias(full, f"fsdp_config.{name}")  # The prefix is optional.
    keys = [f"fsdp_config.{name}" for name in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")]
    key = next(filter(draft.gives, keys), keys[0])
    if stage := draft.get(key, one_of(_FSDP_STAGES), 3):
        blocks.shard(draft, stage, key, _TYPE)
        if draft.get(key, str, "").strip().lower() in _HYBRID:
            _shard_within_machines(draft, key)
    else:
        draft.note(Kind.NEEDLESS, key, "Without sharding, FSDP is plain data parallel.")
    draft.note(Kind.NEEDLESS, _TYPE, "distopt takes FSDP's place. Launch with MULTI_GPU or torchrun.")
    key = "fsdp_config.fsdp_offload_params"
    if draft.get(key, as_switch, False):
        blocks.offload_as_fsdp(draft, key)
    else:
        draft.note_off(key)


def _shard_within_machines(draft: Draft, key: str) -> None:
    ranks, machines = (draft.get(name, _as_ranks, None) for name in ("num_processes", "num_machines"))
    if ranks and machines and ranks % machines == 0:
        blocks.shard_within(draft, ranks // machines, key)
    else:
        blocks.note_hybrid_sharding(draft, key)


def _autocast(draft: Draft) -> None:
    draft.expect(_DTYPE)
    dtype = named_dtype(draft, _DTYPE)
    if dtype in ("fp16", "bf16"):
        blocks.autocast(draft, dtype, _DTYPE)
    if dtype == "fp16":
        draft.carry("precision.loss_scale", "dynamic", _DTYPE)

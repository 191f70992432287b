"""A file of Hugging Face's `TrainingArguments`, as transformers 4.57 and 5.x read it."""

from typing import Any

from distopt.convert import arguments, blocks
from distopt.convert.draft import Draft, Kind
from distopt.fields.values import SWITCHES, show

NAME = "Hugging Face TrainingArguments"

_SIGNS = ("output_dir", "model_name_or_path", "learning_rate", "max_grad_norm", "fp16_opt_level", "fsdp")
_STAGES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2}

REMARKS = arguments.REMARKS | {
    (Kind.LOST, "These are not converted. For `sharded.blocks` and `reshard`, see docs/large-models.md."): (
        "fsdp_config"
    ),
}


def recognises(key: str, value: Any) -> bool:
    return key in _SIGNS or key.startswith("per_device_")


def translate(draft: Draft) -> None:
    arguments.optimizer(draft, "The Trainer")
    arguments.gradients(draft)
    for dtype in arguments.dtypes(draft):
        blocks.autocast(draft, dtype, dtype)
        if dtype == "fp16":
            draft.carry("precision.loss_scale", "dynamic", dtype)
    _fsdp(draft)
    keys = ("gradient_accumulation_steps", "learning_rate")
    blocks.point_to_huggingface(draft, next(filter(draft.gives, keys), "optim"))


def _as_options(value: Any) -> list[str]:
    if (switch := SWITCHES.get(str(value).lower())) is not None:
        return ["full_shard"] if switch else []
    words = " ".join(map(str, value if isinstance(value, list) else [value])).lower().split()
    if not set(words) <= {*_STAGES, "offload", "auto_wrap"}:
        raise ValueError(f'{show(value)} is not known. Use true, or options as in "full_shard auto_wrap".')
    return words


def _fsdp(draft: Draft) -> None:
    options: list[str] = draft.get("fsdp", _as_options, [])
    way = next((option for option in options if option in _STAGES), "full_shard")
    if not options or not _STAGES[way]:
        draft.note_if_given(Kind.NEEDLESS, "fsdp", "This shards nothing, so it is plain data parallel.")
        return
    blocks.shard(draft, _STAGES[way], "fsdp")
    if way.startswith("hybrid"):
        blocks.note_hybrid_sharding(draft, "fsdp")
    if "offload" in options:
        blocks.offload_as_fsdp(draft, "fsdp")

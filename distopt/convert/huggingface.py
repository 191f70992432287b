"""A file of Hugging Face's `TrainingArguments`, as transformers 4.57 and 5.x read it."""

from typing import Any

from distopt.convert import arguments, blocks, fsdp
from distopt.convert.draft import Draft, Kind
from distopt.fields.values import SWITCHES, as_word, show

NAME = "Hugging Face TrainingArguments"
MARKS = "per_device_train_batch_size"

REMARKS = arguments.REMARKS | fsdp.REMARKS


def recognises(config: dict[str, Any]) -> bool:
    return MARKS in config or "per_device_eval_batch_size" in config


def translate(draft: Draft) -> None:
    if draft.get("deepspeed", bool, False):
        raise draft.error(
            "deepspeed",
            "DeepSpeed's config decides the optimizer and the precision. Convert that file. For the values "
            'that it has as "auto", convert this one without this key.',
        )
    arguments.optimizer(draft, "The Trainer")
    arguments.gradients(draft)
    options: list[str] = draft.get("fsdp", _as_options, [])
    if options:
        _fsdp(draft, options)
    else:
        draft.note_if_given(Kind.NEEDLESS, ("fsdp", fsdp.BLOCK), "FSDP is not used.")
    for dtype in arguments.dtypes(draft):
        blocks.mixed_precision(draft, dtype, dtype, is_fsdp=bool(options))
    if draft.get("fp16_opt_level", as_word, None) == "o1":
        draft.note(Kind.NEEDLESS, "fp16_opt_level", "This level is autocast.")
    keys = ("gradient_accumulation_steps", "learning_rate")
    blocks.point_to_huggingface(draft, next(filter(draft.gives, keys), "optim"))


def _as_options(value: Any) -> list[str]:
    if (switch := SWITCHES.get(str(value).lower())) is not None:
        return ["full_shard"] if switch else []
    words = " ".join(map(str, value if isinstance(value, list) else [value])).lower().split()
    if not set(words) <= {*fsdp.WAYS, "offload", "auto_wrap"}:
        raise ValueError(f'{show(value)} is not known. Use true, or options as in "full_shard auto_wrap".')
    return words


def _fsdp(draft: Draft, options: list[str]) -> None:
    if isinstance(draft.get(fsdp.BLOCK, as_word, None), str):
        draft.source.value[fsdp.BLOCK] = blocks.named_file(draft, fsdp.BLOCK)
    fsdp.drop_prefixes(draft)
    if way := draft.get(fsdp.RESHARD, fsdp.as_way, None):
        fsdp.shard(draft, way, fsdp.RESHARD)
        draft.note(Kind.NEEDLESS, "fsdp", "reshard_after_forward says how to shard.")
    else:
        fsdp.shard(draft, next((option for option in options if option in fsdp.WAYS), "full_shard"), "fsdp")
    if draft.gives(key := "fsdp_config.cpu_offload"):
        fsdp.offload_if_on(draft, key)
    elif "offload" in options:
        fsdp.offload(draft, "fsdp")

"""The arguments of PaddleNLP's Trainer, as version 3.0 reads them from a file."""

from typing import Any

from distopt.convert import arguments, blocks, huggingface
from distopt.convert.draft import Draft, Kind, one_of
from distopt.fields.values import SWITCHES, as_number, as_whole, as_word, show

NAME = "PaddleNLP arguments"
MARKS = "sharding or recompute, beside per_device_train_batch_size"

# What Hugging Face's arguments do not have.
_OWN = """
    sharding sharding_parallel_degree tensor_parallel_degree pipeline_parallel_degree recompute scale_loss
    amp_master_grad offload_optim tensorwise_offload_optimizer unified_checkpoint
"""
_STAGES = {"stage1": 1, "stage2": 2, "stage3": 3}

REMARKS = arguments.REMARKS | {
    (Kind.NEEDLESS, "With master weights, micro-batches add up in fp32."): "amp_master_grad",
    (Kind.LOST, "torch.autocast has lists of its own."): "amp_custom_*",
    (Kind.NEEDLESS, "This tunes how Paddle moves tensors, which distopt decides by itself."): (
        "*_parallel_config sharding_comm_buffer_size_MB"
    ),
}


def recognises(config: dict[str, Any]) -> bool:
    return huggingface.recognises(config) and any(key in config for key in _OWN.split())


def translate(draft: Draft) -> None:
    arguments.optimizer(draft, "PaddleNLP")
    arguments.gradients(draft)
    _precision(draft)
    _sharding(draft)
    degrees = [f"{kind}_parallel_degree" for kind in ("tensor", "pipeline", "sep", "context")]
    sizes = [f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline")]
    blocks.note_model_parallelism(draft, *degrees, *sizes)
    blocks.note_model_parallelism(draft, "expert_parallel_degree", "virtual_pp_degree", same_batch=True)


def _precision(draft: Draft) -> None:
    dtypes = arguments.dtypes(draft)
    level, scale = "fp16_opt_level", "scale_loss"
    if dtypes == ["fp16"]:
        draft.copy("precision.loss_scale.init", scale, as_number, 32768.0)
    else:
        draft.note_if_given(Kind.NEEDLESS, scale, "Only fp16 needs a loss scale.")
    if not dtypes:
        draft.note_if_given(Kind.NEEDLESS, level, "Neither fp16 nor bf16 is on.")
    elif draft.get(level, one_of({"o1": False, "o2": True}), False):
        draft.carry("precision.master_weights", True, dtypes[0], level)
        blocks.cast(draft, dtypes[0], dtypes[0])
    else:
        blocks.autocast(draft, dtypes[0], dtypes[0])
        draft.note(Kind.ASSUMED, level, "At level O1 the weights stay fp32, so they need no master weights.")


def _as_options(value: Any) -> list[str]:
    if (switch := SWITCHES.get(as_word(str(value)))) is not None:
        return ["stage1"] if switch else []
    words = " ".join(map(str, value if isinstance(value, list) else [value])).lower().split()
    stages = [word for word in words if word != "offload"]
    if words and (len(stages) != 1 or stages[0] not in _STAGES):
        raise ValueError(
            f'{show(value)} is not known. Use stage1, stage2 or stage3, or as in "stage2 offload".'
        )
    return words


def _sharding(draft: Draft) -> None:
    options: list[str] = draft.get("sharding", _as_options, [])
    keys = ("sharding_parallel_degree", "sharding_parallel_size", "sharding_degree")
    key = next(filter(draft.gives, keys), keys[0])
    degree = draft.get(key, as_whole, -1) if options else -1
    if not options:
        draft.note_off("sharding", key)
    elif degree in (0, 1):
        for given in ("sharding", key):
            draft.note(Kind.NEEDLESS, given, "A group of one rank shards nothing, in PaddleNLP as here.")
    else:
        draft.carry("sharded.stage", max(_STAGES.get(option, 0) for option in options), "sharding")
        if "offload" in options:
            draft.carry("offload", True, "sharding")
        if degree > 1:
            blocks.shard_within(draft, degree, key)
        else:
            draft.note_if_given(Kind.NEEDLESS, key, "All ranks shard as one group.")
    for key in ("offload_optim", "tensorwise_offload_optimizer"):
        draft.carry_if(draft.get(key, arguments.as_flag, False), "offload", True, key)

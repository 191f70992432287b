"""Parts of a strategy, and notes, that more than one format leads to."""

import math
import os
from pathlib import Path

from distopt.convert.draft import Draft, Kind, as_count
from distopt.fields.values import as_whole, as_word, show
from distopt.strategy.reader import read
from distopt.strategy.tree import Node

WHOLE_MODEL = (
    "Every rank runs the whole model, on micro-batches of its own. To split a model, see "
    "docs/large-models.md."
)
RECOMPUTE = "Use torch.utils.checkpoint in the model."
SCHEDULE = (
    "A strategy has no schedule. Build a scheduler on the optimizer, and step it whenever "
    "optimizer.last_step.applied."
)
MICRO_BATCH = (
    "Your DataLoader sets the size of a micro-batch. An update takes that size x accumulate.steps x the "
    "number of ranks."
)
OUTSIDE = "This is about the model, the data or the loop, which a strategy does not describe."
AUTO = '"auto" is filled in by Hugging Face when a run starts, so the value is not in this file.'
_MOST_RANKS = 2**20


def accumulate(draft: Draft, key: str) -> None:
    steps = draft.get(key, as_count, 1)
    draft.carry_if(steps > 1, "accumulate.steps", steps, key)


def note_averaging(draft: Draft, key: str, mean: str) -> None:
    """`mean` is the library's word for an average over the ranks."""
    if draft.get(key, as_word, mean) == mean:
        draft.note_if_given(Kind.NEEDLESS, key, "distopt averages the ranks' gradients.")
    else:
        draft.note(Kind.SCRIPT, key, "distopt averages. For a sum, multiply the loss by the number of ranks.")


def named_file(draft: Draft, key: str) -> Node:
    """A library looks for the file in the folder that it is started from, which may not be this one."""
    name = draft.get(key, str, "")
    beside = Path(draft.path).parent
    places = (Path(os.path.expanduser(name)), beside / name, beside / Path(name).name)
    path = next((place for place in places if os.path.isfile(place)), None)
    if path is None:
        raise draft.error(
            key, f"there is no file {show(name)}. Run this from the folder that you launch from."
        )
    return read(path)


def shards_weights(draft: Draft) -> bool:
    return bool(draft.strategy.find(("sharded", "stage")).value == 3)


def shard_within(draft: Draft, size: int, key: str) -> None:
    if size > _MOST_RANKS:
        raise draft.error(key, f"{size} is out of range. Give the number of ranks in a group.")
    if draft.world_size and draft.world_size % size:
        text = f"Groups of {size} do not divide {draft.world_size} ranks, so all ranks shard as one group."
        draft.note(Kind.LOST, key, text)
    else:
        draft.carry("sharded.group_size", size, key)


def ranks_per_model(draft: Draft, *keys: str) -> int:
    """How many ranks work on one micro-batch, given these degrees of model parallelism."""
    return math.prod(max(draft.get(key, as_whole, None) or 1, 1) for key in keys)


def note_model_parallelism(draft: Draft, *keys: str, same_batch: bool = False) -> None:
    """`same_batch` says that an update takes as many samples as before. Otherwise it grows by the degrees."""
    factor, text = ranks_per_model(draft, *keys), WHOLE_MODEL
    if not same_batch:
        text += (
            f" Otherwise an update on the same devices takes {factor} times as many samples. To keep the "
            f"total batch size, divide accumulate.steps or the size of a micro-batch by {factor}."
        )
    for key in keys:
        if ranks_per_model(draft, key) > 1:
            draft.note(Kind.LOST, key, text)
        else:
            draft.note_off(key)


def point_to_huggingface(draft: Draft, key: str) -> None:
    """Call this last."""
    if refused := [f"`{block}`" for block in ("optimizer", "accumulate") if draft.has(block)]:
        draft.note(
            Kind.SCRIPT,
            key,
            f"This strategy is for wrap(). For DistoptAccelerator or DistoptTrainer, remove "
            f"{' and '.join(refused)}, and make those settings there: see docs/frameworks.md.",
        )


def store_8_bits(draft: Draft, key: str) -> None:
    draft.carry("precision.state", "int8", key)
    text = "distopt rounds the moments to 8 bits in its own way, so the two runs differ a little."
    draft.note(Kind.ASSUMED, key, text)


def spare_biases_and_norms(draft: Draft, key: str, trainer: str) -> None:
    """Patterns of names would not do: one that matches nothing in the model is refused."""
    draft.carry("optimizer.groups", [{"match": [{"ndim": 1}], "weight_decay": 0}], key)
    draft.note(
        Kind.ASSUMED,
        key,
        f"{trainer} does not decay biases and norms. `groups` takes those to be the parameters with one "
        "dimension.",
    )


def autocast(draft: Draft, dtype: str, key: str) -> None:
    """The weights stay fp32."""
    text = f"Run the forward pass under torch.autocast with {'float16' if dtype == 'fp16' else 'bfloat16'}."
    draft.note(Kind.SCRIPT, key, f"{text} Call optimizer.backward(loss)." if dtype == "fp16" else text)


def mixed_precision(draft: Draft, dtype: str, key: str, is_fsdp: bool) -> None:
    """As Accelerate has it. For fp16 it takes torch's GradScaler, whose defaults are ours."""
    if is_fsdp:
        # It widens the weights to fp32, and has FSDP compute with 16-bit copies and send 16 bits.
        draft.carry("precision.master_weights", True, key)
        draft.carry("precision.reduce_dtype", dtype, key)
        text = "FSDP updates fp32 weights, also if the model was loaded in 16 bits."
        draft.note(Kind.ASSUMED, key, f"{text} Here, those are the masters.")
        cast(draft, dtype, key)
    else:
        autocast(draft, dtype, key)
    if dtype == "fp16":
        draft.carry("precision.loss_scale", "dynamic", key)


def cast(draft: Draft, dtype: str, key: str) -> None:
    method = "half" if dtype == "fp16" else "bfloat16"
    text = f"Cast the model and its inputs with .{method}(), the model before wrap()."
    draft.note(Kind.SCRIPT, key, f"{text} Call optimizer.backward(loss)." if dtype == "fp16" else text)


def point_to_compress(draft: Draft, key: str, theirs: str) -> None:
    """`compress` rounds in another way than any of these, so it is the user's choice. Call this last."""
    if draft.has("local_sgd") or (shards_weights(draft) and draft.has("sharded.group_size")):
        draft.note(Kind.LOST, key, f"{theirs} This strategy sends every element, in 16 bits or more.")
        return
    text = f"{theirs} The nearest thing here is `compress: {{gradients: int8}}`, which sends 8 bits a number"
    if draft.has("precision.reduce_dtype"):
        text += ", in place of `precision.reduce_dtype`"
    draft.note(Kind.LOST, key, f"{text}. See docs/stages.md.")

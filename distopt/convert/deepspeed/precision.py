"""The `fp16`, `bf16` and `torch_autocast` blocks of a DeepSpeed config, and the type of what is sent."""

from typing import Any

from distopt.convert import blocks
from distopt.convert.draft import Draft, Kind, as_count, one_of
from distopt.fields.values import as_number, as_switch, as_whole, as_word, show

_DTYPES: dict[Any, str] = {
    **dict.fromkeys(("bf16", "bfloat16", "bfp16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("fp32", "float32"), "fp32"),
}
_SCALING = ("fp16.initial_scale_power", "fp16.loss_scale_window", "fp16.hysteresis", "fp16.min_loss_scale")


def translate(draft: Draft, dtype_key: str | None) -> str:
    """Returns the dtype of the model. Call it when the sharding is known."""
    bf16 = "bfloat16" if draft.node("bf16") is None and draft.node("bfloat16") is not None else "bf16"
    named = named_dtype(draft, dtype_key) if dtype_key else None
    # The keys that ask for a dtype. gpt-neox's fork of DeepSpeed had bf16 as a `type` of the fp16 block.
    asked = {dtype_key: named} if dtype_key and named else {}
    if _enabled(draft, "fp16", named):
        asked["fp16.enabled"] = draft.get("fp16.type", one_of(_DTYPES), "fp16")
    if _enabled(draft, bf16, named):
        asked[f"{bf16}.enabled"] = "bf16"
    keys = list(asked)
    dtype = asked[keys[0]] if keys else "fp32"
    if other := next((key for key in keys if asked[key] != dtype), None):
        raise draft.error(
            other, f"{dtype} is enabled as well, by {draft.written(keys[0])}. Keep one of the two."
        )
    if "fp16.enabled" in asked and draft.gives("fp16.type"):
        keys.append("fp16.type")
    if dtype == "fp16":
        _fp16(draft, keys)
    elif dtype == "bf16":
        _bf16(draft, bf16, keys)
    if _enabled(draft, "torch_autocast", None):
        _autocast(draft)
    _reduction(draft, dtype, keys)
    key = "data_types.grad_accum_dtype"
    if draft.get(key, one_of(_DTYPES), None) and (dtype == "fp32" or draft.has("precision.master_weights")):
        draft.note(Kind.ASSUMED, key, "Micro-batches add up in fp32.")
    return dtype


def named_dtype(draft: Draft, key: str) -> str | None:
    """The 16-bit type that a trainer's own key asks for, if any."""
    choices = _DTYPES | {"fp8": "fp8", False: "fp32"}
    if draft.written(key) == "fp16":
        choices[True] = "fp16"
    dtype = draft.get(key, one_of(choices), None)
    if dtype == "fp8":
        raise draft.error(key, "a strategy cannot ask for fp8. Write bf16, as the rest of such a run has.")
    if dtype in ("fp32", None):
        draft.note_off(key)
        return None
    return dtype


def _enabled(draft: Draft, block: str, named: str | None) -> bool:
    """Where the trainer has `named` a dtype, that fills in "auto", and switches its block on."""
    key = f"{block}.enabled"
    if draft.is_auto(key) and not named:
        text = f"{blocks.AUTO} Give the Trainer fp16 or bf16, or set `enabled` to true and convert again."
        draft.note(Kind.LOST, block, text)
        return False
    if not draft.is_auto(key) and draft.get(key, as_switch, False):
        return True
    if named and _DTYPES[block] == named:
        if draft.gives(key) and not draft.is_auto(key):
            raise draft.error(key, f"this is false, but the trainer asks for {named}. Make the two agree.")
        draft.note_if_given(Kind.NEEDLESS, key, f"The trainer switches {named} on.")
    elif draft.gives(key):
        draft.note_off(block)
    elif draft.gives(block):
        draft.note(Kind.ASSUMED, key, "DeepSpeed then leaves the block off.")
    return False


def _fp16(draft: Draft, keys: list[str]) -> None:
    draft.carry("precision.master_weights", True, *keys)
    blocks.cast(draft, "fp16", keys[0])
    if draft.get("fp16.auto_cast", as_switch, False):
        draft.note(Kind.SCRIPT, "fp16.auto_cast", "Cast the inputs yourself.")
    if scale := draft.get("fp16.loss_scale", as_number, 0.0):
        draft.carry("precision.loss_scale", scale, "fp16.loss_scale")
        draft.note_if_given(Kind.NEEDLESS, _SCALING, "The loss scale is fixed.")
        return
    power = draft.get("fp16.initial_scale_power", _as_power, 16)
    draft.carry("precision.loss_scale.init", 2**power, "fp16.initial_scale_power")
    draft.carry("precision.loss_scale.dynamic", True, "fp16.loss_scale")
    draft.copy("precision.loss_scale.growth_interval", "fp16.loss_scale_window", as_count, 1000)
    same = draft.get("fp16.hysteresis", as_whole, 2) == 1
    draft.note(
        Kind.NEEDLESS if same else Kind.LOST,
        "fp16.hysteresis",
        "distopt halves the scale at every overflow. DeepSpeed waits for this many, 2 by default.",
    )
    draft.note(
        Kind.LOST,
        "fp16.min_loss_scale",
        "distopt lets the scale fall to 2^-24 before it raises. DeepSpeed stops here, at 1 by default.",
    )


def _as_power(value: Any) -> int:
    if not 0 <= as_whole(value) <= 100:
        raise ValueError(f"{show(value)} is out of range. Give the power of 2, from 0 to 100.")
    return as_whole(value)


def _bf16(draft: Draft, block: str, keys: list[str]) -> None:
    narrow = f"{block}.bf16_master_weights_and_grads"
    if draft.get(narrow, as_switch, False):
        states = f"{block}.bf16_optimizer_states"
        state = "bf16" if draft.get(states, as_switch, False) else "fp32"
        draft.carry("precision.state", state, narrow, states, *keys)
    else:
        draft.carry("precision.master_weights", True, *keys)
    blocks.cast(draft, "bf16", keys[0])
    if "fp16.enabled" in keys:
        draft.note_if_given(Kind.NEEDLESS, ("fp16.loss_scale", *_SCALING), "bf16 needs no loss scale.")
    check = f"{block}.check_grad_overflow"
    if not draft.has("sharded") or blocks.shards_weights(draft):
        draft.note_if_given(
            Kind.NEEDLESS, check, "DeepSpeed checks bf16 gradients only under stages 1 and 2."
        )
    elif draft.get(check, as_switch, True):
        draft.carry("skip_nonfinite", True, check)
        draft.note(
            Kind.ASSUMED,
            check,
            "An update with an inf or a NaN is skipped, as DeepSpeed 0.20 does. Unlike there, "
            "skip_nonfinite.patience of them in a row raise an error.",
        )


def _autocast(draft: Draft) -> None:
    draft.note(
        Kind.SCRIPT,
        "torch_autocast",
        "Run the forward pass under torch.autocast. Gradients travel in the weights' type unless you set "
        "precision.reduce_dtype.",
    )
    dtype = str(draft.get("torch_autocast.dtype", as_word, "")).removeprefix("torch.")
    if _DTYPES.get(dtype) == "fp16" and not draft.has("precision.loss_scale"):
        draft.carry("precision.loss_scale", "dynamic", "torch_autocast.dtype")
        draft.note(
            Kind.SCRIPT, "torch_autocast.dtype", "Call optimizer.backward(loss), which scales the loss."
        )


def _reduction(draft: Draft, dtype: str, dtype_keys: list[str]) -> None:
    """Unless told otherwise, DeepSpeed sends gradients in the model's type."""
    key = "communication_data_type"
    sent = draft.get(key, one_of(_DTYPES), dtype)
    if draft.get("fp32_allreduce", as_switch, False) and not draft.gives(key):
        key, sent = "fp32_allreduce", "fp32"
    if sent != "fp32":
        draft.carry("precision.reduce_dtype", sent, *([key] if draft.gives(key) else dtype_keys))
    elif dtype == "fp32" or (draft.has("precision.master_weights") and not blocks.shards_weights(draft)):
        draft.note_if_given(Kind.NEEDLESS, key, "The ranks' gradients add up in fp32.")
    else:
        raise draft.error(
            key,
            f"under stage 3, or without master weights, the ranks' gradients add up in {dtype}. Convert the "
            "file without this key. For fp32, call fully_shard() yourself, with that reduce_dtype.",
        )

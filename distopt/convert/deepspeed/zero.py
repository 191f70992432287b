"""The `zero_optimization` block of a DeepSpeed config."""

from distopt.convert import blocks
from distopt.convert.draft import Draft, Kind, as_count, one_of
from distopt.fields.values import as_switch, as_whole

ZERO = "zero_optimization"
STAGE_3_ONLY = "This tunes DeepSpeed's own stage 3. Here, FSDP2 gathers one block at a time."
_LARGEST_BUCKET_MB = 100
_OFFLOADS = ("offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param", "cpu_offload_params")


def sharding(draft: Draft, default: int) -> int | None:
    """Returns DeepSpeed's stage, if the config settles it."""
    node, key = draft.node(ZERO), f"{ZERO}.stage"
    if node is not None and isinstance(node.value, bool):  # The form that DeepSpeed began with.
        if node.value:
            draft.carry("sharded.stage", 1, ZERO)
        return int(node.value)
    if draft.is_auto(key):
        draft.note(Kind.LOST, key, f"{blocks.AUTO} Write the stage, and convert again.")
        return None
    stage = draft.get(key, as_whole, default)
    if not 0 <= stage <= 3:
        raise draft.error(key, f"{stage} is not a stage. Use 0, 1, 2 or 3.")
    if stage == 0:
        draft.note_off(key)
        return stage
    draft.carry("sharded.stage", stage, key)
    key = f"{ZERO}.mics_shard_size"
    if stage == 3 and (size := draft.get(key, as_whole, None) or 0) > 0:
        blocks.shard_within(draft, size, key)
    return stage


def buckets(draft: Draft, dtype: str) -> None:
    key = f"{ZERO}.reduce_bucket_size"
    if not draft.has("sharded") or blocks.shards_weights(draft) or not draft.gives(key) or draft.is_auto(key):
        return
    megabytes = draft.get(key, as_count, 1) * (4 if dtype == "fp32" else 2) / 2**20
    if megabytes > _LARGEST_BUCKET_MB:
        text = "distopt chooses smaller buckets, which cost less memory and overlap better."
        draft.note(Kind.NEEDLESS, key, text)
    else:
        draft.carry("bucket_mb", float(f"{megabytes:.4g}"), key)
        draft.note(Kind.ASSUMED, key, f"This counts elements, taken as {dtype}.")


def offload(draft: Draft) -> None:
    devices = one_of({"none": None, False: None, True: "cpu", "cpu": "cpu", "nvme": "nvme", "auto": "auto"})
    for name in _OFFLOADS:
        key = f"{ZERO}.{name}"
        node = draft.node(key)
        if node is None:
            continue
        device_key = f"{key}.device" if isinstance(node.value, dict) else key
        device = draft.get(device_key, devices, None)
        if not draft.gives(device_key):
            draft.note(Kind.ASSUMED, device_key, "DeepSpeed then offloads nothing.")
        elif device is None:
            draft.note_off(key)
        elif "param" in name:
            text = "distopt offloads no weights. Under stage 3, each device keeps its part of them."
            draft.note(Kind.LOST, key, text)
        elif device == "auto":
            draft.note(Kind.LOST, key, f"{blocks.AUTO} To keep the state on the host, add `offload: true`.")
        elif not draft.has("sharded") and not draft.is_auto(f"{ZERO}.stage"):
            draft.note(Kind.NEEDLESS, key, "Without a ZeRO stage, DeepSpeed offloads nothing.")
        else:
            draft.carry("offload", True, device_key)
            if device == "nvme":
                draft.note(Kind.LOST, key, "`offload` keeps the state in the host's memory, not on a disk.")


def quantization(draft: Draft, stage: int | None) -> None:
    for part in ("gradients", "weights"):
        key = f"{ZERO}.zero_quantized_{part}"
        if not draft.gives(key) or not draft.get(key, as_switch, False):
            continue
        if stage == 3 and part == "gradients":
            blocks.point_to_compress(draft, key, "DeepSpeed quantizes the gradients that it sends.")
        elif stage == 3:
            draft.note(Kind.LOST, key, "Under stage 3, distopt sends the weights as they are.")
        else:
            text = "DeepSpeed quantizes only under stage 3. To send fewer bits, see docs/stages.md."
            draft.note(Kind.LOST if stage is None else Kind.NEEDLESS, key, text)

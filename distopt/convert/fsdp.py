"""The `fsdp_config` block, which Accelerate's launcher and Hugging Face's Trainer have in common."""

from typing import Any

from distopt.convert import blocks
from distopt.convert.draft import Draft, Kind, as_mapping, one_of
from distopt.fields.values import as_switch

BLOCK, RESHARD = "fsdp_config", "fsdp_config.reshard_after_forward"
# FSDP1's ways to shard, in the order of their numbers. FSDP2 has a switch between the first two.
WAYS = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
as_way = one_of(
    {way: way for way in WAYS}
    | {str(number): way for number, way in enumerate(WAYS, 1)}
    | {True: "full_shard", False: "shard_grad_op"}
)

REMARKS = {
    (Kind.SCRIPT, f"FSDP recomputes activations. {blocks.RECOMPUTE}"): f"{BLOCK}.activation_checkpointing*",
    (Kind.NEEDLESS, "distopt shards with FSDP2, finds the blocks, and saves and loads the shards."): (
        "fsdp_config.*wrap* fsdp_config.*prefetch fsdp_config.*state* fsdp_config.version "
        "fsdp_config.min_num_params fsdp_config.use_orig_params fsdp_config.cpu_ram_efficient_loading "
        "fsdp_config.limit_all_gathers"
    ),
}


def drop_prefixes(draft: Draft) -> None:
    """Each key of the block may start with `fsdp_`."""
    for written in draft.get(BLOCK, as_mapping, dict[str, Any]()):
        key = f"{BLOCK}.{written.removeprefix('fsdp_')}"
        if written.isidentifier() and draft.node(key) is None:
            draft.alias(key, f"{BLOCK}.{written}")


def shard(draft: Draft, way: str, key: str, ranks_per_machine: int | None = None) -> None:
    if way == "no_shard":
        draft.note(Kind.NEEDLESS, key, "Without sharding, FSDP is plain data parallel.")
        return
    draft.carry("sharded.stage", 3, key)
    if way in ("shard_grad_op", "hybrid_shard_zero2"):
        draft.carry("sharded.reshard", False, key)
    if way.startswith("hybrid") and ranks_per_machine:
        blocks.shard_within(draft, ranks_per_machine, key)
    elif way.startswith("hybrid"):
        text = (
            "FSDP then shards only within each machine, and this strategy over all ranks. To do as FSDP, set "
            "sharded.group_size to the number of ranks on a machine."
        )
        draft.note(Kind.LOST, key, text)


def offload(draft: Draft, key: str) -> None:
    draft.carry("offload", True, key)
    draft.note(Kind.LOST, key, "`offload` moves the state and the gradients, but not the weights.")


def offload_if_on(draft: Draft, key: str) -> None:
    if draft.get(key, as_switch, False):
        offload(draft, key)

"""Each element has one owner, which updates it and sends the result to the others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from distopt.fields import Block, Count, NonNegative, Switch
from distopt.fields.values import BadKey, as_list, as_whole, as_word
from distopt.meta.job import Job
from distopt.meta.precision import DTYPES
from distopt.meta.stage import Stage, Workload, label
from distopt.plan import Consumer, Ownership, Plan, Policy, Split

_GROUP_SIZE = "sharded.group_size"


class ShardedBlock(Block):
    """Each rank updates its own part of the weights and holds the state for that part only."""

    stage: Annotated[Literal[1, 2, 3], BeforeValidator(as_whole)] = Field(
        1,
        description="1 shards the optimizer's state. 2 shards the gradients too, and consumes `.grad`. 3 "
        "shards the weights as well, by FSDP2.",
    )
    share: NonNegative = Field(1.0, description="This rank's relative part of the state; 0 holds none.")
    group_size: Count | None = Field(
        None,
        description="Shard within each group of this many consecutive ranks, such as those of one host, and "
        "keep a copy of the state in every group. It must divide the number of ranks.",
    )
    balance: Annotated[Literal["size", "compute"], BeforeValidator(as_word)] = Field(
        "size",
        description="How to deal the tensors of an optimizer that distopt does not know. `compute` also "
        "evens out the work of one that multiplies matrices, such as Shampoo.",
    )
    blocks: Annotated[tuple[str, ...], BeforeValidator(as_list)] | None = Field(
        None,
        description="For stage 3: the names of the modules whose weights are gathered as one, with `*` for "
        "any text. If unset, the model's repeated blocks.",
    )
    reshard: Switch = Field(
        True, description="For stage 3: with false, a block keeps its weights from forward to backward."
    )

    @model_validator(mode="after")
    def _only_for_weights(self) -> "ShardedBlock":
        for key in ("blocks", "reshard") if self.stage < 3 else ():
            if getattr(self, key) != ShardedBlock.model_fields[key].default:
                raise BadKey((key,), "only stage 3 shards the weights. Remove this key, or set `stage: 3`.")
        return self


def shards_weights(settings: Any) -> bool:
    return settings.sharded is not None and settings.sharded.stage == 3


def coming_split(job: Job) -> Split:
    """What stage 3 makes of a whole model. One rank has nobody to share with."""
    settings, size = job.settings[0], len(job.settings)
    if not shards_weights(settings) or (shards := min(settings.sharded.group_size or size, size)) == 1:
        return Split()
    return Split(shards, fsdp_dtype=DTYPES[settings.precision and settings.precision.reduce_dtype])


class Sharded(Stage[ShardedBlock]):
    key = "sharded"
    schema = ShardedBlock
    position = 120
    per_rank = ("enabled", "share")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.shards_gradients = self.block.stage >= 2

    def shape(self, policy: Policy) -> Policy:
        if policy.split.fsdp:
            self._require_as_fsdp(policy.split.fsdp)
            return policy
        if policy.split.batches and self.block.stage == 3:
            raise self.job.refusal(
                "sharded.stage",
                "the model is split by tensor parallelism. Call fully_shard() with the data-parallel "
                "dimension of your mesh, or use stage 1.",
            )
        if policy.split.batches and self.block.group_size is not None:
            raise self.job.refusal(
                _GROUP_SIZE,
                "under tensor parallelism, a part's state is sharded among all ranks that have it. Remove "
                "this key.",
            )
        shares = tuple(block.share if block else 1.0 for block in self.blocks)
        if not any(shares):
            raise self.job.refusal(
                "sharded.share", "every share is 0, so nobody would hold the state. Give some rank more."
            )
        mirrors = frozenset(index for index, block in enumerate(self.blocks) if block is None)
        by_compute = self.block.balance == "compute"
        ownership = replace(policy.ownership, shares=shares, mirrors=mirrors, by_compute=by_compute)
        if self.block.group_size is not None:
            ownership = self._in_groups(ownership, self.block.group_size)
        if self.block.stage == 2 and not policy.split.by_torch:
            policy = replace(policy, consumers=(*policy.consumers, Consumer("sharded.stage: 2")))
        return replace(policy, ownership=ownership)

    def _require_as_fsdp(self, shards: int) -> None:
        """FSDP shards the state and the gradients along with the weights, so nothing is left to do."""
        job, size = self.job, len(self.blocks)
        if odd := [index for index, block in enumerate(self.blocks) if block is None or block.share != 1]:
            raise job.refusal(
                self.key,
                "FSDP gives all ranks equal parts. Set it once, outside `ranks`, with no `share`.",
                odd,
            )
        if self.block.group_size is not None:
            self._require_divisor(min(self.block.group_size, size), size)
            if min(self.block.group_size, size) != shards:
                raise job.refusal(
                    _GROUP_SIZE, f"FSDP has sharded the model among {shards} ranks. Remove this key."
                )

    def _require_divisor(self, size: int, ranks: int) -> None:
        if ranks % size:
            divisors = [str(other) for other in range(1, ranks + 1) if ranks % other == 0]
            raise self.job.refusal(
                _GROUP_SIZE,
                f"{ranks} ranks do not divide into groups of {size}. "
                f"Use one of {', '.join(divisors)}, or another number of ranks.",
            )

    def _in_groups(self, ownership: Ownership, size: int) -> Ownership:
        job = self.job
        if size > ownership.size:
            where = job.resolution.where(job.having(self.key)[0], _GROUP_SIZE)
            job.warnings.append(
                f"{where}: {_GROUP_SIZE} is {size}, and this run has only {ownership.size}, so all its ranks "
                "are one group."
            )
        if size >= ownership.size:
            return ownership
        self._require_divisor(size, ownership.size)
        assert ownership.shares is not None
        for key, values, why in (
            ("sharded.share", ownership.shares, "hold the same part of the state"),
            ("kernel", [settings.kernel for settings in job.settings], "must round their updates alike"),
            ("offload", [settings.offload for settings in job.settings], "must round their updates alike"),
            ("lars", [settings.lars for settings in job.settings], "must make the same update"),
        ):
            for position in range(size):
                job.require_equal(
                    key,
                    {index: values[index] for index in range(position, ownership.size, size)},
                    f"With `{_GROUP_SIZE}: {size}`, the ranks at one position in their groups {why}. Set it "
                    'alike for them, as the selector "local:0" does where a group is a host.',
                )
        if size == 1:
            return replace(ownership, shares=None, mirrors=frozenset())
        # Over a whole bucket, a kernel's threads divide the work at other points than over a part of it.
        relayed = any((index + size) % ownership.size not in ownership.mirrors for index in ownership.mirrors)
        return replace(ownership, group_size=size, relayed=relayed)

    def describe(self, index: int) -> str | None:
        block = self.blocks[index]
        if block is None:
            return "whole state (owns a share of 1)"
        return label(self.key, {"stage": block.stage} | block.model_dump(exclude_defaults=True))

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        if plan._ownership.relayed:
            yield "The groups may round an update differently, so all adopt the new weights of the first."
        if self.block.stage == 2 and plan._ownership.sharded and not plan._policy.consumers:
            yield "`.grad` stays a DTensor, so only the state is sharded, unless `overlap` is into forward."
        if workload.ddp and self.block.stage == 2:
            yield (
                "DDP keeps its own full gradient buckets, so stage 2 frees no gradient memory. "
                "Pass the plain module to wrap() to free it."
            )


def allow_for_hardware(job: Job, ownership: Ownership, arithmetic: Sequence[Any]) -> Ownership:
    """Give each element one owner where ranks may round differently, whether or not the stage is on."""
    if any(own != arithmetic[index % ownership.owners] for index, own in enumerate(arithmetic)):
        ownership = replace(ownership, relayed=True)
        job.warnings.append(
            "The groups of `sharded.group_size` differ in processor, thread count or torch version. To keep "
            "the replicas identical, the first group sends its new weights to the others."
        )
    if len(set(arithmetic)) > 1 and not ownership.sharded and not ownership.drifts:
        ownership = replace(
            ownership, shares=(1.0,) * ownership.size, mirrors=frozenset(range(ownership.size))
        )
        job.warnings.append(
            "The ranks differ in processor, thread count or torch version, so they may round an update "
            "differently. To keep the replicas identical, each element's new value comes from one rank. "
            "`sharded: true` does that with less memory."
        )
    return ownership

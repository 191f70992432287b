"""Gradients and new weights travel as 8-bit codes. kernels/blocks.py has the arithmetic."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from distopt.fields import Block
from distopt.fields.values import MissingKey, as_word, is_off
from distopt.meta.stage import Conflict, Hardware, Stage, Workload
from distopt.plan import BLOCK, BLOCK_BYTES, ITEM_BYTES, ElementState, Plan, Policy, Wire

_GRADIENTS, _WEIGHTS = "compress.gradients", "compress.weights"
_AS_THE_WEIGHTS = {dtype: dtype for dtype in ITEM_BYTES}
EXACT, SHOWN = "distopt_exact_weight", "distopt_shown_weight"
"""The owner's weights, which updates move, and the model's as distopt last left them. An element of the model
that differs from the second has been edited."""


class Codes(Wire):
    alignment = BLOCK
    to_owners = True
    element_state = (ElementState(EXACT, _AS_THE_WEIGHTS), ElementState(SHOWN, _AS_THE_WEIGHTS))
    bucket = "distopt.meta.buckets.compress:CodedBucket"

    def nbytes(self, numel: Any, dtype: str) -> Any:
        return numel * BLOCK_BYTES // BLOCK

    def around(self, transport: Any, spans: Sequence[tuple[int, int]], size: int, like: Sequence[Any]) -> Any:
        from distopt.kernels.blocks import filled_blocks
        from distopt.kernels.codecs import codec_for
        from distopt.transport.coded import CodedSums

        return CodedSums(transport, codec_for(*like), filled_blocks(spans, size, like[0]))


class CompressBlock(Block):
    """Send 8 bits for each number, for a slow link. This changes the result. Give one key or both."""

    model_config = ConfigDict(json_schema_extra={"oneRequired": ["gradients", "weights"]})

    gradients: Literal["int8"] | None = Field(None, description="Round each rank's gradient before the sum.")
    weights: Literal["int8"] | None = Field(
        None, description="Send the change of each weight, rounded. The rest follows later. Needs `sharded`."
    )

    @field_validator("gradients", "weights", mode="before")
    @classmethod
    def _format_name(cls, value: Any) -> Any:
        return None if is_off(value) else as_word(str(value)).removeprefix("torch.")

    @model_validator(mode="after")
    def _has_work(self) -> "CompressBlock":
        if self.gradients is None and self.weights is None:
            raise MissingKey(
                "it does not say what to compress. Add `gradients: int8`, `weights: int8` or both."
            )
        return self


class Compress(Stage[CompressBlock]):
    key = "compress"
    schema = CompressBlock
    position = 130
    conflicts = (
        Conflict(
            _GRADIENTS, "precision.reduce_dtype", "both say how gradients travel. Remove one of the two."
        ),
        Conflict(_GRADIENTS, "local_sgd", "under that, no gradients travel. Turn one of the two off."),
        Conflict(_WEIGHTS, "local_sgd", "under that, no rank owns any weights. Turn one of the two off."),
        Conflict(
            _WEIGHTS,
            "offload",
            "the exact weights would have to stay on the device. Remove `weights`, or turn `offload` off.",
        ),
    )
    element_state = Codes.element_state

    def shape(self, policy: Policy) -> Policy:
        if policy.split.fsdp and self.block.weights:
            raise self.job.refusal(
                _WEIGHTS,
                "under FSDP no rank keeps the weights to which a change could be added. Remove this key.",
            )
        if 0 < policy.split.fsdp * policy.split.ranks_per_batch < len(self.blocks):
            raise self.job.refusal(
                _GRADIENTS,
                "under hybrid sharding, FSDP adds up the groups' gradients itself. Shard over all ranks, or "
                "use `precision.reduce_dtype`.",
            )
        ownership = policy.ownership
        if self.block.gradients:
            policy = replace(policy, gradients=Codes())
        if not self.block.weights:
            return policy
        if whole := sorted(set(range(ownership.size)) - set(self.job.having("sharded"))):
            raise self.job.refusal(
                _WEIGHTS,
                "only owners send weights, so this needs `sharded` on every rank. Turn that on, or remove "
                "this key.",
                whole,
            )
        several_groups = ownership.groups > 1 or ownership.shares is None  # Groups of one rank shard nothing.
        if several_groups and not self.block.gradients:
            raise self.job.refusal(
                _WEIGHTS,
                "with `sharded.group_size`, only gradients are compressed, on their way between the groups. "
                "Use `gradients: int8` in its place.",
            )
        return replace(policy, weights=Codes())

    def fit(self, policy: Policy, hardware: Hardware) -> Policy:
        self._one_host = hardware.one_host
        return policy

    def check(self, workload: Workload) -> None:
        if workload.comm_hook and self.block.gradients:
            raise self.job.refusal(_GRADIENTS, "the `comm_hook` does the reducing. Drop one of the two.")

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        buckets = plan._buckets
        gradients, weights = (
            Codes() in {b.gradients for b in buckets} or bool(plan._policy.split.fsdp),
            Codes() in {b.weights for b in buckets},
        )
        if not (gradients or weights):
            yield "Nothing that `compress` would round travels here, so it changes nothing."
            return
        what = "Gradients and weights" if gradients and weights else "Gradients" if gradients else "Weights"
        where = " between the groups" if plan._ownership.groups > 1 else ""
        yield f"{what} travel{where} as int8, which changes the result a little."
        if self.block.weights and not weights:
            yield "With this `sharded.group_size`, the weights stay exact."
        if self._one_host and plan._setting.transport == "shared_memory":
            yield "All ranks share memory, so `compress` has nothing to gain here, and only costs time."
        if exact := [bucket for bucket in buckets if (bucket.sparse or bucket.block) and not bucket.local]:
            name = workload.specs[exact[0].slots[0].param].name
            yield f"Sparse tables and cuDNN's RNNs are not compressed, and so {name} is not."

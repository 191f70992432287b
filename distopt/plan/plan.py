"""The printable plan: what runs where, and what it costs in memory and traffic."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from distopt.fields import format_ranks
from distopt.plan import matrices
from distopt.plan.layout import BucketPlan, ParamSpec, Setting, is_dealt, make_buckets
from distopt.plan.memory import Memory, owned_lengths
from distopt.plan.ownership import few_owners
from distopt.plan.policy import Policy
from distopt.plan.wire import ITEM_BYTES, Wire

_LISTED = 16


class Plan:
    """What runs where. Print it; its public attributes are the figures in that text."""

    def __init__(
        self,
        specs: Sequence[ParamSpec],
        policy: Policy,
        setting: Setting,
        ranks: Sequence[int],
        heading: Sequence[str] = (),
    ) -> None:
        self._specs = specs
        self._policy, self._ownership = policy, policy.ownership
        self._setting = setting
        self._ranks = ranks
        self._buckets = make_buckets(specs, policy, setting)
        self._heading = heading
        self._notes = [*self._spread_notes(), *self._state_notes(), *self._matrix_notes()]

    def _spread_notes(self) -> Iterator[str]:
        for spread, count in Counter(spec.spread for spec in self._specs).items():
            if spread is not None:
                holders = format_ranks([self._ranks[rank] for rank in spread.holders(0)])
                yield (
                    f"Under {spread.cause.value}, {count} tensors have {spread.count} different parts, the "
                    f"first on {holders}. The figures above count one part of each."
                )

    def _state_notes(self) -> Iterator[str]:
        """A compact format may come from the strategy, or from the optimizer's own argument."""
        formats, names = set(), []
        for bucket in self._buckets:
            spec = self._specs[bucket.slots[0].param]
            asked = self._policy.columns.state_format or spec.state_format
            if asked in ("bf16", "int8") and bucket.optimizer is not None and spec.states is not None:
                if asked == bucket.state_format:
                    formats.add(asked)
                else:
                    names.append(spec.name)
        if formats:
            listed = " and ".join(sorted(formats))
            yield f"The state is stored as {listed}, which changes the result a little."
        if names:
            yield f"Sparse tables, row-wise sums and cuDNN's RNNs keep fp32 state, as {names[0]} does."

    def _matrix_notes(self) -> Iterator[str]:
        if any(self.operations):
            most, mean = max(self.operations), sum(self.operations) / len(self.operations)
            yield f"Muon's busiest rank makes {most:.3g} operations, {most / mean:.2f} times the mean."

    @cached_property
    def operations(self) -> tuple[int, ...]:
        """The multiplications and additions of each rank's Newton-Schulz iterations, in their plain form."""
        ranks = np.arange(self._ownership.size)
        totals, mirrors = np.zeros(len(ranks)), np.isin(ranks, list(self._ownership.mirrors))
        for bucket in (
            one for one in self._buckets if not one.frozen and self._specs[one.slots[0].param].cost
        ):
            spread = bucket.spread
            places = np.array(spread.places if spread else ranks) % (len(bucket.cuts) - 1)
            members = ranks
            if spread and len(matrices.team(spread, self._policy, 0)) < len(ranks):
                members = np.unique(spread.parts, return_inverse=True)[1]
            for index, slot in enumerate(bucket.slots):
                works = mirrors | (not bucket.sharded) | (places == bucket.owners(slot).start)
                works &= members == bucket.computers[index] if bucket.computers else True
                totals += works * float(self._specs[slot.param].cost)
        return tuple(map(int, totals))

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self._buckets, self._specs, self._policy, self._setting)

    @property
    def state_bytes(self) -> tuple[int, ...]:
        """The optimizer's and the stages' state on each rank's device, without an unknown optimizer's."""
        return self._memory.on_device

    @property
    def host_bytes(self) -> tuple[int, ...]:
        """What `offload` keeps on each rank's host: the state, and pinned gradients and weights."""
        return self._memory.on_host

    @property
    def pinned_bytes(self) -> tuple[int, ...]:
        """The part of `host_bytes` that is pinned."""
        return self._memory.pinned

    @property
    def gradient_bytes(self) -> tuple[int, ...]:
        """The memory on each rank's device in which dense gradients wait for the update."""
        return self._memory.gradients

    @property
    def scratch_bytes(self) -> tuple[int, ...]:
        """The buffers on each rank's device through which gradients pass on their way to the other ranks."""
        return self._memory.scratch

    @property
    def unsharded_state_bytes(self) -> int:
        """What each rank would hold without sharding."""
        return self._memory.unsharded

    @cached_property
    def sent_bytes(self) -> tuple[int, ...]:
        """Dense gradients and weights that each rank sends for one backward and one update."""
        totals = self._sent_across.copy()
        for bucket in self._travelling():
            owned, size = owned_lengths(bucket, len(self._ranks)), len(bucket.cuts) - 1
            to_owners, from_owner = bucket.size - owned, owned * (size - 1)
            wire = bucket.gradients if self._ownership.groups == 1 else Wire()  # Or it serves between groups.
            # Gloo's own reduce-scatter is an all-reduce.
            scatters = self._setting.direct or self._setting.backend != "gloo" or wire.to_owners
            gathered = 2 * bucket.size * (size - 1) // size if self._all_reduces(bucket) else from_owner
            gradients = to_owners if bucket.scatter and scatters else to_owners + gathered
            if self._all_reduces(bucket) and not wire.to_owners:
                gradients = gathered
            totals += wire.nbytes(gradients, bucket.wire_dtype)
            if bucket.sharded:
                totals += bucket.weights.nbytes(gathered, bucket.dtype)
        return tuple(totals.tolist())

    def _all_reduces(self, bucket: BucketPlan) -> bool:
        uneven = not self._setting.direct and not isinstance(bucket.cuts, range)
        return uneven and few_owners(bucket.cuts) is None

    @cached_property
    def _sent_across(self) -> np.ndarray:
        """What each rank sends to other groups."""
        size, groups = self._ownership.size, self._ownership.groups
        totals, group = np.zeros(size, dtype=np.int64), np.arange(size) // self._ownership.owners
        for bucket in self._travelling() if groups > 1 else ():
            owned = owned_lengths(bucket, len(self._ranks))
            summed = owned * (group + 1) // groups - owned * group // groups
            totals += bucket.gradients.nbytes(owned + summed * (groups - 2), bucket.wire_dtype)
            if self._ownership.relayed and bucket.sharded:
                totals += (group == 0) * owned * (groups - 1) * ITEM_BYTES[bucket.dtype]
        return totals

    def _travelling(self) -> list[BucketPlan]:
        dense = (bucket for bucket in self._buckets if not (bucket.local or bucket.frozen or bucket.sparse))
        return [bucket for bucket in dense if not (bucket.spread and bucket.spread.averaged)]

    def _owned_names(self) -> dict[int, list[str]]:
        """The parameters that each rank of the first group owns all or a part of."""
        names: dict[int, list[str]] = {rank: [] for rank in range(self._ownership.owners)}
        for bucket in self._buckets:
            for slot in bucket.slots if bucket.sharded else ():
                for owner in bucket.owners(slot):
                    if bucket.cuts[owner] < bucket.cuts[owner + 1]:
                        names[owner].append(self._specs[slot.param].name)
        return names

    def __repr__(self) -> str:
        lines = [
            *self._heading,
            "",
            *self._summary(),
            "",
            *self._table(),
            "",
            *self._beside_state(),
            self._traffic(),
        ]
        return "\n".join(lines + [f"note: {note}" for note in self._notes])

    def _summary(self) -> list[str]:
        numel = sum(spec.numel for spec in self._specs)
        consumed = any(bucket.consumed for bucket in self._buckets)
        buckets = "1 bucket" if len(self._buckets) == 1 else f"{len(self._buckets)} buckets"
        transport = self._setting.transport
        if not self._setting.direct:
            transport += f" ({self._setting.backend})"
        size, factor = show_bytes(self._setting.bucket_bytes), self._setting.matrix_factor
        if factor > 1 and any(s.cost and not (s.place or is_dealt(s, self._policy)) for s in self._specs):
            size += f", or {show_bytes(self._setting.bucket_bytes * factor)} for Muon"
        return [
            f"{len(self._specs)} tensors with {numel:,} elements in {buckets} of about "
            f"{size}; transport: {transport}",
            f".grad is consumed by {self._policy.consumed_by}"
            if consumed
            else f".grad holds the average, as under {'FSDP2' if self._policy.split.fsdp else 'DDP'}",
        ]

    def _table(self) -> list[str]:
        sharded = [bucket for bucket in self._buckets if bucket.sharded]
        owned = sum(
            (owned_lengths(bucket, len(self._ranks)) for bucket in sharded), np.zeros(self._ownership.size)
        )
        whole = sum(bucket.size for bucket in sharded)
        rows = [("rank", "owns", "state", "sends per update", "on the host")]
        for index, rank in enumerate(self._ranks[:_LISTED]):
            fraction = owned[index] / (whole or 1)
            part = (
                f"{fraction:.{3 if 0 < fraction < 0.01 else 1}%}"
                if sharded
                else "its part"
                if self._policy.split
                else "a copy"
            )
            state, sent, host = (own[index] for own in (self.state_bytes, self.sent_bytes, self.host_bytes))
            rows.append((str(rank), part, show_bytes(state), show_bytes(sent), show_bytes(host)))
        layout = "{:>6}  {:>7}  {:>10}  {:>16}" + ("  {:>12}" if any(self.host_bytes) else "")
        lines = [layout.format(*row) for row in rows]
        if any(self.host_bytes):
            pinned = show_bytes(max(self.pinned_bytes))
            lines.append(f"`state` is what stays on the device. On a host, up to {pinned} is pinned.")
        if len(self._ranks) > _LISTED:
            most = show_bytes(max(self.state_bytes[_LISTED:]))
            lines.append(f"  {format_ranks(self._ranks[_LISTED:])}: at most {most} of state each")
            if any(self.host_bytes):
                lines[-1] += f", and {show_bytes(max(self.host_bytes[_LISTED:]))} on the host"
        if self._policy.split and not sharded:
            return lines
        return [*lines, f"Unsharded, each rank would hold {show_bytes(self.unsharded_state_bytes)} of state."]

    def _beside_state(self) -> Iterator[str]:
        gradients, scratch = (show_bytes(max(own)) for own in (self.gradient_bytes, self.scratch_bytes))
        yield f"Beside its state, a rank keeps up to {gradients} of gradients and {scratch} of scratch."
        if cut := [self._specs[b.slots[0].param].name for b in self._buckets if b.portions > 1 and b.staged]:
            yield f"Oversized tensors, such as {cut[0]}, pass through it in portions."
        if self._setting.direct and any(self.scratch_bytes):
            yield "Large gradients are sent from where they lie, so most of that scratch is never touched."

    def _traffic(self) -> str:
        ddp = 0
        for bucket in self._travelling():
            senders = self._ownership.size - (bucket.spread.count if bucket.spread else 1)
            numel = sum(slot.stop - slot.start for slot in bucket.slots)
            ddp += 2 * senders * numel * ITEM_BYTES[bucket.dtype]
        if not ddp:
            if self._policy.split.fsdp:
                return "Traffic: FSDP sends the weights and the gradients, which these figures leave out."
            where = ", but in the model itself" if self._policy.split else ""
            return f"Traffic: no dense gradients travel{where}."
        text = f"Traffic: {sum(self.sent_bytes) / ddp:.2f} times that of DDP."
        if any(bucket.sharded and not bucket.scatter for bucket in self._travelling()):
            cost = "1.5 times as much" if self._ownership.groups == 1 else "more"
            text += f" Every rank receives the whole gradient and then the weights, which costs {cost};"
            cause = "a rank that keeps the whole state" if self._ownership.mirrors else "stage 1 alone"
            text += f" {cause} needs that."
        if any(map(self._all_reduces, self._travelling())):
            text += " Unequal parts among so many owners take an all-reduce each way;"
            text += " equal shares or `sharded.group_size` avoid that."
        if self._ownership.groups > 1:
            across = self._sent_across.sum() / sum(self.sent_bytes)
            text += (
                f" The state is sharded within each of {self._ownership.groups} groups of "
                f"{self._ownership.owners} ranks, and {across:.0%} of the traffic is between groups."
            )
        return text


def show_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"

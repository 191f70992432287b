"""A bucket's update by a rule that distopt knows: kernel calls that are bound once, and then replayed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.kernels.compact import NOISY, origin
from distopt.kernels.interface import MOST_ADDENDS, Batch, Compact, Kernel, Scaling, Trust
from distopt.meta.stage import Recipe
from distopt.plan import ParamSpec, Piece
from distopt.plan.layout import align
from distopt.runtime.buckets.optimizer import BucketOptimizer, Updated
from distopt.runtime.buckets.reducer import Unsummed
from distopt.runtime.buckets.store import Entry, Store
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs
from distopt.runtime.core.profiling import phase
from distopt.runtime.core.tensors import to_device, widest_float
from distopt.runtime.shard import MOMENTUM
from distopt.transport import Addends, Chunk, Prepared, Squares, Steps, Transport, complete

_UNSCALED = Scaling()


@dataclass
class _Call:
    """One kernel call: the pieces of one group that have one recipe."""

    group: int
    recipe: Recipe | None
    batch: Batch
    slots: Tensor
    owned: Tensor | None
    """Which of the pieces this rank owns, if it mirrors some, or is in a group after the first."""


class KernelBucketOptimizer(BucketOptimizer):
    """With `copies`, the kernel also writes the new weights into those buffers of the other ranks."""

    uses_kernel = True
    """Only a kernel takes factors and addends in its pass."""

    def __init__(
        self,
        store: Store,
        specs: Sequence[ParamSpec],
        context: RankContext,
        kernel: Kernel,
        copies: Sequence[Tensor],
    ) -> None:
        super().__init__(store, specs, context)
        plan = self.plan
        self.kernel, self._copies = kernel, [other[store.start : store.stop] for other in copies]
        self.steps = torch.zeros(len(specs), dtype=torch.float32, device=store.device)
        self._names: dict[int, set[str]] = {spec.group: set() for spec in specs}
        self._allocated_for: Sequence[Mapping[str, float]] | None = None
        # Slots with one label have always been updated together, so the host knows that their counts agree.
        self._labels = np.zeros(len(specs), np.int64)
        self._calls, self._kept_address = Prepared(), 0
        self._fuses = kernel.fuses and not any(spec.layerwise or spec.sparse for spec in specs)
        if plan.sharded:
            self._pieces = plan.pieces(store.start, *plan.owned(self.holders.rank), store.stop)
        else:
            whole = (
                Piece(index, slot.start, slot.stop, self.holders.rank)
                for index, slot in enumerate(plan.slots)
            )
            self._pieces = [piece for piece in whole if piece.start < piece.stop]
        # The holders of a smaller part go by the largest, so that all of them make the same sums.
        rooms = (
            slot._replace(stop=slot.start + spec.room) for slot, spec in zip(plan.slots, specs, strict=True)
        )
        self._cut = plan.sharded and any(len(plan.owners(room)) > 1 for room in rooms)
        self._shares_norms = specs[0].layerwise and (self._cut or self.holders.across is not None)
        widened = store.dtype != store.weights.dtype and not plan.consumed
        if widened:
            context.scratch.reserve("wide", store.dtype, len(store.weights))
        self.pauses = self._shares_norms and self._cut and not widened and context.over_a_link

    def allocate(self, states: Sequence[Mapping[str, float]]) -> None:
        super().allocate(states)
        for group, names in self._names.items():
            wanted = states[group]
            if wanted.keys() <= names:
                continue
            slots = [slot for slot, spec in enumerate(self.specs) if spec.group == group]
            for name in wanted.keys() - names:
                self.store.allocate(name, slots, wanted[name])
            if not names:
                # The first momentum step is the one that makes the buffer.
                self.steps.index_fill_(0, to_device(slots, torch.int64, self.store.device), 0)
            names.update(wanted)
            self._calls = Prepared()
        self._allocated_for = states

    def has(self, name: str, slot: int) -> bool:
        return name in self._names[self.specs[slot].group] or super().has(name, slot)

    def entry(self, slot: int) -> Entry:
        return {
            "step": self.steps[slot],
            **self.store.entry(slot, sorted(self._names[self.specs[slot].group])),
        }

    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyperparams) -> None:
        store, steps = self.store, [float(entry["step"]) for entry in entries]
        states = [dict(wanted) for wanted in hyper.states]
        for spec, entry in zip(self.specs, entries, strict=True):
            if MOMENTUM in entry:  # SGD keeps its buffer while a scheduler holds the momentum at 0.
                states[spec.group][MOMENTUM] = 0.0
        if not self.plan.frozen or store.of_optimizer or any(steps):
            self.allocate(states)
        for slot, entry in enumerate(entries):
            group = self.specs[slot].group
            for name in self._names[group]:
                if name in entry:
                    store.write(name, slot, entry)
                else:
                    store.allocate(name, [slot], hyper.states[group].get(name, 0.0))
        self.steps.copy_(torch.tensor(steps, device="cpu"))
        self._tell_apart(np.unique(steps, return_inverse=True)[1])
        store.load_for_stages(entries)
        self._calls = Prepared()

    def edit(self, slot: int, changed: Entry, removed: Collection[str], hyper: Hyperparams) -> None:
        group, store = self.specs[slot].group, self.store
        if changed:
            self.allocate(hyper.states)
        for name in self._names[group].intersection(removed):
            store.allocate(name, [slot], hyper.states[group].get(name, 0.0))
        for name in changed.keys() & {*self._names[group], *store.of_stages}:
            store.field(name, slot).copy_(changed[name])
        # torch's SGD knows its first step by the missing buffer.
        if "step" in changed or "step" in removed or MOMENTUM in removed:
            self.steps[slot].fill_(changed.get("step", 0))
        if MOMENTUM in changed:
            self.steps[slot].clamp_(min=1)
        self.expect_edited_counts()

    def _tell_apart(self, labels: np.ndarray) -> None:
        """Slots that differ in these labels may have other counts from now on."""
        self._labels = np.unique(self._labels * len(self.specs) + labels, return_inverse=True)[1]

    def expect_edited_counts(self) -> None:
        """To look at them would make the host wait, and no version tells of an edit through `.data`."""
        self._labels = np.arange(len(self.specs))

    def count(self, used: Bits, args: UpdateArgs) -> Tensor | None:
        if args.hyper.states != self._allocated_for:
            self.allocate(args.hyper.states)
        if used == self.all_slots:
            return self.steps
        self._tell_apart(flags := np.array(list(bits.flags(used, len(self.specs)))))
        self.steps.add_(to_device(flags, torch.float32, self.store.device) * args.applied)
        return None

    def _begin(self, used: Bits) -> tuple[Bits, bytes]:
        """Before an update. Returns what its kernel calls depend on."""
        self.store.start_from_weights()
        return used, self._labels.tobytes()

    def apply(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        if isinstance(grad, Unsummed):
            self._add_and_update(grad, used, args)
        elif grad is not None and used:
            yield from self._update(grad, used, args)
        return [Updated(self.store, grad is not None and used == self.all_slots and not self.plan.sparse)]

    def _update(self, grad: Tensor, used: Bits, args: UpdateArgs) -> Iterable[None]:
        variant, hyper = self._begin(used), args.hyper
        if grad.dtype != self.store.dtype and not self.kernel.widens:
            grad = self.context.scratch.get("wide", self.store.dtype, grad.numel()).copy_(grad)
        if not self.plan.consumed and grad.data_ptr() != self._kept_address:
            # The calls would keep the memory of an earlier `.grad` alive.
            self._calls, self._kept_address = Prepared(), grad.data_ptr()
        layerwise = []
        for part, (slots, scaling) in enumerate(args.scalings(grad, used)):
            key = (grad.data_ptr(), variant, slots)
            for call in self._calls.get(("apply", part), key, self._bind, grad, slots, hyper):
                options = hyper.options[call.group]
                assert options is not None
                trust = call.recipe(options) if call.recipe else hyper.trusts[call.group]
                if trust is None:
                    self.kernel.update(options, call.batch, scaling)
                else:
                    layerwise.append((call, options, trust, scaling))
        return self._adapt(layerwise, args.step) if layerwise or self._shares_norms else ()

    def takes_factors(self, grad: Tensor) -> bool:
        return self.uses_kernel and grad.dtype != torch.float64

    def forget_gradients(self) -> None:
        self._calls = Prepared()

    def takes_addends(self, hyper: Hyperparams, count: int) -> bool:
        return self.uses_kernel and self._fuses and 2 <= count <= MOST_ADDENDS + 1 and not any(hyper.trusts)

    def _add_and_update(self, grad: Unsummed, used: Bits, args: UpdateArgs) -> None:
        variant, hyper = (self._begin(used), bool(self.context.chain.observers)), args.hyper
        for chunk in grad.chunks:
            calls = self._calls.get(chunk.start, (chunk.place(), variant), self._bind_sum, chunk, used, hyper)
            with phase("update"):
                for group, batch, addends, squares in calls:
                    options = hyper.options[group]
                    assert options is not None
                    batch.grads, *batch.addends = addends.terms(chunk)
                    batch.factors = chunk.factors
                    self.kernel.update(options, batch, _UNSCALED)
                    batch.grads = []  # Some may be autograd's own tensors.
                    grad.squares.extend(squares)

    def _adapt(self, calls: list[tuple[_Call, Any, Trust, Scaling]], step: int) -> Iterator[None]:
        measure = self.kernel.measure
        squares = [measure(options, trust, call.batch, scaling) for call, options, trust, scaling in calls]
        if self._shares_norms:
            device = self.store.device
            table = torch.zeros((len(self.specs), 2), dtype=widest_float(device), device=device)
            for (call, *_), part in zip(calls, squares, strict=True):
                own = call.owned if self._cut and call.owned is not None else slice(None)
                table.index_copy_(0, call.slots[own], part[own].to(table.dtype))
            table = table.to(self.context.device)  # The transport may be unable to read the host's memory.
            what = f"the norms of {self.specs[0].name}'s bucket in step {step}"
            if self._cut:
                yield from self._summing(self.holders.transport, table, what, bool(self.pauses))
            if self.holders.across is not None:
                yield from self._summing(self.holders.across, table, what, False)
            table = table.to(device)
            squares = [table[call.slots] for call, *_ in calls]
        for (call, options, trust, scaling), whole in zip(calls, squares, strict=True):
            self.kernel.adapt(options, trust, call.batch, scaling, whole)

    def _summing(self, transport: Transport, table: Tensor, what: str, pause: bool) -> Iterator[None]:
        with self.context.waiting():
            steps = iter(transport.summing_small(table, what))
            next(steps, None)
        if pause:
            yield
        with self.context.waiting():
            complete(steps)

    def _runs(
        self, used: Bits, hyper: Hyperparams, apart: bool = False
    ) -> dict[tuple[int, Recipe | None], list[Piece]]:
        """The used pieces, by group and recipe. They stay `apart` where each is to be measured."""
        runs: dict[tuple[int, Recipe | None], list[Piece]] = defaultdict(list)
        apart |= self.plan.state_format in NOISY  # Each tensor has its own groups and noise.
        for piece in self._pieces:
            if not used >> piece.slot & 1:
                continue
            spec = self.specs[piece.slot]
            recipe = self.context.chain.recipe(spec, self.holders.members[piece.owner])
            run = runs[spec.group, recipe]
            if recipe is None and hyper.trusts[spec.group] is None and not apart:
                # Elementwise, neighbours with one step count are one range, padding and all.
                if not self.plan.block:
                    piece = piece._replace(stop=align(piece.stop, self.plan.alignment))
                if (
                    run
                    and run[-1].stop == piece.start
                    and self._labels[run[-1].slot] == self._labels[piece.slot]
                ):
                    piece = run.pop()._replace(stop=piece.stop)
            run.append(piece)
        return runs

    def _bind(self, grad: Tensor, used: Bits, hyper: Hyperparams) -> list[_Call]:
        calls = []
        for (group, recipe), run in self._runs(used, hyper).items():
            slots = [piece.slot for piece in run]
            owned = [position for position, piece in enumerate(run) if piece.owner == self.holders.rank]
            batch = self._batch(group, [(piece.start, piece.stop) for piece in run], slots, grad)
            device = self.store.device
            some = None if len(owned) == len(run) else to_device(owned, torch.int64, device)
            calls.append(_Call(group, recipe, batch, to_device(slots, torch.int64, device), some))
        return calls

    def _bind_sum(
        self, chunk: Chunk, used: Bits, hyper: Hyperparams
    ) -> list[tuple[int, Batch, Addends, list[Squares]]]:
        """For each group, a batch without gradients, where in such a chunk those are, and their norms."""
        calls, measures = [], bool(self.context.chain.observers)
        for (group, _), run in self._runs(used, hyper, apart=measures).items():
            addends = Addends(chunk, [(piece.start, piece.stop) for piece in run])
            if addends.bounds:
                slots = [run[origin].slot for origin in addends.origins]
                batch, squares = self._batch(group, addends.bounds, slots, None), []
                if measures:
                    batch.squares = torch.zeros(len(slots), 2, dtype=torch.float64, device="cpu")
                    squares.append(Squares(np.array(slots, np.intp), batch.squares.numpy()[:, 0]))
                calls.append((group, batch, addends, squares))
        return calls

    def _batch(
        self, group: int, ranges: list[tuple[int, int]], slots: list[int], grad: Tensor | None
    ) -> Batch:
        store = self.store
        parts = [slice(start - store.start, stop - store.start) for start, stop in ranges]

        def cut(held: Tensor) -> list[Tensor]:
            return [held[part] for part in parts]

        state, scales, compact = {}, {}, None
        for name in self._names[group]:
            columns = [store.of_optimizer[name][part] for part in parts]
            state[name] = [column.stored for column in columns]
            if own := [column.scales for column in columns if column.scales is not None]:
                scales[name] = own
        if self.plan.state_format or self.plan.packed:
            places = zip(slots, ranges, strict=True)
            origins = [
                origin(self.specs[s].name, first - self.plan.slots[s].start) for s, (first, _) in places
            ]
            compact = Compact(origins, scales)
        return Batch(
            params=cut(store.weights),
            grads=[] if grad is None else cut(grad),
            state=state,
            compact=compact,
            steps=[self.steps[slot] for slot in slots],
            masters=None if store.masters is None else cut(store.masters),
            copies=list(map(cut, self._copies)),
            scratch_grads=self.may_spoil,
        )

"""A bucket's update by a rule that distopt knows, on flat state."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.kernels.interface import MOST_ADDENDS, Batch, Kernel, Scaling, Trust
from distopt.meta.stage import Recipe
from distopt.plan import BucketPlan, ParamSpec, Piece
from distopt.plan.layout import align
from distopt.runtime.hyper import Hyper, Order
from distopt.runtime.memory import Form, Recent, to_device, widest_float
from distopt.runtime.phases import phase
from distopt.runtime.shard import MOMENTUM, SHARD
from distopt.runtime.site import Site
from distopt.runtime.updater import Updater
from distopt.transport import Addends


@dataclass
class _Call:
    """One kernel call: the pieces of one group that have one recipe."""

    group: int
    recipe: Recipe | None
    batch: Batch
    slots: Tensor
    owned: Tensor
    """Which of the pieces this rank owns, rather than mirrors or has in a group after the first."""


class FlatUpdater(Updater):
    def __init__(
        self,
        plan: BucketPlan,
        specs: Sequence[ParamSpec],
        forms: Sequence[Form],
        weights: Tensor,
        site: Site,
        kernel: Kernel,
        copies: Sequence[Tensor],
    ) -> None:
        super().__init__(plan, specs, forms, weights, site)
        self.kernel, self._copies = kernel, copies
        self.state: dict[str, Tensor] = {}
        self.steps = torch.zeros(len(specs), dtype=torch.float32, device=site.device)
        self._names: dict[int, set[str]] = {spec.group: set() for spec in specs}
        # Slots with one label have always been updated together, so the host knows that their counts agree.
        self._labels = np.zeros(len(specs), np.int64)
        self._calls, self._sum_calls = Recent(), Recent()
        self._elementwise = not any(spec.layerwise or spec.sparse for spec in specs)
        if plan.sharded:
            self._pieces = plan.pieces(self.start, *plan.owned(site.rank), self.stop)
        else:
            whole = (Piece(index, slot.start, slot.stop, site.rank) for index, slot in enumerate(plan.slots))
            self._pieces = [piece for piece in whole if piece.start < piece.stop]
        cut = plan.sharded and any(len(plan.owners(slot)) > 1 for slot in plan.slots)
        self._shares_norms = cut and specs[0].layerwise
        if self.dtype != weights.dtype and not plan.consumed:
            site.scratch.reserve("wide", self.dtype, self.stop - self.start)

    def allocate(self, states: Sequence[Mapping[str, float]]) -> None:
        """Create the state that the groups need now, such as a buffer once momentum is turned on."""
        self.make_masters()
        for group, names in self._names.items():
            wanted = states[group]
            if wanted.keys() <= names:
                continue
            slots = [slot for slot, spec in enumerate(self.specs) if spec.group == group]
            for name in wanted.keys() - names:
                if name not in self.state:
                    self.state[name] = self.weights.new_zeros(self.stop - self.start, dtype=self.dtype)
                for slot in slots:
                    self.part(self.state[name], slot).fill_(wanted[name])
            if not names:
                # The first momentum step is the one that makes the buffer.
                self.steps.index_fill_(0, to_device(slots, torch.int64, self.site.device), 0)
            names.update(wanted)
            self._calls, self._sum_calls = Recent(), Recent()
            self.revision += 1

    def entry(self, slot: int) -> dict[str, Any]:
        names = sorted(self._names[self.specs[slot].group])
        tensors = {name: self._shown(self.state[name], slot) for name in names}
        return {"step": self.steps[slot], **tensors, **super().entry(slot)}

    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyper) -> None:
        steps = [float(entry["step"]) for entry in entries]
        states = [dict(wanted) for wanted in hyper.states]
        for spec, entry in zip(self.specs, entries, strict=True):
            if MOMENTUM in entry:  # SGD keeps its buffer while a scheduler holds the momentum at 0.
                states[spec.group][MOMENTUM] = 0.0
        if not self.plan.frozen or self.state or any(steps):
            self.allocate(states)
        for slot, entry in enumerate(entries):
            group = self.specs[slot].group
            for name in self._names[group]:
                if name in entry:
                    self._write(self.state[name], slot, entry[name], SHARD in entry)
                else:
                    self.part(self.state[name], slot).fill_(hyper.states[group].get(name, 0.0))
        self.steps.copy_(torch.tensor(steps, device="cpu"))
        self._labels = np.unique(steps, return_inverse=True)[1]
        super().load(entries, hyper)
        self._calls, self._sum_calls = Recent(), Recent()

    def _prepare(self, used: np.ndarray, order: Order) -> None:
        """Count the update."""
        self.allocate(order.hyper.states)
        counted: Any = 1
        if not used.all():
            self._labels = np.unique(self._labels * 2 + used, return_inverse=True)[1]
            counted = to_device(used, torch.float32, self.site.device)
        self.steps.add_(counted if order.skip is None else counted * (1 - order.skip))

    def apply(self, grad: Tensor | None, used: np.ndarray, order: Order) -> None:
        if grad is None or not used.any():
            return
        self._prepare(used, order)
        grad, hyper = self.widen(grad), order.hyper
        scaling = order.scaling(grad)
        key = (grad.data_ptr(), used.tobytes(), self._labels.tobytes())
        if key not in self._calls:
            self._calls.put(key, self._make_calls(grad, used, hyper))
        layerwise = []
        for call in self._calls[key]:
            options = hyper.options[call.group]
            assert options is not None
            trust = call.recipe(options) if call.recipe else hyper.trusts[call.group]
            if trust is None:
                self.kernel.update(options, call.batch, scaling)
            else:
                layerwise.append((call, options, trust))
        if layerwise or self._shares_norms:
            self._adapt(layerwise, scaling)

    def takes_addends(self, hyper: Hyper, count: int) -> bool:
        """Whether `apply_sum` can do this update, from this many ranks' gradients."""
        return (
            self._elementwise
            and self.kernel.fuses
            and 2 <= count <= MOST_ADDENDS + 1
            and not any(hyper.trusts)
        )

    def apply_sum(self, chunks: Iterable[list[Addends]], used: np.ndarray, order: Order) -> None:
        """`apply`, but the kernel adds up the ranks' gradients as it goes, so the sum is never stored."""
        self._prepare(used, order)
        key = (used.tobytes(), self._labels.tobytes())
        if key not in self._sum_calls:
            self._sum_calls.put(key, {})
        for chunk in filter(None, chunks):
            bounds = tuple(addends[:2] for addends in chunk)
            if bounds not in (known := self._sum_calls[key]):
                known[bounds] = self._make_sum_calls(bounds, used, order.hyper)
            with phase("update"):
                for group, batch, places in known[bounds]:
                    options = order.hyper.options[group]
                    assert options is not None
                    rows = (
                        chunk[index].parts if cut is None else [part[cut] for part in chunk[index].parts]
                        for index, cut in places
                    )
                    grads, *others = map(list, zip(*rows, strict=True))
                    summed = replace(batch, grads=grads, addends=others, factors=chunk[0].factors)
                    self.kernel.update(options, summed, Scaling())

    def _make_sum_calls(
        self, bounds: Sequence[tuple[int, int]], used: np.ndarray, hyper: Hyper
    ) -> list[tuple[int, Batch, list[tuple[int, slice | None]]]]:
        """For each group, a batch without gradients, and where in a chunk with these bounds they are."""
        calls = []
        for (group, _), run in self._runs(used, hyper).items():
            pieces, places = [], []
            for piece, (index, (start, stop)) in product(run, enumerate(bounds)):
                low, high = max(piece.start, start), min(piece.stop, stop)
                if low < high:
                    pieces.append(piece._replace(start=low, stop=high))
                    places.append(
                        (index, None if high - low == stop - start else slice(low - start, high - start))
                    )
            if pieces:
                calls.append((group, self._batch(group, pieces, None), places))
        return calls

    def _adapt(self, calls: list[tuple[_Call, Any, Trust]], scaling: Scaling) -> None:
        squares = [self.kernel.measure(options, trust, call.batch, scaling) for call, options, trust in calls]
        if self._shares_norms:
            device = self.site.device
            table = torch.zeros((len(self.specs), 2), dtype=widest_float(device), device=device)
            for (call, _, _), part in zip(calls, squares, strict=True):
                table.index_copy_(0, call.slots[call.owned], part[call.owned].to(table.dtype))
            what = self.site.during(f"the norms of {self.specs[0].name}'s bucket")
            with self.site.waiting():
                self.site.transport.sum(table, what)
            squares = [table[call.slots] for call, _, _ in calls]
        for (call, options, trust), whole in zip(calls, squares, strict=True):
            self.kernel.adapt(options, trust, call.batch, scaling, whole)

    def _runs(self, used: np.ndarray, hyper: Hyper) -> dict[tuple[int, Recipe | None], list[Piece]]:
        runs: dict[tuple[int, Recipe | None], list[Piece]] = defaultdict(list)
        for piece in self._pieces:
            if not used[piece.slot]:
                continue
            spec = self.specs[piece.slot]
            recipe = self.site.chain.recipe(spec, piece.owner)
            run = runs[spec.group, recipe]
            if recipe is None and hyper.trusts[spec.group] is None:
                # Elementwise, neighbours with one step count are one range, padding and all.
                piece = piece._replace(stop=align(piece.stop))
                if (
                    run
                    and run[-1].stop == piece.start
                    and self._labels[run[-1].slot] == self._labels[piece.slot]
                ):
                    piece = run.pop()._replace(stop=piece.stop)
            run.append(piece)
        return runs

    def _make_calls(self, grad: Tensor, used: np.ndarray, hyper: Hyper) -> list[_Call]:
        return [self._call(*key, run, grad) for key, run in self._runs(used, hyper).items()]

    def _batch(self, group: int, run: list[Piece], grad: Tensor | None) -> Batch:
        def cut(held: Tensor) -> list[Tensor]:
            return [held[piece.start - self.start : piece.stop - self.start] for piece in run]

        return Batch(
            params=cut(self.weights[self.start : self.stop]),
            grads=[] if grad is None else cut(grad),
            state={name: cut(self.state[name]) for name in self._names[group]},
            steps=[self.steps[piece.slot] for piece in run],
            masters=None if self.masters is None else cut(self.masters),
            copies=[cut(copy[self.start : self.stop]) for copy in self._copies],
            scratch_grads=self.plan.consumed,
        )

    def _call(self, group: int, recipe: Recipe | None, run: list[Piece], grad: Tensor) -> _Call:
        owned = [position for position, piece in enumerate(run) if piece.owner == self.site.rank]
        slots = [piece.slot for piece in run]
        indices = (to_device(values, torch.int64, self.site.device) for values in (slots, owned))
        return _Call(group, recipe, self._batch(group, run, grad), *indices)

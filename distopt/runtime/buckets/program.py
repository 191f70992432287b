"""A plan made ready to run: its buckets, and the parameters numbered in their order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from distopt.errors import DistoptError
from distopt.plan import Flow, ParamSpec
from distopt.runtime.buckets.bucket import Bucket, OptimizedBucket
from distopt.runtime.buckets.optimizer_clone import OptimizerClone
from distopt.runtime.buckets.param_memory import ParamMemory
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits


def _accumulator(param: Tensor) -> Node:
    """The node that adds to `.grad`. A frozen parameter gets one too, for when it thaws."""
    frozen = not param.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = get_gradient_edge(param.requires_grad_()).node
    param.requires_grad_(not frozen)
    return node


def _require_hooks(params: Sequence[Tensor], nodes: Sequence[Node], specs: Sequence[ParamSpec]) -> None:
    for param, node, spec in reversed(list(zip(params, nodes, specs, strict=True))):
        if _accumulator(param) is not node:
            raise DistoptError(
                f"{spec.name} was cast or moved after wrap(), or given other memory by set_(). That removed "
                "distopt's hooks, even if it was moved back. Do that before wrap(), or to a copy of the "
                "model or its state dict. To change its values, use copy_()."
            )


def _in_models_order(buckets: Sequence[Bucket]) -> list[tuple[int, str]]:
    pairs = (pair for bucket in buckets for pair in zip(bucket.plan.slots, bucket.specs, strict=True))
    return sorted((slot.param, spec.name) for slot, spec in pairs)


class Program:
    """Built at `wrap` and by `add_param_group`. Only `order` changes in between, on the model's threads.

    The buckets that all ranks have come first, so their parameters have the same numbers on every rank.
    """

    def __init__(
        self, buckets: Sequence[Bucket], clones: Sequence[OptimizerClone], rank: int, piped: bool
    ) -> None:
        self.buckets, self.clones = buckets, clones
        self.flow = Flow.of([bucket.plan for bucket in buckets])
        self._first_clones = list({id(clone.original): clone for clone in reversed(clones)}.values())
        self.optimized = [bucket for bucket in buckets if isinstance(bucket, OptimizedBucket)]
        self.order = [bucket for bucket in buckets if not bucket.plan.local]
        """All ranks reduce their shared buckets in this order, in which backward last filled them."""
        self.unshared_buckets = buckets[len(self.order) :]
        self.params = [param for bucket in buckets for param in bucket.params]
        self.specs = [spec for bucket in buckets for spec in bucket.specs]
        self.bucket_of = [position for position, bucket in enumerate(buckets) for _ in bucket.params]
        # Autograd keeps a node, and so its hooks, only while somebody holds it.
        self.nodes = list(map(_accumulator, self.params))
        require_hooks = partial(_require_hooks, self.params, self.nodes, self.specs)
        self.memory = ParamMemory([bucket.flat_params for bucket in self.optimized], require_hooks)

        self.everything = bits.first(len(self.params))
        self.unshared = bits.of(spec.local for spec in self.specs)
        """Each rank has its own, which the others do not know of."""
        self.shared = self.everything & ~self.unshared
        self.namesakes = bits.of(bool(spec.spread and not spec.spread.cut) for spec in self.specs)
        """Each number stands for several tensors of one name, of which backward may reach only some."""
        spread = next((spec.spread for spec in bits.pick(self.specs, self.namesakes)), None)
        self.sets = spread.count if spread else 0
        """How many tensors each of those stands for."""
        self._own_set = self.shared.bit_length() * (1 + (spread.parts[rank] if spread else 0))
        self.widest = bits.first(self.shared.bit_length() * (1 + self.sets))
        self.averaged = [
            bucket for bucket in self.optimized if bucket.plan.spread and bucket.plan.spread.averaged
        ]
        """FSDP makes a new gradient for these in every backward."""
        self.in_optimizer = bits.of(spec.optimizer is not None for spec in self.specs)
        self.consumed = bits.of(buckets[position].plan.consumed for position in self.bucket_of)

        # Norms are listed in the model's order. One more row stands for all ranks' unshared parameters, and
        # this rank's own follow it.
        listed = _in_models_order(self.order)
        self.common_rows = len(listed) + 1
        listed += [(-1, "a parameter of another stage" if piped else "an unshared parameter")]
        listed += _in_models_order(self.unshared_buckets)
        self.norm_names = [name for _, name in listed]
        row_of = {param: row for row, (param, _) in enumerate(listed)}
        self.norm_rows: list[int] = []
        """The row of each parameter."""
        for position, bucket in enumerate(buckets):
            rows = [row_of[slot.param] for slot in bucket.plan.slots]
            bucket.place(position, len(self.norm_rows), np.array(rows))
            self.norm_rows += rows

    def widened(self, own: Bits) -> Bits:
        """Shared parameters, for a union over the ranks. Each set of namesakes gets bits of its own."""
        return own & self.shared | (own & self.namesakes) << self._own_set

    def narrowed(self, union: Bits) -> Bits:
        """Of such a union, those that any holder of this rank's values has."""
        return bits.where(self.namesakes, union >> self._own_set, union & self.shared)

    def follow_optimizers(self) -> None:
        """Let the clones have what the user has done to the attributes of the originals."""
        for first in self._first_clones:
            if edits := first.attributes.take_edits():
                for clone in self.clones:
                    if clone.original is first.original:
                        clone.take_edits(edits)

    def write_back(self, groups: Sequence[dict[str, Any]]) -> None:
        """Let the user see what the clones have changed in their groups and attributes."""
        for clone in self.clones:
            clone.write_back(groups)
        for first in self._first_clones:
            first.show_attributes()

    def learn(self, arrivals: Sequence[int], live_buckets: Bits) -> None:
        """Take note of a reduction: when each shared bucket was filled, and which may have had a gradient."""
        self.order.sort(key=lambda bucket: arrivals[bucket.position])
        for bucket in self.optimized:
            if bucket.dormant and live_buckets >> bucket.position & 1:
                bucket.dormant = False

    def in_forward_order(self) -> list[OptimizedBucket]:
        buckets = (*reversed(self.order), *self.unshared_buckets)
        return [bucket for bucket in buckets if isinstance(bucket, OptimizedBucket)]

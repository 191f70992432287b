"""From a plan to a program. The choices between cases are made here, so that a step only replays them."""

import pkgutil
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from distopt.plan import BucketPlan, Plan, Spread, matrices
from distopt.runtime.buckets.bucket import Bucket, OptimizedBucket
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.buckets.optimizer import BucketOptimizer
from distopt.runtime.buckets.optimizer_clone import Habits, OptimizerClone
from distopt.runtime.buckets.optimizer_generic import GenericBucketOptimizer
from distopt.runtime.buckets.optimizer_joint import JointOptimizer
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.runtime.buckets.optimizer_matrix import MatrixOptimizer, MatrixStore
from distopt.runtime.buckets.optimizer_piecewise import PiecewiseOptimizer
from distopt.runtime.buckets.program import Program
from distopt.runtime.buckets.row_wise import RowStore, RowWiseOptimizer
from distopt.runtime.buckets.sparse import RowOptimizer
from distopt.runtime.buckets.store import Store
from distopt.runtime.buckets.team import Team
from distopt.runtime.core.context import RankContext
from distopt.runtime.setup.inventory import Inventory
from distopt.runtime.setup.planner import Planner
from distopt.transport import SharedWeights


def build_program(
    context: RankContext, inventory: Inventory, planner: Planner, plan: Plan, earlier: Program | None
) -> tuple[Program, list[OptimizedBucket]]:
    """Collective. The `earlier` program's buckets stay as they are. Also returns the new optimized ones."""
    made = {bucket.plan: bucket for bucket in earlier.buckets} if earlier else {}
    clones = list(earlier.clones) if earlier else []
    layouts = [layout for layout in plan._buckets if layout not in made]
    for layout in layouts:
        context.holders(layout.spread)
    # A user's comm hook need not wait for the other ranks, which may then still be using their weights.
    shared = {} if planner.comm_hook else _replicate(context, layouts)
    new, teams = [], _teams(context, inventory, layouts)
    for layout in layouts:
        adapters = [inventory.adapters[slot.param] for slot in layout.slots]
        specs = [inventory.specs[slot.param] for slot in layout.slots]
        if layout.optimizer is None:
            made[layout] = Bucket(layout, adapters, specs, context)
            continue
        flat_params = FlatParams(layout, adapters, specs, shared.get(layout))
        named = planner.residence(specs[0]).bucket or layout.weights.bucket
        cls: type[OptimizedBucket] = pkgutil.resolve_name(named) if named else OptimizedBucket
        store = (MatrixStore if specs[0].cost else RowStore if layout.row_wise else Store)(
            layout, adapters, specs, flat_params.flat, context.holders(layout.spread), cls.weights
        )
        original, fused = inventory.optimizers[layout.optimizer], False
        optimizer: BucketOptimizer
        if specs[0].states is None:
            habits, in_parts = planner.habits[layout.optimizer], planner.in_parts(inventory, layout.optimizer)
            clone = _clone(original, habits, clones, in_parts, inventory.module)
            kind = PiecewiseOptimizer if specs[0].piecewise else GenericBucketOptimizer
            optimizer = (JointOptimizer if specs[0].joint else kind)(store, specs, context, clone)
        elif specs[0].cost:
            optimizer = MatrixOptimizer(store, specs, context, planner.kernel(original, specs[0]), [])
        else:
            kernel = planner.kernel(original, specs[0])
            # A rank that updates in step() expects its weights to stay as they are until then.
            fused = layout in shared and kernel.fuses and not (context.schedule.staggered or layout.row_wise)
            optimizer = _known(layout)(store, specs, context, kernel, shared[layout].others if fused else [])
        if layout.spread and layout.computers:
            optimizer.join(teams[layout.spread])
        made[layout] = bucket = cls(flat_params, optimizer, fused)
        new.append(bucket)
    _rehearse(context, [made[layout] for layout in layouts])
    for clone in clones:
        owner = inventory.optimizers.index(clone.original)
        clone.groups = [group for group, other in enumerate(inventory.owners) if other == owner]
    return Program([made[layout] for layout in plan._buckets], clones, context.rank, bool(context.pipe)), new


def _teams(context: RankContext, inventory: Inventory, layouts: Sequence[BucketPlan]) -> dict[Spread, Team]:
    """Collective. For the buckets whose tensors have to be brought together."""
    spreads = list(dict.fromkeys(one.spread for one in layouts if one.spread and one.computers))
    pairs = zip(inventory.specs, inventory.adapters, strict=True)
    own = {spec.name: (adapter.origin, spec.shape) for spec, adapter in pairs if spec.joint}
    regions = context.control.exchange(own, "the other ranks' parts") if spreads else []
    policy = context.chain.policy
    return {one: Team(context, one, matrices.team(one, policy, context.rank), regions) for one in spreads}


def _known(layout: BucketPlan) -> type[KernelBucketOptimizer]:
    if layout.row_wise:
        return RowWiseOptimizer
    return RowOptimizer if layout.sparse else KernelBucketOptimizer


def _replicate(context: RankContext, layouts: Sequence[BucketPlan]) -> dict[BucketPlan, SharedWeights]:
    """Collective. Buffers for the buckets whose owners can write new weights straight to the other ranks.

    An owner writes once it has the bucket's gradient, or once all are in step(). By then no rank reads the
    old values, unless it mirrors the update.
    """
    layouts = [one for one in layouts if one.sharded and one.size and not (one.sparse or one.weights.bucket)]
    if context.ownership.mirrors:
        return {}
    found: dict[BucketPlan, SharedWeights] = {}
    for spread in dict.fromkeys(layout.spread for layout in layouts):
        own = [layout for layout in layouts if layout.spread == spread]
        buffers = [(layout.size, getattr(torch, layout.dtype)) for layout in own]
        found.update(zip(own, context.holders(spread).transport.replicate(buffers) or (), strict=False))
    return found


def _rehearse(context: RankContext, buckets: Sequence[Bucket]) -> None:
    """Collective. Launch each kind and size of collective that backward will, and change nothing.

    NCCL connects an algorithm at its first use, and holds up the host until the other ranks get there.
    """
    kinds = {
        (
            plan.cuts,
            plan.portions,
            plan.dtype,
            plan.wire_dtype,
            plan.scatter,
            plan.sharded,
            plan.spread,
        ): bucket
        for bucket in buckets
        if not ((plan := bucket.plan).local or plan.sparse)
    }
    what = "all ranks to connect"
    for bucket in (bucket for bucket in kinds.values() if bucket.holders.size > 1):
        bucket.reducer.rehearse(what)
        if isinstance(bucket, OptimizedBucket) and bucket.plan.sharded:
            bucket.rehearse_gather(what)


def _clone(
    original: Optimizer, habits: Habits, clones: list[OptimizerClone], in_parts: bool, model: nn.Module
) -> OptimizerClone:
    """One for all of an unknown optimizer's buckets or, `in_parts`, one for each."""
    clone = next((clone for clone in clones if clone.original is original), None)
    if clone is None or in_parts:
        clones.append(clone := OptimizerClone(original, habits, in_parts, model, like=clone))
    return clone

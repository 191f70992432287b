"""Adding a parameter group in mid-run. The buckets that exist keep their weights and state where they are."""

from typing import Any

from torch.optim import Optimizer

from distopt.errors import StrategyError
from distopt.plan import Plan
from distopt.runtime.buckets import replicas
from distopt.runtime.core.agreement import together
from distopt.runtime.core.context import RankContext
from distopt.runtime.setup.inventory import Inventory
from distopt.runtime.setup.planner import Planner
from distopt.runtime.setup.same_work import require_same_work


def plan_with_group(
    context: RankContext,
    inventory: Inventory,
    planner: Planner,
    group: dict[str, Any],
    taker: Optimizer | None,
    between_updates: bool,
) -> Plan:
    """Collective. Add the group to the inventory, with the first rank's weights. An error changes nothing."""

    def extend() -> Plan:
        if not between_updates:
            raise StrategyError(
                "A group can only be added between two updates. Call step() or flush() first."
            )
        optimizer = inventory.optimizers[0] if taker is None and len(inventory.optimizers) == 1 else taker
        if optimizer is None or optimizer not in inventory.optimizers:
            raise StrategyError(
                "Say which of the wrapped optimizers takes the group: "
                "add_param_group(group, optimizer=adamw)."
            )
        inventory.add_group(optimizer, group)
        return planner.plan(inventory)

    with inventory.undone_on_error():
        plan = together(context.control, extend)
        require_same_work(context.control, inventory, "Add the same group on every rank.")
    pairs = zip(inventory.params, inventory.specs, strict=True)
    new = {spec.name: param for param, spec in pairs if spec.cohort == inventory.cohort and not spec.local}
    with context.all_or_nothing():
        for spread, named in inventory.replicated().items():
            tensors = [tensor for name, tensor in named.items() if name in new]
            replicas.equalise(context, spread, tensors, "the new group's weights")
    for param in new.values():
        param.grad = None  # While no optimizer had it, nothing cleared it.
    return plan

"""From a checked model and chain to a plan, and the kernel for each bucket."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.optim import Optimizer

from distopt import kernels
from distopt.errors import DistoptError, StrategyError
from distopt.kernels.interface import Kernel
from distopt.meta import Chain
from distopt.meta.stage import Workload
from distopt.plan import Plan, Setting
from distopt.runtime.foreign import obstacle
from distopt.runtime.inventory import Inventory, own_kernel
from distopt.runtime.startup import Machine

# Measured on a CPU: smaller buckets cost time per bucket, and larger ones memory. Elsewhere, DDP's size.
_AUTO_BUCKET_MB = {"cpu": 8.0}
_ACCELERATOR_BUCKET_MB = 25.0


@dataclass(frozen=True)
class Assembly:
    """What stays fixed for the life of an optimizer, and turns its parameters into a plan."""

    chain: Chain
    rank: int
    machines: Sequence[Machine]
    device: torch.device
    transport: str
    comm_hook: bool

    @property
    def apart(self) -> bool:
        """Whether an optimizer's step sees less than all of its parameters."""
        policy = self.chain.policy
        return policy.sharded or set(policy.timing) != {"step"}

    @cached_property
    def _common_kernels(self) -> dict[str, list[str]]:
        """By dtype, what all ranks that compute this rank's elements have, since they must round alike."""
        step = self.chain.policy.owners if self.chain.policy.sharded else 1
        first, *others = (machine.kernels for machine in self.machines[self.rank % step :: step])
        return {
            dtype: [name for name in names if all(name in other[dtype] for other in others)]
            for dtype, names in first.items()
        }

    def kernel(self, optimizer: Optimizer, dtype: str) -> Kernel:
        job = self.chain.job
        name: str
        name, own = job.settings[self.rank].kernel, own_kernel(optimizer)
        if "auto" not in (name, own) and name != own:
            message = (
                f"{type(optimizer).__name__} was built with kernel={own!r}. Name the kernel in one place."
            )
            raise job.refusal("kernel", message, [self.rank])
        name = own if name == "auto" else name
        if name == "auto":
            name = self._common_kernels[dtype][0]
        try:
            return kernels.select(name, self.device, getattr(torch, dtype))
        except DistoptError as error:
            raise job.refusal("kernel", str(error), [self.rank]) from None

    def plan(self, inventory: Inventory) -> Plan:
        """Raises `StrategyError` for a model or an optimizer that the strategy cannot serve."""
        chain, job, specs = self.chain, self.chain.job, inventory.specs
        workload = Workload(specs, inventory.stage_groups(), inventory.ddp is not None, self.comm_hook)
        chain.check(workload)
        if chain.policy.size > 1:
            inventory.require_untouched_by_forward()
        notes = [*inventory.notes, *self._check_unknown(inventory)]
        known = sorted({(s.optimizer or 0, s.dtype) for s in workload.optimized if s.states is not None})
        if known:
            choices = (
                f"{self.kernel(inventory.optimizers[i], dtype).name} for {dtype}" for i, dtype in known
            )
            notes.append(f"Kernel: {', '.join(dict.fromkeys(choices))}.")
        elif job.settings[self.rank].kernel != "auto":
            raise job.refusal(
                "kernel", "this optimizer does its own arithmetic. Remove the key.", [self.rank]
            )
        if self.comm_hook:
            notes.append("The comm hook reduces the gradients, so their traffic is the hook's own.")

        size = job.settings[0].bucket_mb
        size = _AUTO_BUCKET_MB.get(self.device.type, _ACCELERATOR_BUCKET_MB) if size == "auto" else size
        ranks = [place.rank for place in job.resolution.places]
        plan = Plan(specs, chain.policy, Setting(size * 2**20, self.transport), ranks)
        plan._heading = chain.lines(
            " + ".join(type(optimizer).__name__ for optimizer in inventory.optimizers)
        )
        plan._notes = [note for stage in chain.stages for note in stage.notes(plan, workload)] + notes
        return plan

    def _check_unknown(self, inventory: Inventory) -> list[str]:
        unknown = {
            owner for owner, rule in zip(inventory.owners, inventory.rules, strict=True) if rule is None
        }
        notes = []
        for optimizer in (inventory.optimizers[owner] for owner in sorted(unknown)):
            name, why = type(optimizer).__name__, obstacle(optimizer, self.apart)
            if why is not None:
                raise StrategyError(f"{name} cannot be wrapped like this: {why}.")
            assumption = "treats each parameter by itself" if self.apart else ""
            if not self.apart or self.chain.policy.groups > 1:
                assumption += ", " * self.apart + "gives the same result on every rank"
            notes.append(
                f"distopt does not know {name}, so it runs that optimizer's own step() on whole tensors, and "
                f"assumes that it {assumption}, and needs no closure. Its state is not in the figures above."
            )
        return notes

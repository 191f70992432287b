"""From a checked model and chain to a plan, and the kernel for each bucket."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch.optim import Optimizer

from distopt import kernels
from distopt._compat.dispatch import traps_work
from distopt.errors import DistoptError
from distopt.functional.known import rule_for
from distopt.kernels.builders import needs_trial
from distopt.kernels.compact import Storage
from distopt.kernels.interface import Kernel
from distopt.meta import Chain
from distopt.meta.stage import Hardware, Workload
from distopt.plan import ParamSpec, Plan, Residence, Setting, Timing
from distopt.plan.layout import residence, storage
from distopt.runtime.buckets.optimizer_clone import Habits
from distopt.runtime.core import graphs
from distopt.runtime.core.worker import has_thread
from distopt.runtime.setup import unknown_optimizers
from distopt.runtime.setup.cluster import ON_HOST, Machine
from distopt.runtime.setup.inventory import Inventory, own_kernel
from distopt.runtime.setup.layout import Layout
from distopt.runtime.setup.probe import Probe
from distopt.strategy import Resolution
from distopt.transport import Control, choose

# Measured on a CPU: smaller buckets cost time per bucket, and larger ones memory. Elsewhere, DDP's size.
_AUTO_BUCKET_MB = {"cpu": 8.0}
_ACCELERATOR_BUCKET_MB = 25.0
# A bucket's matrices of one shape share their launches. With fewer of them, a GPU would wait for the host.
_MATRIX_FACTOR = 4
_NAMED = 16


@dataclass(frozen=True)
class Planner:
    """What stays fixed for the life of an optimizer, and turns its parameters into a plan."""

    chain: Chain
    rank: int
    machines: Sequence[Machine]
    device: torch.device
    transport: str
    backend: str
    comm_hook: bool
    notes: Sequence[str]
    probes: Mapping[int, Probe] = field(default_factory=dict)
    """Of the optimizers that distopt does not know, by their position."""
    habits: Mapping[int, Habits] = field(default_factory=dict)

    @cached_property
    def _common_kernels(self) -> dict[str, list[str]]:
        """By dtype, what all ranks that compute this rank's elements have, since they must round alike."""
        ownership = self.chain.policy.ownership
        step = ownership.owners if ownership.sharded else 1
        first, *others = (machine.kernels for machine in self.machines[self.rank % step :: step])
        return {
            dtype: [name for name in names if all(name in other[dtype] for other in others)]
            for dtype, names in first.items()
        }

    def after_probes(self, inventory: Inventory) -> "Planner":
        """One rank that takes whole steps runs any optimizer as it is, and so has nothing to find out."""
        policy, probes = self.chain.policy, {}
        for index, optimizer in enumerate(inventory.optimizers):
            if rule_for(optimizer) is None:
                unknown_optimizers.require_wrappable(optimizer, policy)
                probes[index] = Probe(optimizer, inventory.members(index), policy.columns)
        matters = policy.ownership.size > 1 or policy.in_parts
        habits = {index: probe.habits if matters else Habits() for index, probe in probes.items()}
        if not policy.ownership.sharded:  # Else only some ranks would have a part's state.
            habits = {
                index: own._replace(by_element=probes[index].by_element()) for index, own in habits.items()
            }
        return replace(self, probes=probes, habits=habits)

    def in_parts(self, inventory: Inventory, optimizer: int) -> bool:
        """Whether its step sees less than all of its parameters."""
        cut = any(spec.joint or spec.piecewise for _, spec in inventory.members(optimizer))
        return self.chain.policy.in_parts or cut

    def with_all_findings(self, control: Control) -> "Planner":
        """Collective. All ranks go by what any of their probes has found."""
        everyone = control.exchange(self.habits, "all ranks to try their optimizers") if self.habits else []
        habits = {index: unknown_optimizers.merge([own[index] for own in everyone]) for index in self.habits}
        return replace(self, habits=habits)

    def after_trials(self, control: Control, inventory: Inventory) -> "Planner":
        """Collective. `auto` may take a kernel that needs a trial only on the ranks where it passes."""
        listed = (name for machine in self.machines for names in machine.kernels.values() for name in names)
        if not any(map(needs_trial, listed)):
            return self
        wanted, usable = self.chain.job.settings[self.rank].kernel, {}
        for dtype, names in self.machines[self.rank].kernels.items():
            best = wanted
            on_device = (s for s in inventory.specs if not (s.whole or self._on_host(s)))
            storages = {self._storage(spec) for spec in on_device if spec.dtype == dtype}
            if dtype == "float64":  # Its compact state is refused later.
                storages &= {Storage()}
            if wanted == "auto" and storages:
                chosen = {
                    kernels.select("auto", self.device, getattr(torch, dtype), s).name for s in storages
                }
                best = chosen.pop() if len(chosen) == 1 else "auto"
            usable[dtype] = [name for name in names if name == best or not needs_trial(name)]
        pairs = zip(self.machines, control.exchange(usable, "all ranks to try their kernels"), strict=True)
        return replace(self, machines=[replace(machine, kernels=own) for machine, own in pairs])

    def residence(self, spec: ParamSpec) -> Residence:
        return residence(spec, self.chain.policy, self.rank)

    def _on_host(self, spec: ParamSpec) -> bool:
        return spec.optimizer is not None and self.residence(spec).on_host

    def _storage(self, spec: ParamSpec) -> Storage:
        return Storage(*storage(spec, self.chain.policy.columns))

    def kernel(self, optimizer: Optimizer, spec: ParamSpec) -> Kernel:
        job, dtype = self.chain.job, spec.dtype
        name, own = job.settings[self.rank].kernel, own_kernel(optimizer)
        if "auto" not in (name, own) and name != own:
            message = (
                f"{type(optimizer).__name__} was built with kernel={own!r}. Name the kernel in one place."
            )
            raise job.refusal("kernel", message, [self.rank])
        name = own if name == "auto" else name
        if name == "auto":
            name = self._common_kernels[ON_HOST if self._on_host(spec) else dtype][0]
        try:
            device = torch.device("cpu") if self._on_host(spec) else self.device
            return kernels.select(name, device, getattr(torch, dtype), self._storage(spec))
        except DistoptError as error:
            raise job.refusal("kernel", str(error), [self.rank]) from None

    def plan(self, inventory: Inventory) -> Plan:
        """Raises `StrategyError` for a model or an optimizer that the strategy cannot serve."""
        inventory.run_on_parts({index for index, own in self.habits.items() if own.by_element is not None})
        chain, job, specs = self.chain, self.chain.job, inventory.specs
        workload = Workload(
            specs,
            inventory.stage_groups(),
            inventory.ddp is not None,
            self.comm_hook,
            inventory.sharing.shapes,
        )
        chain.check(workload)
        if chain.policy.ownership.size > 1:
            inventory.require_untouched_by_forward()
        self._check_unknown(inventory)
        notes = [*_who_takes_what(inventory), *inventory.notes, *self.notes]
        on_kernels = (spec for spec in workload.optimized if not (spec.whole or spec.row_wise))
        known = {(s.optimizer or 0, s.dtype, self._on_host(s), str(self._storage(s))): s for s in on_kernels}
        chosen = [
            (self.kernel(inventory.optimizers[key[0]], spec), spec) for key, spec in sorted(known.items())
        ]
        if chosen:
            choices = (f"{kernel.name} for {spec.dtype}" for kernel, spec in chosen)
            notes.append(f"Kernel: {', '.join(dict.fromkeys(choices))}.")
        elif job.settings[self.rank].kernel != "auto":
            raise job.refusal(
                "kernel", "this optimizer does its own arithmetic. Remove the key.", [self.rank]
            )
        if self.comm_hook:
            notes.append("The comm hook reduces the gradients, so their traffic is the hook's own.")
        behind_forward = chain.policy.schedule.timings[self.rank] is Timing.FORWARD
        if behind_forward and not inventory.dry and not traps_work(self.device):
            notes.append(
                "This torch does not let distopt see each read of a weight, so step() waits for the update."
            )
        if not inventory.dry and graphs.alive(self.device):
            notes.append(
                "A CUDA graph that was captured earlier may read the weights, so they stay where they are. "
                "distopt updates a second copy inside step(). Call wrap() before the capture to avoid that."
            )

        size = job.settings[0].bucket_mb
        factor = _MATRIX_FACTOR if size == "auto" and self.device.type != "cpu" else 1
        size = _AUTO_BUCKET_MB.get(self.device.type, _ACCELERATOR_BUCKET_MB) if size == "auto" else size
        ranks = [place.rank for place in job.resolution.places]
        heading = chain.lines(" + ".join(type(optimizer).__name__ for optimizer in inventory.optimizers))
        widens = all(one.widens for one, _ in chosen)
        setting = Setting(size * 2**20, self.transport, self.backend, widens, factor)
        for index, habits in self.habits.items():
            optimizer, in_parts = inventory.optimizers[index], self.in_parts(inventory, index)
            notes.append(unknown_optimizers.note(optimizer, habits, chain.policy, in_parts))
        plan = Plan(specs, chain.policy, setting, ranks, heading)
        plan._notes += [*(note for stage in chain.stages for note in stage.notes(plan, workload)), *notes]
        return plan

    def _check_unknown(self, inventory: Inventory) -> None:
        policy, threaded = self.chain.policy, has_thread(self.device, self.backend)
        for index, habits in self.habits.items():
            optimizer, specs = inventory.optimizers[index], [spec for _, spec in inventory.members(index)]
            unknown_optimizers.require_wrappable(optimizer, policy)  # A group may have been added.
            unknown_optimizers.require_served(
                optimizer, habits, specs, policy, self.in_parts(inventory, index), threaded
            )


def _who_takes_what(inventory: Inventory) -> Iterator[str]:
    """Names that differ only in their numbers are listed once."""
    for index, optimizer in enumerate(inventory.optimizers if len(inventory.optimizers) > 1 else ()):
        specs = [spec for _, spec in inventory.members(index)]
        names = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", spec.name) for spec in specs))
        listed = ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
        yield f"{type(optimizer).__name__} takes {sum(spec.numel for spec in specs):,} elements: {listed}."


def make_planner(
    resolution: Resolution,
    machines: Sequence[Machine],
    rank: int,
    backend: str,
    device: torch.device,
    comm_hook: bool = False,
    no_sharing: str | None = None,
    layout: Layout | None = None,
) -> Planner:
    """It needs no process group. `no_sharing` is what keeps ranks of one host from sharing memory."""
    layout, wanted = layout or Layout(), resolution.settings[0].transport
    arithmetic = [machine.arithmetic for machine in machines]
    chain = Chain(resolution, arithmetic, layout.split)
    ownership = chain.policy.ownership
    owners = ownership.owners if ownership.owners > 1 else ownership.size
    if not all(machine.is_beside(machines[rank - rank % owners]) for rank, machine in enumerate(machines)):
        who = "the ranks" if owners == len(machines) else "the ranks of a group"
        no_sharing = f"{who} are on several hosts, or in several containers"
    try:
        choice = choose(wanted, backend, device, no_sharing)
    except ValueError as error:
        raise chain.job.refusal("transport", str(error)) from None
    chain.fit(Hardware(device.type == "cpu", all(map(machines[0].is_beside, machines))))
    notes = (
        [f"There is no shared memory, because {no_sharing}."] if (wanted, choice) == ("auto", "p2p") else []
    )
    return Planner(chain, rank, machines, device, choice, backend, comm_hook, notes)

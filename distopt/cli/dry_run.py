"""The plan that `wrap` would make for a model, with no memory for its weights and no other process."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distopt.cli.user_code import Function, build_model, build_optimizer
from distopt.meta import Chain
from distopt.plan import Plan
from distopt.plan.plan import show_bytes
from distopt.runtime import Inventory, cluster, layout, make_planner
from distopt.strategy import Resolution
from distopt.wrapping import optimizers_of, sharder_for

_ON_META = "It runs on the meta device, so it cannot load weights, read a tensor's values or move the model."


@dataclass(frozen=True)
class DryRun:
    plan: Plan
    device: str
    nodes: int
    optimizer: str
    optimizer_source: str
    weight_bytes: int
    gathered_bytes: int
    dtypes: list[str]

    def figures(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "optimizer": self.optimizer,
            "transport": self.plan._setting.transport,
            "weight_bytes": self.weight_bytes,
            "gathered_bytes": self.gathered_bytes,
            "state_bytes": self.plan.state_bytes,
            "gradient_bytes": self.plan.gradient_bytes,
            "scratch_bytes": self.plan.scratch_bytes,
            "host_bytes": self.plan.host_bytes,
            "pinned_bytes": self.plan.pinned_bytes,
            "unsharded_state_bytes": self.plan.unsharded_state_bytes,
            "sent_bytes": self.plan.sent_bytes,
        }

    def __str__(self) -> str:
        nodes = "one node" if self.nodes == 1 else f"{self.nodes} identical nodes"
        weights = f"all the weights: {show_bytes(self.weight_bytes)}"
        if self.gathered_bytes:
            weights = (
                f"its part of the weights, {show_bytes(self.weight_bytes)}, and up to "
                f"{show_bytes(self.gathered_bytes)} of weights that are gathered"
            )
        return (
            f"{self.plan}\n\n"
            f"Each rank also holds {weights}. "
            "Activations and the newest gradients come on top.\n"
            "This assumes:\n"
            f"  weights in {' and '.join(self.dtypes)}, as --model builds them, and no DDP\n"
            f"  {self.optimizer}, {self.optimizer_source}\n"
            f"  {self.device} (--device) on {nodes} (--nproc-per-node), with the kernels installed here"
        )


def dry_run(
    resolution: Resolution, factory: Function, optimizer: Function | None, device_type: str | None
) -> DryRun:
    """Raises `StrategyError` wherever `wrap` would."""
    device = torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
    model = _on_meta(factory)
    given = build_optimizer(optimizer, model, resolution.settings[0])
    backend = dist.Backend.default_device_backend_map[device.type]
    chain, split = Chain(resolution), layout.Layout()
    optimizers = optimizers_of(given, model, chain.job)
    gathered = 0
    if chain.policy.split.fsdp:
        sharder, split = sharder_for(model, chain, optimizers, device)
        gathered = sharder.gathered_bytes()
    planner = make_planner(resolution, _machines(resolution, device), 0, backend, device, layout=split)
    inventory = Inventory(model, optimizers, planner.chain, True, split)
    source = "from the strategy" if given is None else "since neither --optimizer nor the strategy names one"
    return DryRun(
        plan=planner.after_probes(inventory).plan(inventory),
        device=device.type,
        nodes=resolution.places[-1].node + 1,
        optimizer=" + ".join(type(one).__name__ for one in inventory.optimizers),
        optimizer_source="from --optimizer" if optimizer else source,
        weight_bytes=sum(split.adapter(param, True).like.nbytes for param in model.parameters()),
        gathered_bytes=gathered,
        dtypes=sorted({str(param.dtype).removeprefix("torch.") for param in model.parameters()}),
    )


def _on_meta(factory: Function) -> nn.Module:
    factory.load()  # What its module creates on import is no part of the model, and keeps its values.
    with torch.device("meta"):
        model = build_model(factory, _ON_META)
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise factory.error(f"{name} has no shape yet. Run the model once before returning it.")
        # `torch.Tensor(n)` and an explicit device ignore the default one. Swapping keeps weights tied.
        if not param.is_meta:
            torch.utils.swap_tensors(param, nn.Parameter(param.detach().to("meta"), param.requires_grad))
    return model


def _machines(resolution: Resolution, device: torch.device) -> list[cluster.Machine]:
    here = cluster.Machine.here(torch.device("cpu"))
    usable = cluster.usable_kernels(device)
    return [
        replace(here, host=str(p.node), local_rank=str(p.local_rank), node=str(p.node), kernels=usable)
        for p in resolution.places
    ]

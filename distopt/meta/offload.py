"""The state, the masters and the update live on the host. meta/buckets/offload.py moves the data."""

from collections.abc import Iterable
from dataclasses import replace

from distopt.fields import Block
from distopt.meta.stage import Hardware, Stage, Workload
from distopt.plan import Consumer, Plan, Policy, Residence, Schedule, Timing

_HOST = Residence(on_host=True, bucket="distopt.meta.buckets.offload:OffloadedBucket")


class OffloadBlock(Block):
    """Keep the state, the masters and the gradient on the host, and update there. This consumes `.grad`."""


class Offload(Stage[OffloadBlock]):
    key = "offload"
    schema = OffloadBlock
    position = 150
    per_rank = ("enabled",)
    shards_gradients = True

    def shape(self, policy: Policy) -> Policy:
        if not policy.ownership.sharded and not self.job.having("local_sgd"):
            self.job.require_equal(
                self.key,
                dict(enumerate(self.blocks)),
                "A host and a device round differently, so the replicas would drift apart. Turn on "
                "`sharded`, which gives each element one owner, or offload on all ranks.",
            )
        return replace(policy, consumers=(*policy.consumers, Consumer(self.key)))

    def fit(self, policy: Policy, hardware: Hardware) -> Policy:
        if hardware.on_cpu:
            return policy
        policy = replace(policy, residences=tuple(_HOST if block else Residence() for block in self.blocks))
        if policy.split.fsdp:  # It reads the weights on a stream of its own, where no guard sees it.
            return policy
        pairs = zip(self.blocks, policy.schedule.timings, strict=True)
        return replace(policy, schedule=Schedule(tuple(Timing.FORWARD if on else own for on, own in pairs)))

    def check(self, workload: Workload) -> None:
        if not any(group.rule for group in workload.groups):
            raise self.job.refusal(
                self.key,
                f"distopt does not know {workload.unknown[0]}, and cannot tell whether it runs on the host. "
                "Use SGD, Adam, AdamW, Adagrad, Muon or a class of distopt.optim, or turn this off.",
            )

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        if _HOST not in plan._policy.residences:
            yield "The model is on the host already, so `offload` has nothing to move."
            return
        for name in workload.unknown:
            yield f"`offload` leaves the state of {name} on the device, since distopt does not know it."
        if tables := [spec.name for spec in workload.optimized if spec.sparse]:
            yield f"The state of a sparse table stays on the device, as that of {tables[0]} does."

"""The parameters of a bucket, moved into one flat buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.plan import BucketPlan
from distopt.runtime.memory import Form, with_own_storage
from distopt.runtime.site import Site
from distopt.transport import Replicas, SharedMemory


def share_weights(site: Site, plans: Sequence[BucketPlan]) -> dict[BucketPlan, Replicas]:
    """Collective. Buffers for the buckets whose owners can write new weights straight to the other ranks.

    An owner writes once it has the bucket's gradient, or once all are in step(). By then no rank reads the
    old values, unless it mirrors the update.
    """
    plans = [plan for plan in plans if plan.sharded and plan.size and not plan.sparse]
    if not plans or site.policy.mirrors or not isinstance(site.transport, SharedMemory):
        return {}
    shared = site.transport.replicate([(plan.size, getattr(torch, plan.dtype)) for plan in plans])
    return dict(zip(plans, shared, strict=True)) if shared else {}


class FlatWeights:
    def __init__(
        self,
        plan: BucketPlan,
        params: Sequence[Tensor],
        forms: Sequence[Form],
        names: Sequence[str],
        shared: Replicas | None,
    ) -> None:
        self.params, self.names = params, names
        dtype, device = getattr(torch, plan.dtype), params[0].device
        self.flat = shared.own if shared else torch.zeros(plan.size, dtype=dtype, device=device)
        self.others = shared.others if shared else []
        """The other ranks' buffers, if this rank writes its part into them itself."""
        self._places = list(zip(plan.slots, forms, strict=True))
        self.homes = self._views()
        self.addresses = [home.data_ptr() for home in self.homes]
        for param, home in zip(params, self.homes, strict=True):
            param.data = home.copy_(param.data)

    def _views(self) -> list[Tensor]:
        return [form.view(with_own_storage(self.flat, slot.start, slot.stop)) for slot, form in self._places]

    def withdraw(self) -> None:
        """Move the parameters to where no other rank can write."""
        for param in self.params if self.others else ():
            param.data = param.data.clone()

    def strayed(self) -> bool:
        """Whether a parameter was given other memory, as `p.data = ...` does."""
        return list(map(Tensor.data_ptr, self.params)) != self.addresses

    def reclaim(self) -> None:
        # `share_memory_()` moves a storage itself, and with it the old view.
        self.homes = self._views()
        for param, home, name in zip(self.params, self.homes, self.names, strict=True):
            was, now = ((tuple(t.shape), t.dtype, t.device) for t in (home, param))
            if was != now:
                raise DistoptError(
                    f"{name} was {was} at wrap() and is now {now}. "
                    "Move, cast and resize the model before wrap()."
                )
            if param.data_ptr() != home.data_ptr():
                param.data = home.copy_(param.data)

"""The parameters of a bucket, moved into one flat buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.plan import BucketPlan
from distopt.runtime.memory import Form, with_own_storage


class FlatWeights:
    def __init__(
        self, plan: BucketPlan, params: Sequence[Tensor], forms: Sequence[Form], names: Sequence[str]
    ) -> None:
        self.params, self.names = params, names
        self.flat = torch.zeros(plan.size, dtype=getattr(torch, plan.dtype), device=params[0].device)
        self.homes = [
            form.view(with_own_storage(self.flat, slot.start, slot.stop))
            for slot, form in zip(plan.slots, forms, strict=True)
        ]
        self.addresses = [home.data_ptr() for home in self.homes]
        for param, home in zip(params, self.homes, strict=True):
            param.data = home.copy_(param.data)

    def strayed(self) -> bool:
        """Whether a parameter was given other memory, as `p.data = ...` does."""
        return [param.data_ptr() for param in self.params] != self.addresses

    def reclaim(self) -> None:
        for param, home, name in zip(self.params, self.homes, self.names, strict=True):
            was, now = ((tuple(t.shape), t.dtype, t.device) for t in (home, param))
            if was != now:
                raise DistoptError(
                    f"{name} was {was} at wrap() and is now {now}. "
                    "Move, cast and resize the model before wrap()."
                )
            if param.data_ptr() != home.data_ptr():
                param.data = home.copy_(param.data)

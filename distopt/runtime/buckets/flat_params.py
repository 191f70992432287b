"""The parameters of a bucket, moved into one flat buffer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distopt._compat import storage
from distopt.errors import DistoptError
from distopt.plan import BucketPlan, ParamSpec
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.tensors import with_own_storage
from distopt.transport import SharedWeights


class FlatParams:
    """A parameter's *home* is its range of the buffer, as a tensor with a storage of its own.

    With `shared_weights`, the buffer is in shared memory, where owners write into every rank's.
    """

    def __init__(
        self,
        plan: BucketPlan,
        adapters: Sequence[ParamAdapter],
        specs: Sequence[ParamSpec],
        shared: SharedWeights | None,
    ) -> None:
        self.plan, self.adapters, self.shared_weights = plan, adapters, shared
        self.names, self._rooms = [spec.name for spec in specs], [spec.room for spec in specs]
        self.params = [adapter.tensor for adapter in adapters]
        """Of a DTensor, this is the plain tensor inside."""
        self.objects = self.params + [one.param for one in adapters if one.param is not one.tensor]
        """Those, and the DTensors around them."""
        dtype, device = getattr(torch, plan.dtype), self.params[0].device
        self.flat = shared.own if shared else torch.zeros(plan.size, dtype=dtype, device=device)
        self.homes = self._new_homes(range(len(adapters)))
        for adapter, home in zip(adapters, self.homes, strict=True):
            adapter.move_to(home)
        self.addresses = list(map(Tensor.data_ptr, self.homes))
        self._strides = list(map(Tensor.stride, self.homes))
        self._note_storages()

    def view(self, slot: int, flat: Tensor | None = None) -> Tensor:
        """The memory of a home, but not its storage, which the user can move."""
        _, start, stop = self.plan.slots[slot]
        return self.adapters[slot].view((self.flat if flat is None else flat)[start:stop])

    def _new_homes(self, slots: Sequence[int]) -> list[Tensor]:
        if self.plan.block:  # cuDNN takes the storage of an RNN's first weight for the whole block.
            block = with_own_storage(self.flat)
            return [self.view(slot, block).data for slot in slots]
        ranges = ((self.adapters[slot], self.plan.slots[slot].start, self._rooms[slot]) for slot in slots)
        return [
            adapter.view(with_own_storage(self.flat[at : at + room])).data for adapter, at, room in ranges
        ]

    def _note_storages(self) -> None:
        self._storages = [home.untyped_storage() for home in self.homes]
        self._handles = list(map(storage.handle, self._storages))
        # The storage object itself, and each home over it with its parameter.
        self._usual_count = 1 + 2 * (len(self.homes) if self.plan.block else 1)

    def withdraw(self) -> None:
        """Move the parameters to where no other rank can write."""
        if self.shared_weights is not None:
            for adapter, address in zip(self.adapters, self.addresses, strict=True):
                if adapter.tensor.data_ptr() == address:
                    adapter.move_to(torch.empty_like(adapter.local()))

    # What the user has done. With thousands of parameters, a loop in Python would be felt.

    def storage_counts(self) -> Iterator[int]:
        return map(storage.use_count, self._handles)

    def aliased(self) -> bool:
        """Whether there is another tensor over a home, such as `param.data` or an entry of a state dict."""
        return max(self.storage_counts()) > self._usual_count

    def moved(self) -> bool:
        """Whether the storage of a home has other memory now, as after `share_memory_()`."""
        return list(map(Tensor.data_ptr, self.homes)) != self.addresses

    def absent(self) -> list[int]:
        """The slots whose parameters are not in their homes."""
        addresses, strides = list(map(Tensor.data_ptr, self.params)), list(map(Tensor.stride, self.params))
        if addresses == self.addresses and strides == self._strides:
            return []
        now, before = zip(addresses, strides, strict=True), zip(self.addresses, self._strides, strict=True)
        return [slot for slot, (one, other) in enumerate(zip(now, before, strict=True)) if one != other]

    def require_same_kind(self, slots: Sequence[int]) -> None:
        for slot in slots:
            was, now = ((tuple(t.shape), t.dtype, t.device) for t in (self.homes[slot], self.params[slot]))
            if was != now:
                raise DistoptError(
                    f"{self.names[slot]} was {was} at wrap() and is now {now}. Move, cast and resize the "
                    "model before wrap(), or close() the optimizer and wrap a new one, which starts "
                    "without state."
                )

    def renew_homes(self, slots: Sequence[int]) -> None:
        """Whoever still holds one of the old homes keeps its values, in other memory."""
        slots = range(len(self.homes)) if self.plan.block else slots
        moved = {slot for slot in slots if self.homes[slot].data_ptr() != self.addresses[slot]}
        old = {self._handles[slot]: (slot, self._storages[slot]) for slot in slots if slot not in moved}
        for slot, given_up in old.values():
            held = storage.tensors_over(given_up) > (len(self.homes) if self.plan.block else 1)
            if held and given_up.nbytes() and not storage.evict(given_up):
                raise DistoptError(
                    f"{self.names[slot]} was given other memory, and a tensor over its old memory is still "
                    "alive. Clone that tensor, or copy into the parameter in place, or use torch 2.13 or "
                    "newer."
                )
        for slot, home in zip(slots, self._new_homes(slots), strict=True):
            self.homes[slot] = home
        self._note_storages()

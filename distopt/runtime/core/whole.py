"""A tensor of which each rank has a part, and which is fetched when its elements are needed."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from distopt._compat.stand_in import Source
from distopt.runtime.core.tensors import same_bits


class Whole(Source):
    """An edit is made on a whole copy, which this rank holds until the owners can take their parts back.
    Other ranks may still be fetching the values from before it."""

    def __init__(self, like: Tensor, device: torch.device) -> None:
        self.like, self.device = like, device
        self.value: Tensor | None = None
        self._original: Tensor | None = None
        """While `value` has only been lent: what it should still be."""

    @abstractmethod
    def fetch(self, device: torch.device, own: bool) -> Tensor:
        """Unless it is to be the caller's `own`, it stays unchanged."""

    @abstractmethod
    def note_open(self) -> None:
        """It is about to get a `value`. This may refuse."""

    def read(self, on_host: bool = False) -> Tensor:
        device = torch.device("cpu") if on_host else self.device
        # What goes to the host is about to be saved or copied, so nothing is gained by caching it.
        return self.fetch(device, own=on_host) if self.value is None else self.value.to(device)

    def open(self, blank: bool) -> Tensor:
        if self.value is not None:
            return self.value.to(self.device)
        self.note_open()
        return torch.empty_like(self.like, device=self.device) if blank else self.fetch(self.device, own=True)

    def write(self, values: Tensor) -> None:
        self.value, self._original = values, None

    def lend(self) -> Tensor:
        if self.value is None:
            with torch.inference_mode(False):
                self.value = self.open(blank=False)
                self._original = self.value.clone()
        self.value = self.value.to(self.device)
        return self.value

    def rebind(self, values: Tensor) -> None:
        self.note_open()
        alike = (values.dtype, values.stride()) == (self.like.dtype, self.like.stride())
        self.write(values if alike else torch.empty_like(self.like, device=values.device).copy_(values))

    def follow(self, edit: Callable[[Tensor], object]) -> None:
        """Make an edit that is also recorded for the parts."""
        for values in (self.value, self._original):
            if values is not None:
                edit(values)

    def edited(self) -> Tensor | None:
        """The value, if the parts and what is recorded for them no longer give it."""
        if self.value is not None and self._original is not None and same_bits(self.value, self._original):
            return None
        return self.value

    def close(self) -> None:
        self.value = self._original = None

"""Which parameters training has left as they were, so that a checkpoint may leave them out."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import local_tensor
from distopt.runtime.core.tensors import plain_parts

_SAMPLES = 256


def _sample(param: Tensor) -> list[Tensor]:
    parts = (part.data for part in plain_parts(local_tensor(param)))
    flats = (part.reshape(-1) for part in parts if type(part) is Tensor and part.layout == torch.strided)
    return [
        flat[:: len(flat) // _SAMPLES | 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for flat in flats
        if flat.numel() > 1 and not flat.is_meta
    ]


class Frozen:
    """A loop may change a frozen weight itself, as when it merges an adapter into it. Samples show that."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.restart(())

    def restart(self, trained: Iterable[Tensor]) -> None:
        """After a load, which tells what the run has `trained` so far."""
        self._trained = set(trained)
        self._samples: dict[Tensor, list[Tensor]] | None = None

    def before_update(self) -> None:
        if self._samples is None:
            params = list(self._module.parameters())
            self._trained.update(param for param in params if param.requires_grad)
            self._samples = {param: _sample(param) for param in params if param not in self._trained}

    def is_untouched(self, param: Tensor) -> bool:
        if param.requires_grad or param in self._trained:
            return False
        if not (before := (self._samples or {}).get(param)):
            return True
        now = _sample(param)
        return len(now) == len(before) and all(
            torch.equal(one.cpu(), other.cpu()) for one, other in zip(now, before, strict=True)
        )

"""Which parameters training has left as they were, so that a checkpoint may leave them out."""

import weakref
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import local_tensor
from distopt.runtime.core.tensors import plain_parts

_SAMPLES = 256
_trained: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()
"""The names of each module's own parameters that any optimizer of this process has found trainable."""


def _marks(param: Tensor) -> Iterator[Tensor]:
    """A sum of its bits shows an edit of any element, and samples show one that only moves them."""
    for part in (part.data for part in plain_parts(local_tensor(param))):
        if type(part) is Tensor and part.layout == torch.strided and part.numel() and not part.is_meta:
            flat = part.resolve_conj().contiguous().view(-1).view(torch.uint8)
            words = flat if len(flat) % 8 or flat.storage_offset() % 8 else flat.view(torch.int64)
            yield torch.cat([words.sum().view(1), words[:: len(words) // _SAMPLES | 1].long()])


class Frozen:
    """A loop may change a frozen weight itself, as when it merges an adapter into it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._marks: dict[Tensor, list[Tensor]] | None = None
        """From the first update, or from the last load."""

    def before_update(self) -> None:
        if self._marks is None:
            self.restart(_trained_in(self._model))

    def restart(self, trained: Collection[Tensor]) -> None:
        """After a load, which tells what the run has `trained` so far."""
        self._marks = {}
        for module in self._model.modules():
            own = dict(module.named_parameters(recurse=False))
            names = {name for name, param in own.items() if param.requires_grad or param in trained}
            _trained[module] = names
            self._marks |= {param: list(_marks(param)) for name, param in own.items() if name not in names}

    def untouched(self, model: nn.Module) -> set[Tensor]:
        """Of a model of which the wrapped one may be a part."""
        trained = _trained_in(model)
        return {
            p for p in model.parameters() if not (p.requires_grad or p in trained or self._has_changed(p))
        }

    def _has_changed(self, param: Tensor) -> bool:
        if (before := (self._marks or {}).get(param)) is None:
            return False
        now = list(_marks(param))
        return len(now) != len(before) or not all(
            torch.equal(a.cpu(), b.cpu()) for a, b in zip(now, before, strict=True)
        )


def _trained_in(model: nn.Module) -> set[Tensor]:
    pairs = ((module, pair) for module in model.modules() for pair in module.named_parameters(recurse=False))
    return {param for module, (name, param) in pairs if name in _trained.get(module, ())}

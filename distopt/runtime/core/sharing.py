"""Which of a model's parameters and buffers are each rank's own, and which the ranks keep equal."""

import re
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distopt._compat.distributed import ignore_list
from distopt._compat.dtensor import is_dtensor
from distopt._compat.tensors import module_tables
from distopt.meta import Job
from distopt.plan import Spread
from distopt.strategy.schema import Settings

_WRAPPERS = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|stage\d+_)\.")


def plain_name(name: str) -> str:
    """Without the parts that `torch.compile`, activation checkpoints and a pipeline's `Stages` add."""
    return _WRAPPERS.sub("", name)


class Sharing:
    """From DDP's ignore list, which a plain module can have too, and from `unshared` and `sync_buffers`."""

    def __init__(
        self,
        module: nn.Module,
        ddp: DistributedDataParallel | None,
        settings: Settings,
        spread: Callable[[str, int], Spread | None] = lambda name, ndim: None,
        fsdp: bool = False,
    ) -> None:
        self.spread, self._fsdp = spread, fsdp
        """How the strategy lets a tensor of that name and number of dimensions differ between ranks."""
        self._module, self._ddp, self._selectors = module, ddp, settings.unshared
        self._syncs = settings.sync_buffers and (ddp is None or ddp.broadcast_buffers)
        self._listed = set(map(plain_name, ddp.parameters_to_ignore if ddp else ignore_list(module)))

    def check(self, job: Job) -> None:
        """Refuse what cannot be applied to this model."""
        if self._ddp is not None and self._ddp.broadcast_buffers and not self._syncs:
            raise job.refusal("sync_buffers", "DDP syncs them itself. Build it with broadcast_buffers=False.")
        if self._selectors:
            self._check_selectors(job)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        named = self._module.named_parameters(remove_duplicate=False)
        shapes = {
            plain_name(name): tuple(param.size()) for name, param in named if not nn.parameter.is_lazy(param)
        }
        for prefix, buffers, _ in module_tables(self._module):
            for key, buffer in buffers.items():
                shapes[plain_name(f"{prefix}.{key}".lstrip("."))] = (
                    () if buffer is None else tuple(buffer.shape)
                )
        return shapes

    def _check_selectors(self, job: Job) -> None:
        shapes = self.shapes()
        job.require_matches("unshared", self._selectors, shapes, "the model's parameters and buffers")
        selected = [name for name, shape in shapes.items() if self._selects(name, len(shape))]
        if self._ddp is not None and (unknown := [name for name in selected if name not in self._listed]):
            raise job.refusal(
                "unshared",
                f"DDP would still keep {unknown[0]} equal on all ranks. Pass the plain module to wrap(), and "
                "build no DDP.",
            )

    def _selects(self, name: str, ndim: int) -> bool:
        return any(selector.matches(name, ndim) for selector in self._selectors)

    def _is_own(self, name: str, tensor: Tensor) -> bool:
        return plain_name(name) in self._listed or self._selects(plain_name(name), tensor.ndim)

    def own_parameters(self) -> set[int]:
        """Their ids. A tied one may be selected by any of its names, but DDP goes by the first."""
        named = self._module.named_parameters(remove_duplicate=self._ddp is not None)
        return {id(param) for name, param in named if self._is_own(name, param)}

    def syncs_buffer(self, name: str, buffer: Tensor) -> bool:
        """FSDP leaves them to each rank."""
        return not self._fsdp and self.is_common(name, buffer)

    def is_common(self, name: str, buffer: Tensor) -> bool:
        differs = is_dtensor(buffer) or self.spread(plain_name(name), buffer.ndim) is not None
        return self._syncs and not (differs or self._is_own(name, buffer))

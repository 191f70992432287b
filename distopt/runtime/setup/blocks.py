"""Which modules of a model FSDP is to gather as one, and which parameters stay whole. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from distopt.runtime.core.sharing import plain_name

Use = tuple[nn.Module, str]


@dataclass(frozen=True)
class Cut:
    units: dict[nn.Module, list[Tensor]]
    """Each with the parameters that it shards, inner ones first."""
    blocks: set[nn.Module]
    """The units that may be freed between forward and backward."""
    roots: list[nn.Module]
    """The outermost units, which are called from outside."""
    whole: dict[Tensor, str]
    """With the reason."""
    uses: dict[Tensor, list[Use]]


def _runs(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(module, torch.jit.ScriptModule)


def _callables(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules inside that have a forward and parameters."""
    for child in _weighty(module):
        yield from [child] if _runs(child) else _callables(child)


def _weighty(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def _kind(module: nn.Module) -> type:
    """Through the wrappers of the compiler and of activation checkpoints."""
    inner = [child for name, child in module.named_children() if not plain_name(f"{name}.")]
    return _kind(inner[0]) if inner else type(module)


def _repeats(module: nn.Module) -> bool:
    kinds = [_kind(child) for child in _weighty(module)]
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and len(set(kinds)) < len(kinds)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists that have a class more than once."""
    repeats = _repeats(module)
    for child in _weighty(module):
        if not repeats or _repeats(child):
            yield from _repeated(child)
        else:
            yield from [child] if _runs(child) else _callables(child)


def _matching(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    """A `*` matches dots too, so only the outermost count."""
    taken: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in taken and name and fnmatchcase(plain_name(name), pattern):
            taken.update(module.modules())
            yield from [module] if _runs(module) else _callables(module)


def _obstacle(module: nn.Module, param: Tensor) -> str | None:
    if type(param) is not nn.Parameter or type(param.data) is not Tensor:
        return f"is a {type(param).__name__}"
    if not (param.is_floating_point() and param.layout == torch.strided and param.itemsize > 1):
        return "is no dense tensor of floats"
    if not (param.ndim and param.numel() and param.is_contiguous()):
        return "has no rows in order"
    if isinstance(module, nn.RNNBase | torch.jit.ScriptModule) or getattr(module, "sparse", None) is True:
        return "is in an RNN, a sparse table or TorchScript"
    return None


def cut(
    model: nn.Module, patterns: Sequence[str] | None, stays: Callable[[str, Tensor], bool], is_called: bool
) -> Cut:
    """`stays` picks parameters that are to stay whole. Unless the model `is_called`, only its parts are."""
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    whole: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            uses[param].append((module, name.rpartition(".")[2]))
            if reason := "is kept so by the strategy" if stays(name, param) else _obstacle(module, param):
                whole[param] = reason

    def has_alone(unit: nn.Module) -> list[Tensor]:
        inside = set(unit.modules())
        return [param for param in unit.parameters() if all(module in inside for module, _ in uses[param])]

    roots = list(dict.fromkeys([model] if is_called and _runs(model) else _callables(model)))
    found = _repeated(model) if patterns is None else (one for p in patterns for one in _matching(model, p))
    # A tied weight has to lie in one unit, so a block that shares one is left to its root.
    blocks = {one for one in found if len(has_alone(one)) == len(list(one.parameters()))}
    chosen, taken = blocks | set(roots), set(whole)
    order = [module for module in model.modules() if module in chosen]
    units: dict[nn.Module, list[Tensor]] = {}
    for unit in sorted(order, key=lambda one: sum(inner in chosen for inner in one.modules())):
        own = [param for param in has_alone(unit) if param not in taken]
        taken.update(own)
        sizes: Counter[torch.dtype] = Counter()
        for param in own:
            sizes[param.dtype] += param.numel() * param.requires_grad
        units[unit] = [p for p in own if not p.requires_grad or p.dtype == sizes.most_common(1)[0][0]]
        whole |= dict.fromkeys(set(own) - set(units[unit]), "has another dtype than the rest of its block")
    whole |= dict.fromkeys(uses.keys() - taken, "is in no single module that is called")
    return Cut(units, blocks, roots, whole, dict(uses))

"""Finds out whether an unknown optimizer treats each element by itself, from the operators that it runs.

It has to run only element-wise ones, and the same ones with the same numbers on a part as on the whole.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt._compat.dispatch import Watching
from distopt._compat.stand_in import is_foreach, written_names
from distopt._compat.tensors import tensors_in, tree_map
from distopt.runtime.setup.trial_optimizer import Dummy, TrialOptimizer

_MOVES = {"alias", "clone", "copy_", "detach", "fill_", "zero_", "_to_copy"}
_MEASURES = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


class _NotByElement(Exception):
    pass


def _is_by_element(operator: Any, tensors: list[Tensor]) -> bool:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    if is_foreach(operator):
        return name not in _MEASURES
    plain = name in _MOVES or name.endswith("_like") or torch.Tag.pointwise in operator.tags
    return plain or not any(tensor.ndim for tensor in tensors)


class _Traced(TrialOptimizer):
    """On one tensor."""

    def __init__(self, original: Optimizer, dummy: Dummy, empty_groups: bool) -> None:
        super().__init__(original, [dummy], empty_groups)
        self.trace: list[str] = []
        self.moved = False
        """An operator has written the weights. Another library's kernel would do so out of sight."""
        self.train()

    def run(self, action: Callable[[Any], Any], seed: int = 0) -> Any:
        def watched(optimizer: Any) -> Any:
            with Watching(self._note):
                return action(optimizer)

        return super().run(watched, seed)

    def _note(self, operator: Any, args: Any, kwargs: Any) -> None:
        if operator.namespace == "profiler":
            return
        if not _is_by_element(operator, tensors_in((args, kwargs))):
            raise _NotByElement
        shape, weights = list(self.params[0].shape), self.params[0].data_ptr()
        self.moved |= bool(written_names(operator)) and any(
            x.data_ptr() == weights for x in tensors_in(args[:1])
        )
        numbers = [
            None if type(one) is list and one[:1] and isinstance(one[0], int) and one == shape else one
            for one in args
        ]
        self.trace.append(
            repr(tree_map(lambda x: x.ndim if isinstance(x, Tensor) else x, (operator, numbers, kwargs)))
        )

    def keys(self) -> set[str]:
        """Of the state's tensors that have the parameter's shape."""
        param, state = self.params[0], self.optimizer.state[self.params[0]]
        shaped = {key for key, one in state.items() if type(one) is Tensor and one.ndim}
        like = (param.shape, param.dtype, True)
        if any((state[key].shape, state[key].dtype, state[key].is_contiguous()) != like for key in shaped):
            raise _NotByElement
        if not all(isinstance(one, Tensor | int | float | None) for one in state.values()):
            raise _NotByElement
        return shaped


def keys_by_element(
    optimizer: Optimizer, small: Dummy, real: Iterable[tuple[Dummy, tuple[int, ...]]], empty_groups: bool
) -> frozenset[str] | None:
    """None unless it is. `real` has tensors on the meta device, each with the shape of this rank's part."""
    try:
        if not (first := _Traced(optimizer, small, empty_groups)).moved:
            return None
        keys = first.keys()
        for whole, shape in real:
            one, other = (
                _Traced(optimizer, own, empty_groups) for own in (whole, whole._replace(shape=shape))
            )
            if one.trace != other.trace:
                return None
            keys |= one.keys() | other.keys()
    except Exception:
        return None
    return frozenset(keys)

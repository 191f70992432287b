"""Finds out whether an unknown optimizer treats each element by itself, from the operators that it runs.

It has to run only element-wise ones, and the same ones with the same numbers on a part as on the whole.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distopt._compat.dispatch import Watching
from distopt._compat.stand_in import written_names
from distopt._compat.tensors import tensors_in, tree_map
from distopt.runtime.buckets.optimizer_piecewise import is_by_element
from distopt.runtime.setup.trial_optimizer import Dummy, TrialOptimizer


class _NotByElement(Exception):
    pass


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
        if not is_by_element(operator, args, kwargs):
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

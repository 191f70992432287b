"""The private operators with which torch clips and unscales gradients, and the insides of GradScaler."""

from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten

FOREACH = {
    _aten._foreach_norm: _aten.linalg_vector_norm,
    _aten._foreach_mul_: _aten.mul_,
    _aten._foreach_div_: _aten.div_,
    _aten._foreach_neg_: _aten.neg_,
    _aten._foreach_clamp_min_: _aten.clamp_min_,
    _aten._foreach_clamp_max_: _aten.clamp_max_,
}
"""Each operator on a list, with the one that it applies to each tensor."""
TO_COPY = _aten._to_copy.default
UNSCALE = _aten._amp_foreach_non_finite_check_and_unscale_


_stepping_scaler: ContextVar[Any] = ContextVar("stepping_scaler", default=None)


@cache
def follow_scalers() -> None:
    """For good: let `scale_of_stepping_scaler` know of every GradScaler that calls an optimizer's `step()`.

    A scaler tells its scale only to an optimizer that claims to unscale by itself, which Lightning then
    refuses to clip.
    """
    original = torch.amp.GradScaler._maybe_opt_step

    @wraps(original)
    def step(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = _stepping_scaler.set(scaler)
        try:
            return original(scaler, *args, **kwargs)
        finally:
            _stepping_scaler.reset(token)

    torch.amp.GradScaler._maybe_opt_step = step  # type: ignore[method-assign,assignment]


def scale_of_stepping_scaler() -> Tensor | None:
    return None if (scaler := _stepping_scaler.get()) is None else scaler._scale

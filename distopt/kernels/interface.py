"""What a kernel back end is given, and what it must do with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from distopt.errors import DistoptError

MOST_ADDENDS = 63  # As in csrc/span.h.

Scalar = float | Tensor
"""A number, or a 0-dim tensor that a kernel reads on the host only if it is on the CPU."""


class ArgumentError(DistoptError, ValueError):
    """A bad option or tensor. It is a `ValueError` too, which is what `torch.optim` raises."""


@dataclass(frozen=True)
class AdamOptions:
    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    weight_decay: Scalar
    decoupled: bool = False
    amsgrad: bool = False
    maximize: bool = False
    bias_correction: bool = True


@dataclass(frozen=True)
class AdagradOptions:
    lr: Scalar
    lr_decay: Scalar
    eps: Scalar
    weight_decay: Scalar
    warmup_lr_multiplier: Scalar = 1.0
    warmup_num_iters: Scalar = 0.0
    maximize: bool = False


@dataclass(frozen=True)
class RowWiseOptions(AdagradOptions):
    """Not for a `Kernel`: see rowwise.py."""

    decoupled: bool = False


@dataclass(frozen=True)
class SGDOptions:
    lr: Scalar
    momentum: Scalar
    dampening: Scalar
    weight_decay: Scalar
    nesterov: bool = False
    maximize: bool = False


Options = AdamOptions | AdagradOptions | SGDOptions


@dataclass(frozen=True)
class Trust:
    """The layer-wise trust ratio of LARS and LAMB, with every default filled in."""

    coeff: Scalar
    weight_decay: Scalar
    """Replaces the decay of the options."""
    eps: Scalar = 0.0
    adapt: bool | Tensor = True
    """False fixes the ratio at 1, and keeps the rest of the formula."""
    trust_clip: bool = False
    lr_in_momentum: bool = True


@dataclass
class Compact:
    """Makes a batch one whose state and masters may be in the forms of compact.py.

    All its tensors are flat. The state is fp32, bf16 or 8-bit codes, whatever the weights are, and masters
    of int16 are packed. The update uses the new moments before they are rounded, so `measure` stores
    nothing, and `adapt` works them out again.
    """

    origins: list[int]
    """For each tensor, the counter of the rounding noise at its first element."""
    scales: dict[str, list[Tensor]] = field(default_factory=dict)
    """Of the state, if that is 8-bit codes."""


@dataclass
class Batch:
    """Tensors on one device that share options. Each list has one entry per tensor, and one dtype.

    A caller may keep a batch and pass it again, as long as its tensors keep their memory.
    """

    params: list[Tensor]
    grads: list[Tensor]
    """Of the dtype of the masters if there are any, and otherwise of the parameters."""
    state: dict[str, list[Tensor]]
    """By torch's names (`exp_avg`, `sum`, ...), of the gradients' dtype."""
    steps: list[Tensor]
    """0-dim float32 counts that already include this update. Kernels only read them."""
    masters: list[Tensor] | None = None
    """fp32 copies of bf16 or fp16 `params`. An element whose rounded master differs from its weight is
    re-seeded from the weight; then the masters are updated, and rounded into `params`."""
    cache: dict[str, Any] = field(default_factory=dict)
    """For what a kernel can reuse when it sees this batch again."""
    scratch_grads: bool = False
    """Lets `update` overwrite `grads`, where that saves a temporary of their size."""
    addends: list[list[Tensor]] = field(default_factory=list)
    """For `update`: lists like `grads`. The gradient is then the sum of all of them, in their order."""
    factors: list[float] = field(default_factory=list)
    """In that sum, of `grads` and then of each of the `addends`."""
    squares: Tensor | None = None
    """With `addends`: float64, with two columns. The first gets each tensor's squared norm of that sum."""
    copies: list[list[Tensor]] = field(default_factory=list)
    """Lists like `params`, to which the new weights are written too."""
    compact: Compact | None = None


@dataclass(frozen=True)
class Scaling:
    """Two optional 0-dim float32 tensors on the batch's device, which the host never reads."""

    grad_scale: Tensor | None = None
    """Divides the gradient. The batch's own gradients stay as they are."""
    found_inf: Tensor | None = None
    """If it is not 0, nothing is written."""


class Kernel(ABC):
    """The arithmetic of one update. It knows nothing of ranks, and may be called from any thread."""

    name: str
    fuses = False
    """It takes a batch's `addends` and `copies`. Give neither to any other kernel."""
    widens = False
    """It also takes `grads` of the weights' dtype beside `masters`."""

    @abstractmethod
    def update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        """Apply the plain, elementwise rule."""

    @abstractmethod
    def measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor:
        """First pass of a layer-wise update: advance Adam's or Adagrad's state, and take the norms.

        Returns the squares of |w| and of |g| (SGD) or |u| (the others), one row per tensor, on the
        batch's device. Rows of the parts of one tensor add up to the row of the whole.
        """

    @abstractmethod
    def adapt(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, squares: Tensor) -> None:
        """Second pass: move the weights by the ratios that `squares`, now of whole tensors, give."""

    @abstractmethod
    def step(self, options: Options, trust: Trust | None, batch: Batch, scaling: Scaling) -> None:
        """A whole update of whole tensors. Unlike the other methods, it first adds 1 to `batch.steps`."""


def is_zero(value: Scalar) -> bool:
    """Whether a term can be left out. A tensor counts as not zero, since looking could wait for a device."""
    return not isinstance(value, Tensor) and value == 0


def state_names(options: Options) -> tuple[str, ...]:
    """The keys of `Batch.state` that these options use."""
    if isinstance(options, AdamOptions):
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if options.amsgrad else ("exp_avg", "exp_avg_sq")
    if isinstance(options, AdagradOptions):
        return ("sum",)
    return () if is_zero(options.momentum) else ("momentum_buffer",)

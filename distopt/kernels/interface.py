"""What a kernel back end is given, and what it must do with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Scalar = float | Tensor


@dataclass(frozen=True)
class AdamOptions:
    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: float
    weight_decay: float
    decoupled: bool = False
    amsgrad: bool = False
    maximize: bool = False
    bias_correction: bool = True


@dataclass(frozen=True)
class AdagradOptions:
    lr: Scalar
    lr_decay: float
    eps: float
    weight_decay: float
    warmup_lr_multiplier: float = 1.0
    warmup_num_iters: float = 0.0
    maximize: bool = False


@dataclass(frozen=True)
class SGDOptions:
    lr: Scalar
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool = False
    maximize: bool = False


Options = AdamOptions | AdagradOptions | SGDOptions


@dataclass(frozen=True)
class Trust:
    """The layer-wise trust ratio of LARS and LAMB, with every default filled in."""

    coeff: float
    weight_decay: float
    """Replaces the decay of the options."""
    eps: float = 0.0
    adapt: bool = True
    """False fixes the ratio at 1, and keeps the rest of the formula."""
    trust_clip: bool = False
    lr_in_momentum: bool = True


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

"""Adagrad for embedding tables, with the state of FBGEMM and TorchRec."""

from torch.optim.optimizer import ParamsT

from distopt.functional.rules import RowWiseAdagradRule
from distopt.kernels.interface import Scalar
from distopt.optim.base import KernelOptimizer, arguments


class RowWiseAdagrad(KernelOptimizer):
    """Keeps one sum s for each row. For each touched row: s += mean(g^2), and w -= lr g / (sqrt(s) + eps).

    A sparse gradient touches the rows that it lists, and a dense one those that are not all zero. Decay
    reaches only those: it adds weight_decay w to g or, if decoupled, multiplies w by 1 - lr weight_decay.
    """

    rule = RowWiseAdagradRule()

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lr_decay: Scalar = 0,
        weight_decay: Scalar = 0,
        initial_accumulator_value: Scalar = 0,
        eps: Scalar = 1e-10,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(**arguments(locals()), kernel="auto")

"""`torch.optim.Optimizer` classes on distopt's kernels. They work with and without `distopt.wrap`."""

from distopt.functional.known import RULES
from distopt.optim import in_backward
from distopt.optim.layerwise import LAMB, LARS
from distopt.optim.muon import Muon
from distopt.optim.rowwise import RowWiseAdagrad
from distopt.optim.standard import SGD, Adagrad, Adam, AdamW, FusedAdam

__all__ = ["LAMB", "LARS", "SGD", "Adagrad", "Adam", "AdamW", "FusedAdam", "Muon", "RowWiseAdagrad"]

for _class in (LAMB, LARS, SGD, Adagrad, Adam, AdamW, FusedAdam, RowWiseAdagrad):
    RULES[_class] = _class.rule
    in_backward.register(_class)
RULES[Muon] = Muon.rule

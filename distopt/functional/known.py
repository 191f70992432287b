"""The optimizers whose rule distopt knows."""

import torch

from distopt.functional.muon_rule import TorchMuonRule
from distopt.functional.rules import AdagradRule, AdamRule, Rule, SGDRule

RULES: dict[type, Rule] = {
    torch.optim.Adam: AdamRule(),
    torch.optim.AdamW: AdamRule(decoupled=True),
    torch.optim.Adagrad: AdagradRule(),
    torch.optim.SGD: SGDRule(),
    torch.optim.Muon: TorchMuonRule(),
}
"""`distopt.optim` adds its classes."""


def rule_for(optimizer: torch.optim.Optimizer) -> Rule | None:
    """None for a class that distopt does not know, even a subclass of a known one: it may do anything."""
    return RULES.get(type(optimizer))

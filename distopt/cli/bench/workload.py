"""What `distopt bench` trains when it is given no model: a GPT of 10 million parameters, on random tokens."""

import torch
from torch import Tensor

from distopt.demo.model import GPT, next_token_loss

_VOCABULARY = 4096
_CONTEXT = 64
_SEQUENCES = {"cpu": 1, "cuda": 32}


def model() -> GPT:
    return GPT(_VOCABULARY, _CONTEXT, width=384, layers=4, heads=6)


def loss(model: GPT) -> Tensor:
    device = model.head.weight.device
    tokens = torch.randint(_VOCABULARY, (_SEQUENCES[device.type], _CONTEXT + 1), device=device)
    return next_token_loss(model, tokens)

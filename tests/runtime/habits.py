"""What loops do to weights. Each habit gets the model, its optimizer, and a dict to keep tensors in."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def weights(model):
    return list(model.parameters())


def rebind(model, optimizer, held):
    for param in weights(model):
        param.data = param.data * 0.9


def snapshot_and_rebind(model, optimizer, held):
    held["snapshot"] = [param.data for param in weights(model)]
    rebind(model, optimizer, held)


def roll_back(model, optimizer, held):
    for param, kept in zip(weights(model), held.pop("snapshot", ()), strict=False):
        param.data = kept


def swap_heads(model, optimizer, held):
    model.head.weight.data, model.extra.weight.data = model.extra.weight.data, model.head.weight.data


def borrow(model, optimizer, held):
    """In torch, the tensor is the weight from now on."""
    held["lent"] = [model.head.weight.data.flip(0)]
    model.head.weight.data = held["lent"][0]


def edit_the_borrowed(model, optimizer, held):
    for tensor in held.get("lent", ()):
        tensor.mul_(0.5)


def from_a_vector(model, optimizer, held):
    held["vector"] = [torch.cat([param.detach().flatten() for param in weights(model)]) + 0.01]
    nn.utils.vector_to_parameters(held["vector"][0], weights(model))


def let_go(model, optimizer, held):
    held.clear()


def keep_a_state_dict(model, optimizer, held):
    held["state dict"] = [value for value in model.state_dict().values() if value.is_floating_point()]


def share(model, optimizer, held):
    for value in model.state_dict().values():
        value.share_memory_()


def clamp(model, optimizer, held):
    for param in weights(model):
        param.data.clamp_(-0.2, 0.2)


def other_strides(model, optimizer, held):
    model.head.weight.data = model.head.weight.data.t().clone(memory_format=torch.contiguous_format).t()


ON_WEIGHTS = [
    *(rebind, snapshot_and_rebind, roll_back, swap_heads, borrow, edit_the_borrowed, from_a_vector, let_go),
    *(keep_a_state_dict, share, clamp, other_strides),
]


def practise(pair, habit, held):
    """`held` has a dict for each side."""
    for (model, optimizer), own in zip(pair.sides(), held, strict=True):
        habit(model, optimizer, own)


def check_held(held):
    rounds = any(
        one.is_cuda and one.dtype != torch.float64 for one in tree_leaves(held) if torch.is_tensor(one)
    )
    rtol, atol = (1e-5, 1e-7) if rounds else (1e-9, 1e-11)
    torch.testing.assert_close(*held, rtol=rtol, atol=atol, check_stride=False, check_device=False)

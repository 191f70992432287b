"""Methods from torch's own list, applied to `.grad` and to the state on one rank or on all, against DDP.

DISTOPT_DRAWS sets the number of draws, for a longer run.
"""

import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt._compat.tensors import tree_map
from tests.places import own_device
from tests.ranks import on_devices, rank, world
from tests.runtime.oracle import FAST, FORWARD, OPTIMIZERS, SMALL_BUCKETS, build, loss_of, possible_here

DRAWS, PER_STEP = int(os.environ.get("DISTOPT_DRAWS", 8)), 10
# These are about a tensor's place in memory or in a graph, or give elements that are not set.
NOT_OF_VALUES = """
__array_wrap__ __dlpack__ __dlpack_device__ __hash__ __repr__ __format__ __reduce_ex__ __setstate__
__deepcopy__ _is_view _version data_ptr const_data_ptr storage storage_offset storage_type
untyped_storage is_set_to is_shared is_pinned pin_memory share_memory_ backward retain_grad
requires_grad_ detach_ register_hook new_empty new_empty_strided new register_post_accumulate_grad_hook
rename_ refine_names hash_tensor cuda xpu mtia ipu _clear_non_serializable_cached_data as_strided
as_strided_ as_strided_scatter resize resize_as _nested_tensor_size _nested_tensor_strides
_nested_tensor_storage_offsets
"""
RESHAPES = {
    "resize_",
    "resize_as_",
    "t_",
    "transpose_",
    "squeeze_",
    "unsqueeze_",
    "swapaxes_",
    "swapdims_",
    "set_",
}
METHODS = sorted(
    {method.__name__ for method in torch.overrides.get_overridable_functions()[torch.Tensor]}
    - {*NOT_OF_VALUES.split(), *RESHAPES}
    & set(dir(torch.Tensor))
)


def arguments(shape, seed):
    """To be tried in turn, until torch takes some."""
    generator = torch.Generator().manual_seed(seed)
    other = torch.rand(shape, generator=generator, dtype=torch.float64).to(own_device())
    index = torch.tensor([2, 0]).to(own_device())
    tuples = [(), (other,), (0.25,), (1,), (0,), (other, other), (0, 1), (-0.01, 0.02), (other > 0.5, 0.5)]
    tuples += [
        (0, index),
        (0, index, 0.5),
        (0, index, other[:2]),
        (0, 1, 2),
        (other.t(),),
        (other[0],),
        ((-1,),),
    ]
    random.Random(seed).shuffle(tuples)
    return tuples


def outcome(tensor, name, given, seed):
    torch.manual_seed(seed)
    result = getattr(tensor, name)(*given)
    dense = lambda one: one.to_dense().cpu().clone() if isinstance(one, torch.Tensor) else one  # noqa: E731
    return tree_map(dense, tuple(result) if isinstance(result, tuple) else result)


def accepted(tensor, name, seed):
    """The arguments, and whether the call writes."""
    for given in arguments(tensor.shape, seed):
        trial = tensor.cpu().clone()
        try:
            result = outcome(trial, name, [one.cpu() if torch.is_tensor(one) else one for one in given], seed)
            if result is not NotImplemented:
                outcome(tensor.clone(), name, given, seed)
                return given, bool(trial._version)
        except Exception:
            continue
    return None, False


def apply(draw, tensors):
    name, seed, reader = draw.choice(METHODS), draw.randrange(1000), draw.choice([None, *range(world())])
    ours, theirs = tensors
    given, writes = accepted(theirs, name, seed)
    if given is not None and (writes or reader in (None, rank())):
        found, expected = (outcome(tensor, name, given, seed) for tensor in (ours, theirs))
        if isinstance(expected, torch.Tensor | np.ndarray | float | tuple | list):
            torch.testing.assert_close(found, expected, equal_nan=True, msg=f"{name}{given}: {{}}".format)
        else:
            assert found == expected, name
    for tensor in tensors if writes else ():
        tensor.nan_to_num_(0.1, 0.2, 0.3).clamp_(-3, 3)
    if reader is not None and draw.random() < 0.5:
        dist.barrier()
    return given is not None


@on_devices(2, 3)
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_draw_matches_ddp(seed):
    warnings.simplefilter("ignore")  # Many of the methods are deprecated.
    draw, modules, applied = random.Random(seed), [build(), build()], 0
    strategy = SMALL_BUCKETS | possible_here(draw.choice([FAST, FORWARD]))
    optimizers = [OPTIMIZERS["adamw"](module.parameters()) for module in modules]
    optimizers[0] = distopt.wrap(modules[0], optimizers[0], strategy)
    models = [modules[0], DistributedDataParallel(modules[1])]
    for step in range(4):
        for model in models:
            loss_of(model, step, rank(), items=40).backward()
        for _ in range(PER_STEP):
            name = draw.choice(["first.weight", "second.weight", "head.weight"])
            params = [module.get_parameter(name) for module in modules]
            if step and draw.random() < 0.5:
                tensors = [one.state[param]["exp_avg"] for one, param in zip(optimizers, params, strict=True)]
            else:
                tensors = [param.grad for param in params]
            applied += apply(draw, tensors)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(*(module.state_dict() for module in modules))
    assert applied > PER_STEP

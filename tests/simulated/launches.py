"""Estimates how many kernels CUDA would launch for the operators that run on the simulated device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.simulated import device

_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "set_",
    "record_stream",
    "_has_compatible_shallow_copy_type",
}
# How many tensors fit into the arguments of one launch, by the number of lists.
_TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}
_SORTING_LAUNCHES = 10  # `index_put_` sorts its indices before it accumulates.


class Launches(TorchDispatchMode):
    """Collectives do not count. `slow` has the foreach operators that would go tensor by tensor."""

    def __init__(self):
        super().__init__()
        self.by_operator, self.slow = Counter(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        launches = operator.namespace == "aten" and not operator.is_view and name not in _NO_KERNEL
        if launches and any(tensor.device.type == device.NAME for tensor in tensors):
            self.by_operator[name] += self._count(name, args)
        return result

    def _count(self, name, args):
        if name in ("cat", "stack"):
            return -(-len(args[0]) // (128 if all(part.is_contiguous() for part in args[0]) else 64))
        if not name.startswith(("_foreach_", "_fused_")):
            return _SORTING_LAUNCHES if name == "index_put_" else 1
        lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]
        if name.startswith("_foreach_") and len(lists[0]) > 1 and not _is_fast(name, lists, args):
            self.slow.add(name)
            return len(lists[0])
        return -(-len(lists[0]) // _TENSORS_PER_LAUNCH[min(len(lists), 5)])


def _is_fast(name, lists, args):
    """Tensors that go together have one layout. All have one dtype, but a copy may convert a whole list."""
    dtypes = [{tensor.dtype for tensor in tensors} for tensors in lists]
    factors = {arg.dtype for arg in args if isinstance(arg, torch.Tensor) and not arg.is_cpu}
    if name != "_foreach_copy_":
        dtypes = [factors.union(*dtypes)]
    layouts = ({(tensor.shape, tensor.stride()) for tensor in row} for row in zip(*lists, strict=True))
    return all(len(found) == 1 for found in (*dtypes, *layouts))

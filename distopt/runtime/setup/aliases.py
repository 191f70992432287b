"""Parameters whose memory something else can see at the time when they move into a bucket."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from distopt._compat import storage
from distopt._compat.dtensor import local_tensor
from distopt.runtime.core import graphs
from distopt.runtime.core.params import ParamAdapter
from distopt.transport import Control


@contextlib.contextmanager
def _put_back(adapters: Sequence[ParamAdapter], always: bool) -> Iterator[None]:
    before = [(adapter, adapter.local()) for adapter in adapters]
    try:
        yield
    except BaseException:
        always = True
        raise
    finally:
        for adapter, data in before if always else ():
            adapter.point_to(data)


def aliases_kept(
    adapters: Sequence[ParamAdapter], model: nn.Module
) -> contextlib.AbstractContextManager[None]:
    """One whose memory the user or a CUDA graph can see is in that memory afterwards, and so is away."""
    for graph in graphs.alive(adapters[0].tensor.device) if adapters else ():
        graphs.hold(graph, (adapter.local() for adapter in adapters))
    plain = (
        p
        for p in map(local_tensor, model.parameters())
        if not nn.parameter.is_lazy(p) and type(p.data) is Tensor
    )
    in_model = [param.untyped_storage() for param in plain if param.layout == torch.strided]
    ours = Counter(map(storage.handle, in_model))
    memories = ((adapter, adapter.tensor.untyped_storage()) for adapter in adapters)
    held = [
        adapter
        for adapter, memory in memories
        if storage.tensors_over(memory) > ours[storage.handle(memory)] * adapter.tensors_over_memory
    ]
    return _put_back(held, always=True)


def _in_other_processes(adapters: Sequence[ParamAdapter]) -> list[ParamAdapter]:
    return [one for one in adapters if storage.is_in_another_process(one.tensor.untyped_storage())]


def shared_memory_kept(
    adapters: Sequence[ParamAdapter], control: Control
) -> contextlib.AbstractContextManager[None]:
    """Collective. Another process goes on seeing the weights, unless that process is another rank."""
    files = {one: storage.shared_file(one.tensor.untyped_storage()) for one in _in_other_processes(adapters)}
    users = Counter(
        chain.from_iterable(control.exchange(set(files.values()), "the other ranks' shared memory"))
    )
    return _put_back([one for one, file in files.items() if file and users[file] == 1], always=True)


def shared_memory_kept_on_error(adapters: Sequence[ParamAdapter]) -> contextlib.AbstractContextManager[None]:
    return _put_back(_in_other_processes(adapters), always=False)

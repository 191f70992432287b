"""Lets torch's own code for CUDA graphs capture on the simulated device."""

import contextlib

import pytest
import torch

from tests.simulated import device


@contextlib.contextmanager
def as_cuda():
    module = torch.get_device_module(device.NAME)
    capturing = module.Stream()

    @contextlib.contextmanager
    def graph(own, pool=None, stream=None, **_):
        torch.accelerator.synchronize()
        with module.stream(stream or capturing):
            own.capture_begin()
            try:
                yield
            finally:
                own.capture_end()

    stand_ins = {
        "CUDAGraph": device.Graph,
        "graph": graph,
        "Stream": module.Stream,
        "stream": module.stream,
        "current_stream": module.current_stream,
        "synchronize": torch.accelerator.synchronize,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
        yield

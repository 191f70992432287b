"""For the bodies of tests that run on an accelerator, be that the simulated one or a GPU."""

import contextlib

import torch

from tests import simulated
from tests.places import is_simulated, own_device


def backend():
    return simulated.backend.NAME if is_simulated() else "nccl"


def keep_busy():
    """Queue a kernel of some milliseconds on the current stream. The simulated device is always late."""
    if own_device().type == "cuda":
        with torch.cuda.device(own_device()):
            torch.cuda._sleep(10**7)


@contextlib.contextmanager
def no_synchronisation():
    """Raises RuntimeError if the host waits for a whole stream in here. It may wait for an event."""
    if is_simulated():
        before = simulated.device.synchronisations()
        yield
        if waits := simulated.device.synchronisations() - before:
            raise RuntimeError(f"The host synchronized with the device {waits} times.")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")

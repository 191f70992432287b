"""Builds and loads the device in csrc/. Loading makes it the accelerator of this process, for good."""

import contextlib
import ctypes
import functools
import hashlib
import os
import queue
import subprocess
import sysconfig
import threading
import types
from pathlib import Path

import torch
from filelock import FileLock

NAME = "sim"
_SOURCES = Path(__file__).with_name("csrc")
_library = None
_operators = torch.library.Library("aten", "IMPL")
_collectives = queue.SimpleQueue()


def build():
    """The path of the library. It takes about half a minute, once for each torch and each change."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    key = hashlib.blake2b(sources + torch.__version__.encode(), digest_size=8).hexdigest()
    target, root = _SOURCES.parents[2] / "build" / f"simulated-{key}.so", Path(torch.__file__).parent
    target.parent.mkdir(exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            command = [
                os.environ.get("CXX", "c++"),
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                _SOURCES / "device.cpp",
            ]
            command += ["-isystem", root / "include", "-isystem", sysconfig.get_path("include")]
            command += [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", target.with_suffix(".part")], check=True)
            target.with_suffix(".part").rename(target)
    return target


def load():
    """Call this before the first backward, which starts autograd's thread for each device."""
    global _library
    _library = ctypes.CDLL(str(build()))
    for counter in ("host_waits", "event_waits", "reserved_bytes", "allocated_bytes", "pinned_bytes"):
        getattr(_library, f"sim_{counter}").restype = ctypes.c_int64
    _library.sim_is_capturing.restype = _library.sim_starts_a_block.restype = ctypes.c_bool
    _library.sim_begin_capture.restype = ctypes.c_void_p
    _library.sim_take_problems.restype = ctypes.c_char_p
    _library.sim_access.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_char_p]
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    default_stream = torch.Stream(0, 0, torch._C._autograd.DeviceType.PrivateUse1.value)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        default_stream=lambda device=None: default_stream,
        get_device_name=lambda device: "simulated",
        manual_seed_all=lambda seed: generator.manual_seed(seed),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        SIMGraph=Graph,
        is_current_stream_capturing=_library.sim_is_capturing,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],  # Activation checkpoints ask for it.
        _initialized=True,
        device=lambda index: contextlib.nullcontext(),
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,  # Without it, torch 2.9 skips `torch.accelerator.synchronize()`.
        # These are for FSDP.
        Stream=lambda priority=0: torch.Stream(NAME),
        Event=lambda: torch.Event(NAME),
        current_stream=torch.accelerator.current_stream,
        stream=_on_stream,
    )
    torch._register_device_module(NAME, module)
    module.default_generators = [generator := torch.Generator(NAME)]
    torch._C._sim_hasPrimaryContext = lambda index: index == 0
    _operators.impl("native_dropout", _dropout, "PrivateUse1")
    torch.serialization.register_package(
        11,
        lambda storage: str(storage.device) if storage.device.type == NAME else None,
        lambda storage, place: _restored(storage) if place.startswith(NAME) else None,
    )
    threading.Thread(target=_serve, name="simulated device", daemon=True).start()


def _dropout(x, chance, train):
    """The CPU's would draw from the host's generator."""
    mask = torch.empty_like(x).bernoulli_(1 - chance)
    return x * mask / (1 - chance), mask.bool()


def _restored(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(NAME).untyped_storage()


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


class Graph:
    """As much of `torch.cuda.CUDAGraph` as a capture and a replay need."""

    def __init__(self, **_):
        pass

    def capture_begin(self):
        self.handle = ctypes.c_void_p(_library.sim_begin_capture())

    def capture_end(self):
        _library.sim_end_capture()

    def replay(self):
        _library.sim_replay(self.handle)


@contextlib.contextmanager
def elsewhere():
    """Inside, the current device is another rank's. It is a problem if a context is made there."""
    _library.sim_be_elsewhere(True)
    try:
        yield
    finally:
        _library.sim_be_elsewhere(False)


def is_loaded():
    return _library is not None


def _serve():
    while True:
        _library.sim_run_until_collective()
        try:
            _collectives.get()()
        except Exception as error:
            _library.sim_report(repr(error).encode())
        _library.sim_finish_collective()


def launch_collective(name, reads, writes, run):
    """On the current stream. In its turn, the device's thread calls `run` with both lists as CPU tensors."""
    for tensor in (*reads, *writes):
        assert tensor.device.type == NAME and tensor.is_contiguous(), f"{name} takes dense device tensors"
    for tensors, written in ((reads, False), (writes, True)):
        for tensor in tensors:
            _library.sim_access(tensor.data_ptr(), tensor.nbytes, written, name.encode())
    on_host = [list(map(_on_host, tensors)) for tensors in (reads, writes)]
    _collectives.put(lambda: run(*on_host))
    _library.sim_launch_collective()


@functools.cache  # A type that is made anew each time would be cyclic garbage.
def _array_type(nbytes):
    return ctypes.c_char * nbytes


def _on_host(tensor):
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype)
    return torch.frombuffer(_array_type(tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)


def host_waits():
    """How often the host has waited for the device."""
    return _library.sim_host_waits()


def synchronisations():
    """The waits for all that a stream or the device was given, as opposed to those for an event."""
    return host_waits() - _library.sim_event_waits()


def reserved_bytes():
    """What the allocator has had to take, if the device is as late as it may be."""
    return _library.sim_reserved_bytes()


def allocated_bytes():
    return _library.sim_allocated_bytes()


def pinned_bytes():
    return _library.sim_pinned_bytes()


def starts_a_block(address):
    return _library.sim_starts_a_block(ctypes.c_void_p(address))


def empty_cache():
    torch.accelerator.synchronize()
    _library.sim_empty_cache()


def take_problems():
    """The races since the last call, and the errors of kernels that ran after their launch."""
    torch.accelerator.synchronize()
    return _library.sim_take_problems().decode().splitlines()

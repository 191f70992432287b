"""The private names of Python's own that distopt uses."""

import contextlib
import importlib
import threading
from collections.abc import Callable


def before_executors_end(callback: Callable[[], None]) -> Callable[[], None]:
    """At exit, Python shuts down all executors, then joins the threads, and only then runs `atexit`."""
    with contextlib.suppress(RuntimeError):  # That has begun already.
        importlib.import_module("concurrent.futures.thread")  # Its own callback is to run after this one.
        threading._register_atexit(callback)  # type: ignore[attr-defined]
    return callback


def join_threads() -> None:
    """What Python does at exit. In a child of multiprocessing, that would come after the exit handlers."""
    threading._shutdown()  # type: ignore[attr-defined]

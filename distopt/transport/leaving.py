"""The end of a process. One that ends well stays until no other rank can need its part of the state."""

import dis
import multiprocessing.process
import multiprocessing.util
import sys
import threading
import time
import warnings
import weakref
from functools import cache, wraps
from typing import Any, Protocol

from distopt._compat.distributed import gloo_back_ends
from distopt._compat.threads import join_threads
from distopt.transport.group import sever

# Ranks that end together have done so by then.
_MOMENT_S = 2.0
_exit: SystemExit | None = None


class Server(Protocol):
    timeout_s: float

    def leave(self) -> None: ...

    def abort(self) -> None: ...

    def join(self, seconds: float) -> bool: ...


_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


def stay_for(server: Server) -> None:
    _note_exit_status()
    _servers.add(server)
    # Unlike `atexit`, this also runs in the children of multiprocessing. It comes after the user's handlers.
    handler = multiprocessing.util.Finalize(None, _stay, exitpriority=-100)
    weakref.finalize(server, handler.cancel).atexit = False


@cache
def _note_exit_status() -> None:
    """Python does not tell the handlers that run at exit what the status will be."""
    original = sys.exit

    @wraps(original)
    def exit_(status: Any = None, /) -> Any:
        global _exit
        try:
            original(status)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _exit = error if error.code else None
            raise

    sys.exit = exit_


def _has_failed() -> bool:
    error = sys.exc_info()[1]
    if error is not None:
        return not isinstance(error, SystemExit) or bool(error.code)
    if _exit is not None and (last := _exit.__traceback__) is not None:
        frame = last.tb_frame  # The outermost that it has reached. If that has returned, it has caught it.
        returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        if not returned or frame.f_globals is vars(multiprocessing.process):
            return True
    return hasattr(sys, "last_value")


def _stay() -> None:
    servers = list(_servers)
    _servers.clear()
    try:
        if _has_failed():
            return
        join_threads()  # One of them may be saving.
        start = time.monotonic()
        for server in servers:
            server.leave()
        if all(server.join(start + _MOMENT_S - time.monotonic()) for server in servers):
            return
        for back_end in gloo_back_ends():  # A rank that waits for this one there has to see that it is gone.
            sever(back_end, [peer for peer in range(back_end.size()) if peer != back_end.rank()])
        for server in servers:
            while not server.join(server.timeout_s):  # If the other rank dies, the connection breaks.
                warnings.warn(
                    "This rank's script has ended, but it stays for a rank that may yet save the optimizer's "
                    "state. To let it go, call optimizer.close() on the ranks that are still running.",
                    stacklevel=1,
                )
    finally:
        for server in servers:  # A thread that wakes while Python shuts down would abort the process.
            server.abort()
            server.join(_MOMENT_S)

"""The peak of a process's proportional set size (PSS), without sampling. Linux only."""

import ctypes
import gc
import re
from pathlib import Path

_PROC = Path("/proc/self")


def obstacle() -> str | None:
    """Why PSS cannot be read here, and the remedy."""
    if (_PROC / "smaps_rollup").exists() and "Pss_Shmem" in _read("smaps_rollup"):
        return None
    return "PSS comes from /proc/self/smaps_rollup. Run it on Linux 5.3 or later."


class Peak:
    """The most private and shared memory, in MiB, above what the process held when this was made.

    A page that n processes share counts 1/n. Pages of files, such as libraries, do not count, since their
    share depends on what else runs on the machine.

    The kernel keeps an exact peak only of the resident size. That differs from the figure wanted by mapped
    files and by the others' part of the shared pages, and `update` subtracts those. Call it after each
    step: while they grow, the peak is only as exact as the calls are frequent.
    """

    def __init__(self) -> None:
        gc.collect()
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)  # Or freed memory would be used again for nothing.
        self.mib = 0.0
        self._start = _counted(_read("smaps_rollup"))
        _restart_peak()

    def update(self) -> None:
        now = _read("smaps_rollup")
        uncounted = now["Rss"] - _counted(now)
        self.mib = max(self.mib, _read("status")["VmHWM"] - uncounted - self._start)
        _restart_peak()


def _counted(sizes: dict[str, float]) -> float:
    return sizes["Pss_Anon"] + sizes["Pss_Shmem"]


def _read(name: str) -> dict[str, float]:
    fields = re.findall(r"^(\w+):\s+(\d+) kB$", (_PROC / name).read_text(), re.MULTILINE)
    return {key: int(kib) / 1024 for key, kib in fields}


def _restart_peak() -> None:
    (_PROC / "clear_refs").write_text("5")

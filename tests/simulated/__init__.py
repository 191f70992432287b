"""A simulated accelerator, on which distopt's code for streams runs unchanged with torch's CPU build.

Tests reach it through `tests/accelerators.py`. docs/contributing.md says what it can and cannot show.
"""

from tests.simulated import backend, device


def install():
    """Make it the accelerator of this process, for good."""
    device.load()
    backend.register()

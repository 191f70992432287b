"""An update of some rows of a table is an update of a copy of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor


@contextlib.contextmanager
def taken(rows: Any, *tables: Tensor | None) -> Iterator[list[Any]]:
    """Copies of what the index `rows` picks from each table, which are written back afterwards."""
    copies = [None if table is None else table[rows].contiguous() for table in tables]
    yield copies
    for table, copy in zip(tables, copies, strict=True):
        if table is not None and copy is not None:
            table[rows] = copy

"""State that an unknown optimizer keeps for a whole group, as one stack in the entry of its first parameter.

distopt keeps each parameter's slice in that parameter's own entry, as a stack of one, so that it can go
to any rank. What else only the first entry has, such as a count, is copied to all.
These convert, in place, the entries of one group's parameters.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.runtime.buckets.store import Entry


def _is_stack(value: Any, param: Tensor, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == param.ndim + 1 and len(value) == count


def stacked_keys(params: Sequence[Tensor], entries: Sequence[Entry]) -> set[str]:
    """Those that only the first entry has, if one of them is a stack."""
    own = entries[0].keys() - entries[1].keys() if len(entries) > 1 else set()
    return own if any(_is_stack(entries[0][key], params[0], len(params)) for key in own) else set()


def take_apart(params: Sequence[Tensor], entries: Sequence[Entry], keys: Collection[str]) -> None:
    for key in stacked_keys(params, entries).intersection(keys) if keys else ():
        value = entries[0][key]
        pieces = value.split(1) if _is_stack(value, params[0], len(params)) else None
        for position, entry in enumerate(entries):
            entry[key] = pieces[position] if pieces else copy.deepcopy(value)


def put_together(params: Sequence[Tensor], entries: Sequence[Entry], keys: Collection[str]) -> None:
    slices = {key for key in keys if all(_is_stack(entry.get(key), params[0], 1) for entry in entries)}
    for key in keys if slices and len(entries) > 1 else ():
        if key in slices:
            entries[0][key] = _joined([entry.pop(key) for entry in entries])
        for entry in entries[1:]:
            entry.pop(key, None)


def _joined(pieces: list[Tensor]) -> Tensor:
    """Without a copy, if they still lie as they were cut."""
    first = pieces[0]
    if type(first) is Tensor and first.is_contiguous():
        room = first.untyped_storage().nbytes() - first.storage_offset() * first.itemsize
        places = [first.data_ptr() + number * first.nbytes for number in range(len(pieces))]
        if room >= len(pieces) * first.nbytes and list(map(Tensor.data_ptr, pieces)) == places:
            return first.as_strided((len(pieces), *first.shape[1:]), (first.numel(), *first.stride()[1:]))
    return torch.cat(pieces)

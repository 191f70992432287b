"""Tensors that came from the meta device. They hold a mark until the user fills them."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import is_dtensor, local_tensor
from distopt.errors import CheckpointError, DistoptError
from distopt.transport import Transport

_BLANKS = "_distopt_blanks"
_MARK = 0xA5
"""Each byte of a tensor that cannot hold NaN."""


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bytes(dense: Tensor) -> Tensor:
    return dense.view(-1).view(torch.uint8)


def blank_like(meta: Tensor, device: torch.device) -> Tensor:
    if _has_nan(meta):
        return torch.full_like(meta.data, torch.nan, device=device)
    blank = torch.empty(meta.shape, dtype=meta.dtype, device=device)
    _bytes(blank).fill_(_MARK)
    return blank


def _is_blank(tensor: Tensor) -> Tensor:
    if _has_nan(tensor) or not tensor.numel():
        return tensor.isnan().any()
    marked = _bytes(tensor.contiguous()).eq(_MARK).view(-1, tensor.itemsize).all(1)
    return marked.any() if tensor.itemsize > 2 else marked.all()  # A small integer may have that value.


def copy_from_first(transport: Transport, tensor: Tensor) -> None:
    if transport.group.size > 1 and tensor.numel():
        dense = tensor.contiguous()
        transport.broadcast(_bytes(dense), 0, "the first rank's weights").wait()
        if dense is not tensor:
            tensor.copy_(dense)


class _Blank(NamedTuple):
    module: nn.Module
    key: str
    name: str
    common: bool
    param: Tensor | None
    """In forward, FSDP has another in its place."""

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.key) if self.param is None else self.param


class Unfilled:
    """At a module's first call, all ranks make sure that it is filled, and the copies are made equal."""

    def __init__(self, everyone: Transport, copies: Transport | None) -> None:
        self._everyone, self._copies = everyone, copies
        self._blanks: list[_Blank] = []

    def add(self, module: nn.Module, key: str, name: str, common: bool, param: Tensor | None = None) -> None:
        self._blanks.append(_Blank(module, key, name, common, param))

    def guard(self, roots: Sequence[nn.Module]) -> None:
        inside = {root: set(root.modules()) for root in roots}
        outside = [one for one in self._blanks if not any(one.module in own for own in inside.values())]
        for root in roots:
            if blanks := [one for one in self._blanks if one.module in inside[root]] + outside:
                handles: list[Any] = []
                check = torch.compiler.disable(partial(self._check, blanks, handles))
                handles.append(root.register_forward_pre_hook(check, prepend=True))
                vars(root)[_BLANKS] = blanks

    def _check(self, blanks: list[_Blank], handles: list[Any], root: nn.Module, *_: object) -> None:
        now = [one.tensor for one in blanks]
        with torch.no_grad():
            marks = torch.stack([_is_blank(local_tensor(one).data) for one in now]).float()
            if self._everyone.group.size > 1:
                self._everyone.sum(marks, "the other ranks to begin their first forward")
            if missing := [one for one, mark in zip(blanks, marks.tolist(), strict=True) if mark]:
                raise DistoptError(_complaint(missing))
            for one, tensor in zip(blanks, now, strict=True):
                transport = self._copies if is_dtensor(tensor) else self._everyone
                if one.common and transport is not None:
                    copy_from_first(transport, local_tensor(tensor).data)
        handles.pop().remove()
        del vars(root)[_BLANKS]


def require_filled(model: nn.Module, names: Container[str]) -> None:
    """This rank's parts of what is about to be saved under these names."""
    blanks = (one for module in model.modules() for one in vars(module).get(_BLANKS, ()))
    if missing := [one for one in blanks if one.name in names and _is_blank(local_tensor(one.tensor).data)]:
        raise CheckpointError(_complaint(missing))


def _complaint(missing: list[_Blank]) -> str:
    names = missing[0].name + f" and {len(missing) - 1} more" * (len(missing) > 1)
    remedy = "Call distopt.load(), or initialise the model in place, on every rank."
    if all(one.param is None for one in missing):
        remedy = (
            "No file has the buffers that are not persistent. Assign them, or build the model under "
            "accelerate.init_empty_weights(), which gives only the parameters no values."
        )
    return f"{names} came from the meta device, and has not been filled. {remedy}"

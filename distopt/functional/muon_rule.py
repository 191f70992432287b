"""How to read the groups and the state of Muon."""

from typing import Any

import torch

from distopt.functional.rules import Granularity, Group, MomentumRule
from distopt.kernels.interface import ArgumentError
from distopt.kernels.muon import ROW_VARIANCE, MuonOptions
from distopt.kernels.orthogonal import QUINTIC, Coefficients
from distopt.kernels.scalars import number, snapshot

_MOST_ITERATIONS = 99
_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def _coefficients(group: Group) -> Coefficients:
    given, steps = group.get("ns_coefficients", QUINTIC), group.get("ns_steps", 5)
    if not (_is_count(steps) or steps == 0) or steps > _MOST_ITERATIONS:
        raise ArgumentError(f"Invalid ns_steps: {steps!r}. Use a whole number from 0 to {_MOST_ITERATIONS}.")
    try:
        listed = given if isinstance(given[0], list | tuple) else [given] * steps
        return tuple((float(a), float(b), float(c)) for a, b, c in listed)
    except (TypeError, ValueError, IndexError, KeyError):
        raise ArgumentError(
            f"Invalid ns_coefficients: {given!r}. Use three numbers, or a list with three for each iteration."
        ) from None


class TorchMuonRule(MomentumRule):
    """It has no extensions, whatever keys a group has."""

    name = "muon"
    numeric = ("lr", "weight_decay", "momentum", "eps")
    granularity = Granularity.MATRIX

    def _extensions(self, group: Group) -> dict[str, Any]:
        return {"dtype": torch.bfloat16}

    def options(self, group: Group) -> MuonOptions:  # type: ignore[override]
        if (adjust := group.get("adjust_lr_fn")) not in (None, "original", "match_rms_adamw"):
            raise ArgumentError(f"Invalid adjust_lr_fn: {adjust!r}. Use 'original' or 'match_rms_adamw'.")
        return MuonOptions(
            lr=snapshot("lr", group["lr"], signed=True),
            weight_decay=snapshot("weight_decay", group["weight_decay"]),
            momentum=snapshot("momentum", group["momentum"]),
            nesterov=bool(group["nesterov"]),
            coefficients=_coefficients(group),
            eps=number("eps", group["eps"]),
            match_rms=adjust == "match_rms_adamw",
            **self._extensions(group),
        )

    def state(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0.0}


class MuonRule(TorchMuonRule):
    def _extensions(self, group: Group) -> dict[str, Any]:
        dtype, split, beta = group.get("ns_dtype"), group.get("split"), group.get("row_beta")
        if dtype not in _DTYPES:
            raise ArgumentError(f"Invalid ns_dtype: {dtype!r}. Use one of: {', '.join(map(str, _DTYPES))}.")
        split = 1 if split is None else tuple(split) if isinstance(split, list | tuple) else split
        if not (_is_count(split) or (isinstance(split, tuple) and split and all(map(_is_count, split)))):
            raise ArgumentError(f"Invalid split: {split!r}. Use a number of blocks, or a list of their rows.")
        beta = None if beta is None else number("row_beta", beta)
        return {"dtype": dtype, "flatten": bool(group.get("flatten")), "split": split, "row_beta": beta}

    def state(self, group: Group) -> dict[str, float]:
        return super().state(group) | ({} if group.get("row_beta") is None else {ROW_VARIANCE: 0.0})

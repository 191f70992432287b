"""Builds the optimizers that a strategy's `optimizer` block describes."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.meta import Job
from distopt.runtime import named_parameters, plain_name
from distopt.strategy import schema

_CLASSES = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "sgd": "SGD"}
_OWN_CLASSES = {"rowwise_adagrad": "RowWiseAdagrad", "muon": "Muon"}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
# Outside any numbered block, so that the `output` of an attention layer is not one.
_HEAD = re.compile(r"([^.\d][^.]*\.)*(head|lm_head|output|classifier|score|fc)")
_FILTERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def build_optimizers(
    block: schema.Optimizer, module: nn.Module, job: Job, defaults: Mapping[str, Mapping[str, Any]] = {}
) -> list[Optimizer]:
    """One, or for `muon` two. `defaults` take the place of torch's, by the optimizer's name."""
    named = named_parameters(module)
    named = {name: param for name, param in named.items() if param.is_floating_point() or param.is_complex()}
    if block.name != "muon":
        return [_build(block, named, job, "optimizer", defaults)]
    job.require_matches("optimizer.exclude", block.exclude, {name: p.shape for name, p in named.items()})
    others = _not_hidden(module, bool(block.flatten))
    hidden = {
        name: param
        for name, param in named.items()
        if param not in others and not any(one.matches(name, param.ndim) for one in block.exclude)
    }
    if not hidden:
        raise job.refusal("optimizer.name", "the model has no hidden matrices for Muon. Use adamw.")
    optimizers = [_build(block, hidden, job, "optimizer", defaults)]
    if rest := {name: param for name, param in named.items() if name not in hidden}:
        optimizers.append(
            _build(
                block.rest or schema.Rule.model_validate({"name": "adamw"}),
                rest,
                job,
                "optimizer.rest",
                defaults,
            )
        )
    return optimizers


def _not_hidden(module: nn.Module, flatten: bool) -> set[Tensor]:
    """Embeddings, the output head, and whatever is neither a matrix nor a stack of several."""
    others: set[Tensor] = set()
    for name, part in module.named_modules():
        inner = getattr(
            part, "base_layer", getattr(part, "original_module", part)
        )  # Through PEFT's wrappers.
        head = isinstance(inner, nn.Linear) and _HEAD.fullmatch(plain_name(name))
        if head or isinstance(inner, nn.Embedding | nn.EmbeddingBag):
            others.update(part.parameters())
        if callable(find := getattr(part, "get_output_embeddings", None)) and isinstance(
            found := find(), nn.Module
        ):
            others.update(found.parameters())
        for param in part.parameters(recurse=False):
            plain = (
                flatten if isinstance(part, _FILTERS) else param.ndim <= 3 and min(param.shape, default=0) > 1
            )
            if param.ndim < 2 or param.is_complex() or not plain:
                others.add(param)
    return others


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    return options | ({"ns_dtype": _DTYPES[options["ns_dtype"]]} if "ns_dtype" in options else {})


def _build(
    block: schema.Rule,
    named: dict[str, Tensor],
    job: Job,
    key: str,
    defaults: Mapping[str, Mapping[str, Any]],
) -> Optimizer:
    """Its groups are those listed, and then one for the others."""
    rest, shapes, groups = dict(named), {name: tuple(param.shape) for name, param in named.items()}, []
    for group in block.groups:
        job.require_matches(f"{key}.groups", group.match, shapes)
        names = [name for name in rest if any(one.matches(name, len(shapes[name])) for one in group.match)]
        if not names and not job.resolution.elsewhere:
            patterns = ", ".join(map(str, group.match))
            raise job.refusal(
                f"{key}.groups", f"earlier groups take all that {patterns} matches. Move this group up."
            )
        groups.append({"params": [rest.pop(name) for name in names], **_arguments(group.options())})
    if rest:
        groups.append({"params": list(rest.values())})
    options = {**defaults.get(block.name, {}), **_arguments(block.options())}
    if block.name in _CLASSES:
        return getattr(torch.optim, _CLASSES[block.name])(groups, **options)  # type: ignore[no-any-return]
    from distopt import optim  # That package is slow to import.

    return getattr(optim, _OWN_CLASSES[block.name])(groups, **options)  # type: ignore[no-any-return]

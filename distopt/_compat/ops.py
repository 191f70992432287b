"""ATen's multi-tensor operators, and the private parts of `torch.optim` that the optimizers need."""

from functools import cache
from importlib import import_module

import torch
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_maximum_ = torch._foreach_maximum_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_neg = torch._foreach_neg
foreach_norm = torch._foreach_norm
foreach_sqrt = torch._foreach_sqrt

fused_adagrad_ = torch._fused_adagrad_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_

# Unlike `torch.compiler.disable`, this does not import the compiler when it decorates.
never_compiled = torch._disable_dynamo


def has_fused(rule: str, device: torch.device) -> bool:
    """Whether ATen has a fused operator for this rule on this kind of device."""
    if device.type not in _get_fused_kernels_supported_devices():
        return False
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::_fused_{rule}_", key)


def current_device_in_use(like: torch.device) -> bool:
    """False if this process is known to have no context on the current device of that kind."""
    has_context = getattr(torch._C, f"_{like.type}_hasPrimaryContext", None)
    return has_context is None or has_context(torch.accelerator.current_device_index())


def sparse_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Those of a COO tensor that may hold duplicates."""
    return tensor._indices()


def hpu_is_lazy() -> bool:
    return import_module("habana_frameworks.torch.utils.internal").is_lazy()


def hpu_mark_step() -> None:
    import_module("habana_frameworks.torch.core.step_closure")._mark_step_if_lazy()


@cache
def has_fast_bfloat16() -> bool:
    """Whether this CPU has instructions for products in bf16."""
    checks = (getattr(torch.cpu, f"_is_{name}_supported", None) for name in ("avx512_bf16", "amx_tile"))
    return any(check and check() for check in checks)

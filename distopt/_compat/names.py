"""The private names that distopt cannot do without. tests/test_compat.py sees that the lists are complete."""

import pkgutil
from collections.abc import Iterable

import torch

from distopt.errors import DistoptError

OLDEST, NEWEST = "2.9", "2.16"
"""The releases of torch between which distopt is tested."""


def _each(owner: str, names: str) -> list[str]:
    return [f"{owner}{name}" for name in names.split()]


AT_IMPORT = [
    *_each(
        "torch:", "_disable_dynamo _fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_ Tensor._use_count"
    ),
    *_each("torch:_foreach_", "add add_ addcmul_ copy_ div maximum_ mul mul_ neg norm sqrt zero_"),
    *_each("torch:ops.aten._foreach_", "clamp_max_ clamp_min_ div_ mul_ neg_ norm zero_"),
    *_each("torch:ops.aten.", "_amp_foreach_non_finite_check_and_unscale_ _has_compatible_shallow_copy_type"),
    *_each("torch:ops.aten.", "_to_copy"),
    *_each("torch._C:", "DispatchKey DispatchKeySet _dispatch_key_parse _disabled_torch_function_impl"),
    *_each("torch._C:", "_storage_Use_Count _storage_address _will_engine_execute_node"),
    *_each("torch.utils._foreach_utils:", "_foreach_supported_types _get_fused_kernels_supported_devices"),
    *_each("torch.utils._pytree:", "tree_leaves tree_map tree_map_with_path"),
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch._dynamo.eval_frame:skip_code",
]
IN_USE = [
    *_each("torch._C:", "_current_autograd_node _current_graph_task_id DisableTorchFunctionSubclass"),
    *_each("torch._C:", "_dispatch_has_kernel_for_dispatch_key _dispatch_key_for_device _has_storage"),
    *_each("torch._C:", "_pop_torch_dispatch_stack _push_on_torch_dispatch_stack"),
    *_each("torch._C:", "_set_throw_on_mutable_data_ptr"),
    *_each("torch.distributed:ProcessGroupGloo._Options.", "_devices _threads"),
    *_each(
        "torch:Tensor.",
        "_backward_hooks _indices _is_view _make_wrapper_subclass _post_accumulate_grad_hooks _version",
    ),
    *_each("torch:UntypedStorage.", "_cdata _get_shared_fd _share_cuda_"),
    *_each("torch:nn.Module.", "_call_impl _compiled_call_impl"),
    *_each("torch.autograd:", "Variable._execution_engine _profiler_enabled profiler._is_profiler_enabled"),
    *_each("torch.distributed.distributed_c10d:", "_abort_process_group _new_process_group_helper"),
    *_each("torch.distributed.distributed_c10d:", "_get_default_group _get_default_store"),
    *_each("torch.distributed.distributed_c10d:_world.", "pg_group_ranks pg_map"),
    *_each("torch.distributed:ProcessGroup.", "_device_types _get_backend"),
    *_each("torch:", "_amp_foreach_non_finite_check_and_unscale_ ops.aten._unsafe_view"),
    "torch._dynamo:callback_handler.register_start_callback",
    "torch._dynamo:callback_handler.start_callbacks",
    "torch:amp.GradScaler._maybe_opt_step",
    "torch:jit._script.RecursiveScriptClass",
    "torch:storage._share_memory_map",
]


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def _refuse(missing: list[str]) -> None:
    if missing:
        raise DistoptError(
            f"distopt needs {', '.join(missing)}, which torch {torch.__version__} does not have. Nothing has "
            f"been changed. Install a torch from {OLDEST} to {NEWEST}, or a newer distopt."
        )


def require_names(names: Iterable[str]) -> None:
    _refuse([name.replace(":", ".") for name in names if not _exists(name)])


def require_members(owner: object, names: str) -> None:
    """For those that only an instance has."""
    _refuse(
        [
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
            for name in names.split()
            if not hasattr(owner, name)
        ]
    )

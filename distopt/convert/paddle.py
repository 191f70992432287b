"""The fields of Paddle's `fleet.DistributedStrategy`, as version 3.3 has them: `flag` and `flag_configs`."""

import glob
from typing import Any

from distopt.convert import blocks
from distopt.convert.draft import Draft, Kind, as_count
from distopt.fields.values import as_list, as_number, as_switch, as_whole, show

NAME = "Paddle fleet strategy"
MARKS = "hybrid_configs, or a flag's options such as sharding_configs"

_CARRIED = ("lars", "lamb", "gradient_merge", "sharding", "localsgd", "amp")
_OTHERS = ("recompute", "pipeline", "tensor_parallel", "dgc", "adaptive_localsgd", "a_sync", "qat")
_FLAGS = (*_CARRIED, *_OTHERS)
_SIGNS = (*(f"{flag}_configs" for flag in (*_FLAGS, "hybrid")), "fuse_grad_size_in_MB", "fuse_all_reduce_ops")

REMARKS = {
    (Kind.SCRIPT, blocks.RECOMPUTE): "recompute recompute_configs",
    (Kind.SCRIPT, "Use torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)."): "sync_batch_norm",
    (Kind.LOST, blocks.WHOLE_MODEL): "pipeline pipeline_configs tensor_parallel tensor_parallel_configs",
    (Kind.LOST, "distopt has no parameter server: its ranks train in step."): "a_sync a_sync_configs",
    (Kind.LOST, "`local_sgd` averages at a fixed interval."): "adaptive_localsgd adaptive_localsgd_configs",
    (Kind.LOST, "torch.autocast has lists of its own."): "amp_configs.custom_* amp_configs.use_fp16_guard",
    (Kind.NEEDLESS, "This follows from the number of ranks."): (
        "sharding_configs.dp_degree sharding_configs.hybrid_dp hybrid_configs.dp_degree"
    ),
    (Kind.NEEDLESS, "distopt allows this without being told."): "find_unused_parameters",
    (Kind.NEEDLESS, "This tunes how Paddle computes or moves tensors, which torch and distopt decide."): (
        "fuse_* last_comm_group_size_MB nccl_comm_num sync_nccl_allreduce *hierarchical_allreduce* "
        "calc_comm_same_stream cudnn_* conv_workspace_size_limit without_graph_optimization build_strategy "
        "execution_strategy sharding_configs.*segment_* sharding_configs.use_calc_stream"
    ),
}


def recognises(config: dict[str, Any]) -> bool:
    """Many trainers have `amp` or `recompute`, so flags count only in a file that has nothing else."""
    only_flags = all(
        key in (*_FLAGS, "fp16_allreduce") and value in (True, False) for key, value in config.items()
    )
    return any(key in _SIGNS for key in config) or (bool(config) and only_flags)


def translate(draft: Draft) -> None:
    on = {flag for flag in _FLAGS if draft.get(flag, as_switch, False)}
    for flag in _FLAGS:
        if flag not in on:
            draft.note_off(flag)
            draft.note_if_given(Kind.NEEDLESS, f"{flag}_configs", "Its flag is not true, so it is not used.")
    if "sharding" in on:
        _sharding(draft)
    if "tensor_parallel" in on:
        blocks.note_model_parallelism(draft, "tensor_parallel_configs.tensor_parallel_degree")
    _hybrid(draft)
    steps = {"lars": _lars, "lamb": _lamb, "gradient_merge": _merge, "localsgd": _local_sgd, "amp": _amp}
    for flag, step in steps.items():
        if flag in on:
            step(draft)
    _reduction(draft)
    if "dgc" in on:
        for key in filter(draft.gives, ("dgc", "dgc_configs")):
            blocks.point_to_compress(draft, key, "Paddle sends only the largest elements.")


def _lars(draft: Draft) -> None:
    draft.note(Kind.SCRIPT, "lars", "Paddle applies it over Momentum: pass torch.optim.SGD to wrap().")
    draft.copy("lars.coeff", "lars_configs.lars_coeff", as_number, 0.001)
    draft.copy("lars.weight_decay", "lars_configs.lars_weight_decay", as_number, 0.0005)
    draft.copy("lars.eps", "lars_configs.epsilon", as_number, 0.0)
    _exclusions(draft, "lars", "*{}*")


def _lamb(draft: Draft) -> None:
    if draft.has("lars"):
        raise draft.error("lamb", "lars is true as well. Keep lamb for Adam, or lars for Momentum.")
    draft.note(Kind.SCRIPT, "lamb", "`lars` over Adam is LAMB: pass torch.optim.Adam to wrap().")
    draft.copy("lars.weight_decay", "lamb_configs.lamb_weight_decay", as_number, 0.01)
    _exclusions(draft, "lamb", "*{}")


def _exclusions(draft: Draft, flag: str, form: str) -> None:
    draft.carry("lars.always_adapt", False, flag)
    key = f"{flag}_configs.exclude_from_weight_decay"
    names: list[str] = draft.get(key, _as_names, [])
    if names:
        draft.carry("lars.exclude", [form.format(glob.escape(name)) for name in names], key)
        draft.note(
            Kind.ASSUMED,
            key,
            f"These match {'anywhere in' if form.endswith('*') else 'the end of'} a name, as in Paddle. But "
            "torch names parameters otherwise (norm.bias for layer_norm_0.b_0), and wrap() refuses a pattern "
            "that matches nothing. {ndim: 1} selects all biases and norms.",
        )


def _as_names(value: Any) -> list[str]:
    if not all(isinstance(name, str) for name in as_list(value)):
        raise ValueError(f"{show(value)} is not a list of names. Put each name in quotes.")
    return list(as_list(value))


def _sharding(draft: Draft) -> None:
    _model_parallel(draft, "sharding_configs", ("mp", "pp"))
    key = "sharding_configs.optimize_offload"
    draft.carry_if(draft.get(key, as_switch, False), "offload", True, key)
    blocks.accumulate(draft, "sharding_configs.gradient_merge_acc_step")
    key, stage_key = "sharding_configs.sharding_degree", "sharding_configs.stage"
    degree, stage = draft.get(key, as_count, None), draft.get(stage_key, as_whole, 1)
    if not 1 <= stage <= 3:
        raise draft.error(stage_key, f"{stage} is not a stage. Use 1, 2 or 3.")
    if degree == 1:
        why = "A group of one rank shards nothing."
        draft.note_if_given(Kind.NEEDLESS, ("sharding", key, stage_key), why)
        return
    draft.carry("sharded.stage", stage, stage_key, "sharding")
    if degree is None:
        draft.note(
            Kind.ASSUMED,
            key,
            "Paddle then shards within groups of 8 ranks. To shard over all ranks, leave out `group_size`.",
        )
    blocks.shard_within(draft, degree or 8, key)


def _hybrid(draft: Draft) -> None:
    """What Paddle's dynamic graphs go by. It has no flag."""
    _model_parallel(draft, "hybrid_configs", ("mp", "pp", "sep", "cp"))
    blocks.note_model_parallelism(draft, "hybrid_configs.ep_degree", same_batch=True)
    key = "hybrid_configs.sharding_degree"
    degree = draft.get(key, as_whole, 1)
    if degree <= 1:
        draft.note_off(key)
    elif draft.has("sharded"):
        draft.note(Kind.LOST, key, "`sharded` follows sharding_configs. Set sharding to false to use this.")
    else:
        draft.carry("sharded.stage", 1, key)
        blocks.shard_within(draft, degree, key)


def _model_parallel(draft: Draft, block: str, kinds: tuple[str, ...]) -> None:
    blocks.note_model_parallelism(draft, *(f"{block}.{kind}_degree" for kind in kinds))


def _merge(draft: Draft) -> None:
    if draft.has("accumulate"):
        why = "`accumulate` follows sharding_configs.gradient_merge_acc_step."
        return draft.note_if_given(Kind.LOST, ("gradient_merge", "gradient_merge_configs"), why)
    key, mean = "gradient_merge_configs.k_steps", "gradient_merge_configs.avg"
    steps = draft.get(key, as_count, 1)
    if steps == 1:
        why = "There is one micro-batch to an update."
        draft.note_if_given(Kind.NEEDLESS, ("gradient_merge", key, mean), why)
        return
    draft.carry("accumulate.steps", steps, key, "gradient_merge")
    if draft.get(mean, as_switch, True):
        draft.note_if_given(Kind.NEEDLESS, mean, "distopt averages the micro-batches.")
    else:
        draft.note(Kind.SCRIPT, mean, f"distopt averages. For their sum, multiply each loss by {steps}.")


def _local_sgd(draft: Draft) -> None:
    if draft.has("sharded"):
        why = "`local_sgd` needs a whole state on each rank, so it does not combine with `sharded`."
        return draft.note_if_given(Kind.LOST, ("localsgd", "localsgd_configs"), why)
    draft.copy("local_sgd.steps", "localsgd_configs.k_steps", as_count, 1)
    draft.copy("local_sgd.begin_step", "localsgd_configs.begin_step", as_whole, 1)
    draft.note(
        Kind.ASSUMED,
        "localsgd",
        "The optimizer is SGD or Momentum: with any other, Paddle ignores this flag. Up to begin_step, "
        "Paddle averages the weights and distopt the gradients, so only there do the ranks' momenta differ.",
    )


def _amp(draft: Draft) -> None:
    pure = [name for name in ("fp16", "bf16") if draft.get(f"amp_configs.use_pure_{name}", as_switch, False)]
    if not pure:
        blocks.autocast(draft, "fp16", "amp")
    else:
        draft.carry("precision.master_weights", True, f"amp_configs.use_pure_{pure[0]}")
        blocks.cast(draft, pure[0], "amp")
    start, dynamic = "amp_configs.init_loss_scaling", "amp_configs.use_dynamic_loss_scaling"
    waits = "amp_configs.decr_every_n_nan_or_inf"
    changes = {
        "growth_interval": ("amp_configs.incr_every_n_steps", as_count, 1000),
        "growth_factor": ("amp_configs.incr_ratio", as_number, 2.0),
        "backoff_factor": ("amp_configs.decr_ratio", as_number, 0.8),
    }
    unused = [waits, *(key for key, _, _ in changes.values())]
    if pure == ["bf16"]:
        draft.note_if_given(Kind.NEEDLESS, (start, dynamic, *unused), "bf16 needs no loss scale.")
        return
    draft.copy("precision.loss_scale.init", start, as_number, 32768.0)
    if not draft.copy("precision.loss_scale.dynamic", dynamic, as_switch, True):
        draft.note_if_given(Kind.NEEDLESS, unused, "The loss scale is fixed.")
        return
    for target, (key, parse, default) in changes.items():
        draft.copy(f"precision.loss_scale.{target}", key, parse, default)
    draft.note(
        Kind.NEEDLESS if draft.get(waits, as_whole, 2) == 1 else Kind.LOST,
        waits,
        "distopt lowers the scale at every overflow. Paddle waits for this many in a row, 2 by default.",
    )


def _reduction(draft: Draft) -> None:
    if draft.get("fp16_allreduce", as_switch, False):
        draft.carry("precision.reduce_dtype", "fp16", "fp16_allreduce")
    key = "fuse_grad_size_in_MB"
    if blocks.shards_weights(draft):
        draft.note_if_given(Kind.NEEDLESS, key, "Under stage 3, a block's gradients travel together.")
    elif (size := draft.get(key, as_number, None)) is not None:
        draft.carry("bucket_mb", size, key)
    else:
        draft.note(
            Kind.ASSUMED, key, "distopt chooses the size of the buckets. For Paddle's, set bucket_mb: 32."
        )
    blocks.note_averaging(draft, "gradient_scale_configs.scale_strategy", "avg")

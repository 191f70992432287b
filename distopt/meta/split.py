"""What no stage can do for a model of which the ranks have different parts."""

from collections.abc import Iterable

from distopt.errors import StrategyError
from distopt.meta.job import Job, lookup
from distopt.meta.stage import Workload
from distopt.plan import ParamSpec, Policy

_KEEP_WHOLE = (
    "keep it whole, by leaving it out of the tensor-parallel plan or listing it in FSDP's ignored_params"
)


def require_served(job: Job, policy: Policy, workload: Workload, per_rank_keys: Iterable[str]) -> None:
    if workload.ddp:
        raise StrategyError(
            "The ranks have different parts of this model, and DDP would average those with each other. "
            "Pass the model without DDP: distopt does that job among the ranks that have the same part."
        )
    for spec in workload.specs:
        if problem := _problem(spec):
            raise StrategyError(f"{spec.name} {problem}.")
    if policy.split.mixes:
        job.require_equal(
            "accumulate",
            {index: settings.accumulate for index, settings in enumerate(job.settings)},
            "The model's own collectives need all ranks in every micro-batch. Set it once, outside `ranks`.",
        )
    keys = list(per_rank_keys) if len(set(map(id, job.settings))) > 1 else []
    for spread in dict.fromkeys(spec.spread for spec in workload.specs if spec.spread):
        for first, key in ((first, key) for first in spread.holders(0) for key in keys):
            job.require_equal(
                key,
                {index: lookup(job.settings[index], key) for index in spread.across(first)},
                f"Under {spread.cause.value}, these ranks have one model between them. Set it alike for "
                "them.",
            )


def require_pipelined(job: Job, policy: Policy) -> None:
    """What no stage can do for one stage of a pipeline."""
    if policy.schedule.fixed_in_backward:
        raise job.refusal("overlap", "a pipeline's gradients are complete only at its end. Use `into: auto`.")
    for key in ("local_sgd", "unshared"):
        if job.having(key):
            raise job.refusal(key, "a pipeline's checkpoint has one copy of each stage. Remove this key.")


def _problem(spec: ParamSpec) -> str | None:
    if not (spec.spread or spec.dtensor):
        return None
    if spec.local:
        return "is listed as each rank's own, but is a DTensor or an expert. Take it out of `unshared`"
    if spec.optimizer is None and not spec.dtensor:
        return "is trainable but in no optimizer. Freeze it, or pass its optimizer to wrap() too"
    if not spec.dtensor:
        return None
    if spec.sparse or spec.row_wise:
        return f"is a DTensor, and is updated by rows. Make it dense under Adagrad, or {_KEEP_WHOLE}"
    return None

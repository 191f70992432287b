"""What a DeepSpeed config does to gradients before the update: accumulation, averaging and clipping."""

from typing import Any

from distopt.convert.blocks import AUTO, MICRO_BATCH, note_model_parallelism, ranks_per_model
from distopt.convert.draft import Draft, Kind, as_count
from distopt.fields.values import as_number, as_switch, is_off

TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def _left_to_the_trainer(draft: Draft, key: str, argument: str) -> bool:
    if draft.is_auto(key):
        draft.note(Kind.LOST, key, f"{AUTO} It is the Trainer's {argument}.")
    return draft.is_auto(key)


def accumulation(draft: Draft, degrees: tuple[str, ...]) -> None:
    """`degrees` are the keys of model parallelism, under which several ranks share a micro-batch."""
    total, micro, steps = (
        None if draft.is_auto(key) else draft.get(key, as_count, None) for key in (TOTAL, MICRO, STEPS)
    )
    draft.note_if_given(Kind.SCRIPT, (TOTAL, MICRO), MICRO_BATCH)
    split, ranks = ranks_per_model(draft, *degrees), draft.world_size
    # Here every rank has its own micro-batches, so fewer steps make up the total, if it divides.
    same_batch = bool(total and micro and ranks and total % (micro * ranks) == 0)
    note_model_parallelism(draft, *degrees, same_batch=same_batch)
    if _left_to_the_trainer(draft, STEPS, STEPS):
        return
    origin = [STEPS]
    if total and micro and ranks and same_batch and split > 1:
        origin, steps = [TOTAL, MICRO], total // (micro * ranks)
        text = f"It takes {steps} to make up {total} samples on {ranks} ranks that each run the whole model."
        draft.note_if_given(Kind.ASSUMED, STEPS, text)
    elif total and micro and ranks:
        theirs, rest = divmod(total * split, micro * ranks)
        if rest or ranks % split or steps not in (None, theirs):
            shared = f" / {split} ranks to a model" if split > 1 else ""
            raise draft.error(
                TOTAL,
                f"{total} is not {micro} x {steps or 'a whole number of steps'} x {ranks} ranks{shared}. "
                "Give the --world-size that the config was written for.",
            )
        origin, steps = origin if steps else [TOTAL, MICRO], theirs
    elif steps is None and total and micro and total != micro:
        draft.note(
            Kind.LOST,
            STEPS,
            f"DeepSpeed takes {total} / ({micro} x data-parallel ranks). Convert again with --world-size.",
        )
        return
    managed = "managed_gradient_accumulation"
    if not draft.get(managed, as_switch, True):
        draft.note_if_given(
            Kind.SCRIPT,
            (managed, STEPS),
            "Every step() updates. Run the earlier micro-batches under optimizer.no_sync(), and divide "
            "each loss by their number.",
        )
        return
    draft.note_if_given(Kind.NEEDLESS, managed, "Call step() after every micro-batch, as before.")
    if steps and steps > 1:
        draft.carry("accumulate.steps", steps, *origin)
    elif STEPS in origin:
        draft.note_off(STEPS)


def clipping(draft: Draft, by_default: str) -> None:
    """`by_default` says why a config without the key clips at 1."""
    key = "gradient_clipping"
    if _left_to_the_trainer(draft, key, "max_grad_norm"):
        return
    limit = draft.get(key, _as_limit, 1.0)
    if not draft.gives(key):
        draft.note(Kind.ASSUMED, key, by_default)
    draft.carry_if(limit > 0, "clip.max_norm", limit, key)


def _as_limit(value: Any) -> float:
    return 0.0 if is_off(value) else as_number(value)

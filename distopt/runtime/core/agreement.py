"""Checks that pass on all ranks or raise on all, and name what differs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from distopt.errors import DistoptError, StrategyError
from distopt.fields import format_ranks
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import Disagreement, RankContext
from distopt.runtime.core.tensors import digest
from distopt.transport import Control

Result = TypeVar("Result")


def together(control: Control, work: Callable[[], Result]) -> Result:
    """Do local work on every rank. If it raises on one, raise on all."""
    try:
        result, problem = work(), None
    except Exception as error:
        problem = error
    message = problem and (str(problem) if isinstance(problem, DistoptError) else repr(problem))
    messages = control.exchange(message, "the other ranks to check their set-up")
    if isinstance(problem, DistoptError) and not isinstance(problem, StrategyError):
        raise StrategyError(str(problem)) from None
    if problem is not None:
        raise problem
    if complaint := control.first_complaint(messages):
        raise StrategyError(f"On {format_ranks(complaint[1])}: {complaint[0]}")
    return result


def on_any_rank(context: RankContext, own: Bits, among: Bits, what: str) -> Bits:
    """Collective. Those of `among`, which all ranks have, that are in any rank's `own`."""

    def merge(rows: Sequence[bytes]) -> bytes:
        return bits.to_bytes(bits.union(rows), among.bit_length())

    row = bits.to_bytes(own & among, among.bit_length())
    return bits.union([context.control.post_merged(row, merge, what)()])


def require_same(control: Control, description: Mapping[str, Any], remedy: str) -> None:
    require_equal(
        control, control.numbers(digest(description), "the other ranks' set-up"), description, remedy
    )


def require_equal(control: Control, digests: Sequence[int], values: Mapping[str, Any], remedy: str) -> None:
    """Raise on every rank, naming the first of the `values` that differs, unless all their digests agree."""
    if len(set(digests)) == 1:
        return
    odd = next(rank for rank, other in enumerate(digests) if other != digests[0])
    # Only two ranks send their values, since all ranks' might not fit.
    texts = {name: str(value) for name, value in values.items()} if control.group.rank in (0, odd) else None
    everyone, ranks = control.exchange(texts, "the other ranks' values"), control.group.ranks
    for name in everyone[0] | everyone[odd]:
        ours, theirs = (everyone[rank].get(name, "missing") for rank in (0, odd))
        if ours != theirs:
            raise Disagreement(
                f"The ranks differ in {name}: {ours} on rank {ranks[0]}, but {theirs} on rank {ranks[odd]}. "
                f"{remedy}"
            )
    raise Disagreement(f"The ranks differ in the order of their parameters or options. {remedy}")

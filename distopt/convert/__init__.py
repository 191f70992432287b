"""From another library's config to the text of a strategy file. Nothing here imports torch."""

import os

from distopt.convert import deepspeed, paddle
from distopt.convert.draft import Draft
from distopt.convert.text import render
from distopt.errors import StrategyError
from distopt.strategy.reader import read
from distopt.strategy.schema import BLOCKS

__all__ = ["convert"]


def convert(path: str | os.PathLike[str], world_size: int | None = None) -> str:
    """The strategy, with comments that account for every setting of the config at `path`."""
    root = read(path)
    keys = root.value if isinstance(root.value, dict) else {}
    # DeepSpeed has `optimizer` too, and Paddle has `lars`.
    if ours := [key for key in keys if key in BLOCKS and key not in ("optimizer", "lars")]:
        raise StrategyError(
            f"{keys[ours[0]].where}: {ours[0]} is distopt's own key, so this is a strategy already. "
            "Check it with `distopt explain`, or give a DeepSpeed or Paddle config."
        )
    signs = {
        library: found
        for library in (deepspeed, paddle)
        if (found := [key for key, node in keys.items() if library.recognises(key, node.value)])
    }
    if not signs:
        raise StrategyError(
            f"{root.where}: this is neither a DeepSpeed config nor a Paddle fleet strategy. Give a file "
            "with keys such as zero_optimization or sharding_configs at its top level."
        )
    if len(signs) > 1:
        raise StrategyError(
            f"{root.where}: {signs[deepspeed][0]} is DeepSpeed's key, and {signs[paddle][0]} is Paddle's. "
            "Keep the keys of one library."
        )
    (library,) = signs
    draft = Draft(root, world_size)
    library.translate(draft)
    draft.finish(library.REMARKS)
    return render(draft, f"Converted from the {library.NAME}", os.path.basename(path))

"""From another library's config to the text of a strategy file. Nothing here imports torch.

Each format is a module with a `NAME`, `recognises(config)` for the mapping at the top of a file, `MARKS` to
tell a user what that looks for, `translate(draft)`, and `REMARKS` on the settings that it leaves alone.
"""

import os
from types import ModuleType

from distopt.convert import accelerate, blocks, deepspeed, huggingface, neox, paddle, paddlenlp
from distopt.convert.draft import Draft
from distopt.convert.text import render
from distopt.errors import StrategyError
from distopt.strategy.reader import read
from distopt.strategy.tree import Node

__all__ = ["convert"]

_FORMATS = (deepspeed, neox, accelerate, huggingface, paddlenlp, paddle)
# A file of the first format has the marks of the second too.
_EXTENDS = {neox: deepspeed, paddlenlp: huggingface}


def convert(path: str | os.PathLike[str], world_size: int | None = None) -> str:
    """The strategy, with comments that account for every setting of the config at `path`."""
    root = read(path)
    library = _format_of(root)
    draft = Draft(root, os.fspath(path), world_size)
    library.translate(draft)
    draft.finish(library.REMARKS, about_numbers=(blocks.OUTSIDE, blocks.SCHEDULE))
    return render(draft, f"Converted from the {library.NAME}")


def _format_of(root: Node) -> ModuleType:
    config = root.plain() if isinstance(root.value, dict) else {}
    marked = [library for library in _FORMATS if library.recognises(config)]
    found = [library for library in marked if library not in map(_EXTENDS.get, marked)]
    if len(found) > 1:
        names = " and of the ".join(library.NAME for library in found)
        raise StrategyError(f"{root.where}: this has keys of the {names}. Keep the keys of one library.")
    if not found:
        formats = "".join(f"\n  {library.NAME}: {library.MARKS}" for library in _FORMATS)
        raise StrategyError(
            f"{root.where}: this is not a format that `distopt convert` knows. Write a strategy as "
            f"docs/strategy.md shows, or give one of these, with such a key at its top level:{formats}"
        )
    return found[0]

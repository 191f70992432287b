"""A pipeline's checkpoint is that of the whole model. These go between its info and a stage's."""

from collections.abc import Container, Sequence
from typing import Any

Info = dict[str, Any]


def _options(group: Info, kind: str) -> str:
    return repr(
        (kind, sorted((key, one) for key, one in group.items() if key not in ("params", "param_names")))
    )


def merged(infos: Sequence[Info]) -> Info:
    """Groups of different stages become one if they have the same options, in the order of their lists."""
    first = max(infos, key=lambda info: len(info["groups"]))
    whole: Info = first | {"groups": [], "kinds": [], "owners": []}
    for key in ("model", "base"):
        whole[key] = [name for info in infos for name in info[key]]
    for key in ("coded", "experts", "left_out"):
        if found := {name: one for info in infos for name, one in info.get(key, {}).items()}:
            whole[key] = found
    for info in (first, *(one for one in infos if one is not first)):
        free = dict(enumerate(map(_options, whole["groups"], whole["kinds"])))
        for group, kind, owner in zip(info["groups"], info["kinds"], info["owners"], strict=True):
            if (
                index := next((at for at, own in free.items() if own == _options(group, kind)), None)
            ) is None:
                whole["groups"].append(dict(group))
                whole["kinds"].append(kind)
                whole["owners"].append(owner)
            else:
                del free[index]
                whole["groups"][index]["params"] = [*whole["groups"][index]["params"], *group["params"]]
    return whole


def without(info: Info, elsewhere: Container[str], groups: Sequence[Sequence[str]] | None) -> Info:
    """Without the names that other stages have. `groups` are the members of this stage's own."""
    saved = [
        group | {"params": [name for name in group["params"] if name not in elsewhere]}
        for group in info["groups"]
    ]
    kept = list(range(len(saved)))
    for position in reversed(kept.copy()):
        is_ours = groups is not None and position < len(groups) and not groups[position]
        if not saved[position]["params"] and not is_ours and len(kept) > len(groups or ()):
            kept.remove(position)
    return info | {
        "model": [name for name in info["model"] if name not in elsewhere],
        "left_out": {name: one for name, one in info.get("left_out", {}).items() if name not in elsewhere},
        "groups": [saved[position] for position in kept],
        **{key: [info[key][position] for position in kept] for key in ("kinds", "owners")},
    }

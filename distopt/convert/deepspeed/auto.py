"""Configs for Hugging Face leave many values to the Trainer's arguments."""

from distopt.convert.draft import Draft

AUTO = '"auto" is filled in by Hugging Face when a run starts, so the value is not in this file.'


def is_auto(draft: Draft, key: str) -> bool:
    node = draft.node(key)
    return node is not None and node.value == "auto"

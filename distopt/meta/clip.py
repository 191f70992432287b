"""Clipping by the global norm."""

from distopt.meta.stage import Stage, Update
from distopt.strategy import schema


class Clip(Stage[schema.Clip]):
    key = "clip"

    def before_update(self, update: Update) -> None:
        update.clip(self.block.max_norm)

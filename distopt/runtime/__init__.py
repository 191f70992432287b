"""Runs a plan: gradient hooks, buffers, and the pipeline from a gradient to new weights on every rank.

A gradient flows one way: `feeds` -> `intake` and its `round` -> `reducer` -> `update` -> `updater` -> gather.
"""

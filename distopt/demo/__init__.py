"""What `distopt demo`, `distopt bench` and the scripts in launch/ share.

A small character-level GPT, text that ships with Python, a launcher of local ranks, and timing in turns.
"""

"""`distopt convert`: a strategy from another library's config."""

import tempfile
from pathlib import Path

import click

from distopt.cli.explain import chain_for


@click.command()
@click.argument("file", type=click.Path())
@click.option(
    "--world-size",
    type=click.IntRange(1, 2**20),
    help="Number of ranks. Needed if the config gives batch sizes in place of accumulation steps.",
)
def convert(file: str, world_size: int | None) -> None:
    """Turn another library's config into a strategy.

    FILE is JSON or YAML: a config of DeepSpeed or gpt-neox, Accelerate's launcher file, the arguments of
    Hugging Face's or PaddleNLP's Trainer, or the fields of a Paddle fleet strategy. The strategy is printed.
    Its comments list every setting that is unknown or was not carried over, and what was assumed. An
    optimizer or a precision that a strategy cannot have is an error.
    """
    from distopt import convert as converter
    from distopt.strategy import Strategy, resolve_world

    text = converter.convert(file, world_size)
    # Check what is printed, and not what was meant.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "converted.yaml")
        path.write_text(text, encoding="utf-8")
        strategy = Strategy(path)
    sharded = resolve_world(strategy, 1).settings[0].sharded
    chain_for(strategy, world_size or (sharded.group_size if sharded else None) or 2)
    click.echo(text, nl=False)

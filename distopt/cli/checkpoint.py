"""`distopt checkpoint`: look into a checkpoint, or turn it into plain files."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from distopt.errors import CheckpointError


def _report(action: str, path: str, rank: int | None, work: Callable[[Any], Iterable[object]]) -> None:
    from distopt.checkpoint.offline import Opened
    from distopt.checkpoint.ranks import Ranks

    def lines() -> list[object]:
        try:
            with Opened(path, rank, ranks.meter) as opened:
                return list(work(opened))
        except OSError as error:
            raise CheckpointError(f"{error}. Check the path and its permissions.") from None

    with Ranks.alone(action) as ranks:
        found = ranks.here(lines)
    for line in found:
        click.echo(line)


@click.group()
def checkpoint() -> None:
    """Inspect or export what distopt.save() wrote, in one process."""


@checkpoint.command()
@click.argument("path")
@click.option("--tensors", is_flag=True, help="List every entry of the model, with its state.")
@click.option("--verify/--no-verify", default=True, help="Read all files through.  [default: verify]")
def inspect(path: str, tensors: bool, verify: bool) -> None:
    """Show what a checkpoint holds, and check its files.

    PATH is a checkpoint, or a root of which the newest is meant. It exits with an error if the checkpoint is
    damaged.
    """

    def describe(opened: Any) -> Iterable[str]:
        if verify:
            opened.verify()
        return opened.describe(tensors)  # type: ignore[no-any-return]

    _report("load", path, None, describe)


@checkpoint.command()
@click.argument("path")
@click.argument("out")
@click.option("--safetensors", is_flag=True, help="Write only the weights, as distopt.export() does.")
@click.option("--ema", is_flag=True, help="With --safetensors: the moving average in place of the weights.")
@click.option("--rank", type=click.IntRange(0), help="Whose weights and state, where the ranks' differ.")
def export(path: str, out: str, safetensors: bool, ema: bool, rank: int | None) -> None:
    """Write OUT/model.pt and OUT/optimizer.pt, or safetensors, which load without distopt.

    PATH is a checkpoint, or a root of which the newest is meant. The .pt files are state dicts for the plain
    model and optimizer, and load with weights_only=True.
    """
    from distopt.meta.ema import AVERAGE

    if ema and not safetensors:
        raise click.UsageError("--ema needs --safetensors.")

    def write(opened: Any) -> Iterable[object]:
        yield from opened.export_weights(out, AVERAGE if ema else None) if safetensors else opened.export(out)
        if count := len(opened.view.left_out):
            yield f"These lack the {count} frozen entries that frozen=False left out of the checkpoint."

    _report("export", path, rank, write)

"""`distopt explain`: a dry run of a strategy."""

import contextlib
import json
import sys
from typing import TYPE_CHECKING, Any, cast

import click

from distopt.cli.user_code import FUNCTION, Function, optimizer_option

if TYPE_CHECKING:
    from distopt.meta import Chain
    from distopt.strategy import Resolution, Strategy


def chain_for(strategy: "Strategy", world_size: int, nproc_per_node: int | None = None) -> "Chain":
    """What the ranks of such a run would do. Raises `StrategyError` if they would refuse to."""
    from distopt.meta import Chain
    from distopt.strategy import resolve_world

    return Chain(resolve_world(strategy, world_size, nproc_per_node))


def _report(chain: "Chain") -> dict[str, Any]:
    from distopt.strategy.layers import as_written

    groups: dict[int, dict[str, Any]] = {}
    for rank, settings in enumerate(chain.job.settings):
        if id(settings) not in groups:
            groups[id(settings)] = {"ranks": [], "strategy": as_written(settings)}
        groups[id(settings)]["ranks"].append(rank)
    return {"settings": list(groups.values()), "warnings": chain.job.warnings}


@click.command()
@click.argument("strategy", type=click.Path())
@click.option("--world-size", type=click.IntRange(1, 2**20), required=True, help="Number of ranks.")
@click.option("--nproc-per-node", type=click.IntRange(1), help="Ranks on each node.  [default: all of them]")
@click.option("--model", type=FUNCTION, help="A function that builds the model. Adds memory and traffic.")
@optimizer_option
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="Where the model would train.  [default: cuda if this machine has it]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def explain(
    strategy: str,
    world_size: int,
    nproc_per_node: int | None,
    model: Function | None,
    optimizer: Function | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Show what each rank would run under a strategy file or a preset.

    No process is started, and the model is built without memory for its weights, so this works for any
    world size and any model. It exits with an error if the strategy would be refused.
    """
    from distopt.strategy import Strategy

    if model is None and (optimizer or device):
        raise click.UsageError("--optimizer and --device describe a model's run. Give --model too.")
    # The user's code may print, and may register stages that the strategy uses.
    with contextlib.redirect_stdout(sys.stderr):
        for function in filter(None, (model, optimizer)):
            function.load()
        chain = chain_for(Strategy(strategy), world_size, nproc_per_node)
        run = None
        if model is not None:
            from distopt.cli.dry_run import dry_run

            run = dry_run(cast("Resolution", chain.job.resolution), model, optimizer, device)
    if as_json:
        click.echo(json.dumps(_report(chain) | {"model": run and run.figures()}))
    else:
        click.echo(run or chain)

"""`distopt explain`: a dry run of a strategy."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from distopt.meta import Chain
    from distopt.strategy import Strategy


def chain_for(strategy: "Strategy", world_size: int, nproc_per_node: int) -> "Chain":
    """What the ranks of such a run would do. Raises `StrategyError` if they would refuse to."""
    from distopt.meta import Chain
    from distopt.strategy import Place, resolve

    places = [Place(rank, rank % nproc_per_node, rank // nproc_per_node) for rank in range(world_size)]
    return Chain(resolve(strategy, places, world_size))


@click.command()
@click.argument("strategy", type=click.Path())
@click.option("--world-size", type=click.IntRange(1, 2**20), required=True, help="Number of ranks.")
@click.option("--nproc-per-node", type=click.IntRange(1), help="Ranks on each node.  [default: all of them]")
def explain(strategy: str, world_size: int, nproc_per_node: int | None) -> None:
    """Show what each rank would run under a strategy file.

    No process is started, so this works for any world size. It exits with an error if the strategy
    would be refused.
    """
    from distopt.strategy import Strategy

    click.echo(chain_for(Strategy(strategy), world_size, nproc_per_node or world_size))

"""The `distopt` command. Each subcommand imports torch only when it runs, so that `--help` is instant."""

from typing import Any

import click

from distopt.cli.bench import bench
from distopt.cli.checkpoint import checkpoint
from distopt.cli.convert import convert
from distopt.cli.demo import demo
from distopt.cli.doctor import doctor
from distopt.cli.explain import explain
from distopt.cli.schema import schema
from distopt.errors import DistoptError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DistoptError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[bench, checkpoint, convert, demo, doctor, explain, schema],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="distopt")
def main() -> None:
    """Make a PyTorch optimizer distributed in one line."""

"""`distopt schema`: what an editor needs to check and complete a strategy file."""

import json

import click


def schema_text() -> str:
    from distopt.strategy.json_schema import json_schema

    return json.dumps(json_schema(), indent=2) + "\n"


@click.command()
def schema() -> None:
    """Print the JSON Schema of strategy files.

    Save it beside them, and begin each with this line, so that editors check and complete it:

    \b
        # yaml-language-server: $schema=strategy.schema.json
    """
    click.echo(schema_text(), nl=False)

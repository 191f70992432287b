"""Race the floor, distopt and its peers on the CPU, and check that their losses agree.

    python launch/benchmarks/step.py --write
    python launch/benchmarks/step.py one-host --only overlap
    python launch/benchmarks/step.py two-hosts --only ddp --strategy '{sharded: true, bucket_mb: 4}'

docs/performance.md describes the method.
"""

import argparse
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import headline
import pages
import report
from measure import check_losses, measure
from ruamel.yaml import YAML, YAMLError
from scenarios import ORACLE, SCENARIOS, Scenario

from distopt import DistoptError, Strategy
from distopt.strategy.presets import locate


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is no count. Give a whole number of at least 1.")
    return int(text)


def strategy(source: str) -> tuple[str, dict[str, Any]]:
    """The name of its row, and its content."""
    try:
        if os.path.isfile(locate(source)):
            return source, Strategy(source).to_dict()
        content = YAML(typ="safe").load(source) or {}
        if not isinstance(content, dict):
            raise DistoptError(f"{source} is no file. Give a path, or YAML such as '{{sharded: true}}'.")
        Strategy(content)
    except (DistoptError, YAMLError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return " ".join(source.split()), content


def parse(argv: list[str] | None) -> argparse.Namespace:
    listing = [f"  {name:18}{', '.join(scenario.contenders)}" for name, scenario in SCENARIOS.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["scenarios and their contenders:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    add("--only", metavar="NAME,...", help=f"these contenders, beside the floor and {ORACLE}")
    add("--strategy", type=strategy, action="append", default=[], help="one more row: a preset, file or YAML")
    add("--rounds", type=count, help="turns of each contender")
    add("--steps", type=count, help="measured steps in a turn")
    add("--nproc", type=count, help="ranks, of one thread each (default: 2)")
    add("--miniature", action="store_true", help="tiny models, to see that everything runs")
    add("--write", action="store_true", help="rewrite the figures of results.md, the manual and the README")
    args = parser.parse_args(argv)

    if unknown := [name for name in args.scenarios if name not in SCENARIOS]:
        parser.error(f"unknown scenario {', '.join(unknown)}. Choose from: {', '.join(SCENARIOS)}.")
    known = dict.fromkeys(name for key in args.scenarios or SCENARIOS for name in SCENARIOS[key].contenders)
    args.only = args.only.split(",") if args.only else None
    if unknown := [name for name in args.only or () if name not in known]:
        parser.error(f"unknown contender {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    if args.nproc == 1:
        parser.error("one rank has nothing to send. Give --nproc 2 or more.")
    if args.write and (args.only or args.strategy or args.miniature):
        parser.error("the page holds whole scenarios. With --write, drop --only, --strategy and --miniature.")
    if args.write and not find_spec("matplotlib"):
        parser.error("the chart needs matplotlib. Run `pip install -e '.[benchmarks]'`.")
    return args


def adjusted(scenario: Scenario, args: argparse.Namespace) -> Scenario:
    """The scenario as the command line asks for it."""
    wanted = {"floor", ORACLE, *(args.only or scenario.contenders)}
    contenders = {name: contender for name, contender in scenario.contenders.items() if name in wanted}
    contenders |= {name: scenario.rule.under(f"`{name}`", content) for name, content in args.strategy}
    if args.miniature:
        scenario = replace(scenario, workload=scenario.workload.shrunk(), needs_gib=0)
    return replace(
        scenario,
        contenders=contenders,
        rounds=args.rounds or scenario.rounds,
        steps=args.steps or scenario.steps,
        ranks=args.nproc if args.nproc and not scenario.two_hosts else scenario.ranks,
    )


def run(scenario: Scenario) -> str:
    """Print the scenario's table and what to know about it, and return that text."""
    skipped = {name: why for name, contender in scenario.contenders.items() if (why := contender.obstacle())}
    notes = [f"Skipped {scenario.contenders[name].title}: {why}" for name, why in skipped.items()]
    present = {name: contender for name, contender in scenario.contenders.items() if name not in skipped}
    outcome = measure(replace(scenario, contenders=present))
    table = report.table(scenario, outcome)
    print(table, end="\n\n", flush=True)
    footer = "\n".join([report.conditions(scenario, outcome), check_losses(scenario, outcome), *notes])
    print(footer, flush=True)
    return f"{table}\n\n{footer}"


def write(name: str, text: str) -> None:
    import chart

    pages.record(f"step.py {name}", text)
    chart.draw(pages.ROOT / "docs/performance.svg")
    headline.write()


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    print(pages.machine())
    failed = []
    for name in args.scenarios or SCENARIOS:
        print(f"\n## {name}\n", flush=True)
        scenario = adjusted(SCENARIOS[name], args)
        if why := scenario.obstacle():
            print(f"Skipped: {why}")
            if args.scenarios:
                failed.append(name)
            continue
        try:
            text = run(scenario)
            if args.write:
                write(name, text)
        except DistoptError as error:
            print(error)
            failed.append(name)
    if failed:
        sys.exit(f"\nNo result for: {', '.join(failed)}. The reasons are above.")


if __name__ == "__main__":
    main()

"""Run resumable.py twice under torchrun: once in peace, and once with `kill -9` at random moments.

    python launch/soak.py [--kills 50] [--steps 2000]

Fails unless both runs end with the same weights and state, bit for bit, and the memory of the first is flat.
Runs on the CPU, on Linux and macOS, and needs psutil.
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

GROWTH_LIMIT_MIB = 4


class Job:
    """torchrun and its ranks."""

    def __init__(self, root: Path, args: argparse.Namespace, restarts: int) -> None:
        launcher = f"""-m torch.distributed.run --nproc-per-node={args.nproc} --max-restarts={restarts}
            --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"""
        options = f"--steps={args.steps} --save-every={args.save_every} --batch=8 --width=16"
        script = Path(__file__).with_name("resumable.py")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        self.log: list[str] = []
        self.process = psutil.Popen(
            [sys.executable, *launcher.split(), script, "--root", root, *options.split()],
            env=os.environ
            | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def lines(self) -> Iterator[str]:
        for line in self.process.stdout:
            self.log.append(line)
            yield line

    def ranks(self) -> list[psutil.Process]:
        return self.process.children()

    def finish(self) -> None:
        list(self.lines())
        if self.process.wait():
            sys.exit("".join(self.log[-60:]) + "The job failed; its last lines are above.")

    def close(self) -> None:
        """Ranks outlive a launcher that is killed."""
        with contextlib.suppress(psutil.NoSuchProcess):
            kill([*self.ranks(), self.process])


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def step_of(line: str) -> int:
    found = re.match(r"step (\d+):", line)
    return int(found[1]) if found else -1


def in_peace(root: Path, args: argparse.Namespace) -> tuple[dict[int, float], float]:
    """The largest rank's memory in MiB at each save, and the seconds from one save to the next."""
    memory, times = {}, []
    with contextlib.closing(Job(root, args, restarts=0)) as job:
        for line in job.lines():
            if 0 < step_of(line) < args.steps:
                memory[step_of(line)] = max(rank.memory_info().rss for rank in job.ranks()) / 2**20
                times.append(time.monotonic())
        job.finish()
    return memory, (times[-1] - times[0]) / (len(times) - 1)


def under_fire(root: Path, args: argparse.Namespace, interval: float) -> Counter[str]:
    """Each kill hits some or all ranks, at a random time after a random step or just after a start."""
    chance, counts = random.Random(args.seed), Counter[str]()
    targets = sorted(chance.randrange(args.steps * 3 // 4) for _ in range(args.kills))
    with contextlib.closing(Job(root, args, restarts=args.kills)) as job:
        for target in targets:
            early = chance.random() < 0.15
            # What the last attempt printed before it died comes first.
            if not any(line.startswith("started") for line in job.lines()):
                break
            if not early and not any(step_of(line) >= target for line in job.lines()):
                break
            time.sleep(chance.uniform(0, interval))
            ranks = job.ranks()
            counts["saves"] += not early and any(root.glob("*/.unfinished-*"))
            kill(chance.sample(ranks, chance.randint(1, len(ranks))))
            counts.update(kills=1, early=early)
        job.finish()
        counts["starts"] = sum(line.startswith("started") for line in job.log)
    return counts


def result(root: Path) -> list[object]:
    out = root / "exported"
    subprocess.run(
        [sys.executable, "-m", "distopt", "checkpoint", "export", root, out], check=True, capture_output=True
    )
    return [torch.load(out / "model.pt"), torch.load(out / "optimizer.pt")["state"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--nproc", type=int, default=2, help="ranks, of one thread each")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of moments and victims")
    args = parser.parse_args()
    if args.steps < 10 * args.save_every or min(args.save_every, args.nproc) < 1 or args.kills < 0:
        parser.error("a count is too small. Give steps enough for 10 saves, and at least 1 for the others.")

    with tempfile.TemporaryDirectory() as folder:
        calm, shaken = Path(folder, "calm"), Path(folder, "shaken")
        memory, interval = in_peace(calm, args)
        steps = list(memory)
        warm, last = steps[len(steps) // 10], steps[-1]
        growth = max(memory[step] for step in steps[len(steps) // 2 :]) - memory[warm]
        print(
            f"Memory of the largest rank: {memory[warm]:.1f} MiB at step {warm}, {memory[last]:.1f} MiB "
            f"at step {last}, and at most {memory[warm] + growth:.1f} MiB in the second half.",
            flush=True,
        )
        counts = under_fire(shaken, args, interval)
        print(
            f"{counts['kills']} kills and {counts['starts']} starts; {counts['saves']} kills came "
            f"during a save, and {counts['early']} just after a start."
        )
        torch.testing.assert_close(result(shaken), result(calm), rtol=0, atol=0)
    print(f"After {args.steps} steps, the weights and the optimizer's state are bit-identical.")
    if counts["kills"] < args.kills:
        sys.exit("The job finished before the last kill. Give it more steps.")
    if growth > GROWTH_LIMIT_MIB:
        sys.exit(f"The memory grew by {growth:.1f} MiB.")


if __name__ == "__main__":
    main()

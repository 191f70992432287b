"""Run the project's commands as a user does: in processes of their own."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}


def call(*command, expect=0, cwd=ROOT, env=None, seconds=170):
    """The command's output and errors, once it has exited with the expected status. `env` adds variables."""
    env = os.environ | ENVIRONMENT | (env or {})
    command = list(map(str, command))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except BaseException:
            # Ranks outlive a launcher that is killed.
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            raise
    assert process.returncode == expect, output
    return output


def python(*arguments, **options):
    return call(sys.executable, *arguments, **options)


def torchrun(script, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return python("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, script, *arguments)

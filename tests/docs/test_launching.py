"""The commands that start jobs: on one host, on two nodes over loopback, and through Slurm."""

import shlex
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.run import parse_args

from tests.docs.examples import runs
from tests.launch.commands import ENVIRONMENT, ROOT, call


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@runs("docs/launch.md", one_host="--standalone", two_hosts="--nnodes 2", strategy="group_size")
@runs("docs/checkpoints.md", export="distopt checkpoint inspect")
def test_a_run_starts_on_one_host_and_resumes_on_two(one_host, two_hosts, strategy, export, tmp_path):
    small = {"--max-restarts 10": "--max-restarts 0"}
    assert "started on 2 ranks" in one_host.shell(tmp_path, small | {"--root": "--steps 2 --width 16 --root"})

    strategy.save(tmp_path / "hosts.yaml")
    here = {"HOST:29400": f"127.0.0.1:{free_port()}", "--root /shared/": "--steps 4 --width 16 --root "}
    with ThreadPoolExecutor(2) as nodes:
        output = "".join(nodes.map(lambda _: two_hosts.shell(tmp_path, small | here), range(2)))
    assert "started on 4 ranks\nresumed after step 2" in output and "finished" in output

    assert "head.weight" in export.shell(tmp_path, {" [--ema]": "", "[": "", "]": "", "--rank N": "--rank 3"})
    assert (tmp_path / "weights/model.safetensors").exists()
    state = torch.load(tmp_path / "out/optimizer.pt")["state"]
    assert {int(entry["step"]) for entry in state.values()} == {4}


# Stand-ins for Slurm's commands, since a test cannot count on a cluster.
SLURM = {
    "sbatch": 'SLURM_JOB_NUM_NODES=$2 SLURM_JOB_ID=123456 SLURM_JOB_NODELIST="n[07-08]" exec bash "${@:3}"',
    "scontrol": '[[ $* == "show hostnames n[07-08]" ]] && printf "n07\\nn08\\n"',
    "srun": 'echo "$OMP_NUM_THREADS" "$@"',
}


@pytest.mark.parametrize(
    ("env", "ranks", "threads"),
    [
        ({}, 2, 4),
        ({"SLURM_GPUS_ON_NODE": "4"}, 4, 2),
        ({"SLURM_GPUS_ON_NODE": "4", "RANKS_PER_NODE": "9"}, 9, 1),
    ],
)
@runs("docs/launch.md", submit="sbatch")
def test_the_slurm_script_gives_torchrun_the_job(submit, env, ranks, threads, tmp_path):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!{shutil.which('bash')}\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_CPUS_PER_TASK": "8", "SLURM_GPUS_ON_NODE": "", "RANKS_PER_NODE": ""}
    words = shlex.split(submit.shell(tmp_path, env=job | env | {"PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}"}))
    given = parse_args(words[words.index("torchrun") + 1 :])
    assert (int(words[0]), int(given.nproc_per_node), given.nnodes) == (threads, ranks, "2")
    assert (given.rdzv_backend, given.rdzv_endpoint, given.rdzv_id) == ("c10d", "n07:23456", "123456")
    assert given.training_script == "launch/resumable.py"
    assert given.training_script_args == ["--root", "/shared/checkpoints"]


def test_the_slurm_script_says_how_to_submit_it():
    output = call("bash", ROOT / "launch/slurm.sh", "train.py", env={"SLURM_JOB_ID": ""}, expect=2)
    assert output.startswith("Usage: sbatch")

"""Run a script of launch/ on the warm pool, which spares it the imports that fresh ranks would repeat."""

import contextlib
import io
import os
import runpy
from unittest import mock

import torch.distributed as dist

from tests import ranks
from tests.launch.commands import ROOT


def on_the_pool(script, *arguments):
    """What rank 0 of two prints."""

    def body():
        rank, out = str(ranks.rank()), io.StringIO()
        with (
            ranks.real_message_sizes(),
            mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2"),
            mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
            mock.patch("torch.cuda.is_available", lambda: False),
            mock.patch("sys.argv", [script, *arguments]),
            contextlib.redirect_stdout(out),
        ):
            runpy.run_path(str(ROOT / script))
        return out.getvalue()

    return ranks.run(2, body)[0]

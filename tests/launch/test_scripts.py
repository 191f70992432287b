"""Each script under launch/ learns, on two ranks under torchrun."""

import re

import pytest

from tests.launch.commands import torchrun


@pytest.mark.parametrize(
    "command", ["train_gpt.py", "train_ddp_adagrad.py", "train_ddp_adagrad.py --compress"]
)
def test_the_language_model_learns(command):
    output = torchrun(*f"launch/{command} --steps 30".split())
    first, last = map(float, re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE))
    assert first > 4 and last < 3.2  # Guessing among some 90 characters gives 4.5.


def test_lars_learns_the_digits():
    output = torchrun("launch/train_digits_lars.py", "--epochs", 4)
    assert float(re.search(r"epoch 4: test accuracy (\S+)", output)[1]) > 0.93

"""Each script under launch/ learns, on two ranks."""

import re

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from distopt.demo.text import Corpus
from tests.launch.commands import torchrun
from tests.launch.pooled import on_the_pool


@pytest.mark.parametrize(
    ("launch", "command"),
    [
        pytest.param(torchrun, "train_gpt.py", marks=pytest.mark.slow),
        pytest.param(torchrun, "train_ddp_adagrad.py", marks=pytest.mark.slow),
        (on_the_pool, "train_ddp_adagrad.py --compress"),
        pytest.param(on_the_pool, "train_fairscale.py", marks=pytest.mark.slow),
        pytest.param(torchrun, "train_functional.py", marks=pytest.mark.slow),
        pytest.param(torchrun, "train_fsdp.py", marks=pytest.mark.slow),
        pytest.param(torchrun, "train_pipeline.py", marks=pytest.mark.slow),
        pytest.param(torchrun, "train_experts.py", marks=pytest.mark.slow),
        (on_the_pool, "train_functional.py --torch --optimizer Adagrad"),
    ],
)
def test_the_language_model_learns(launch, command):
    output = launch(*f"launch/{command} --steps 30".split())
    first, last = map(float, re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE))
    assert first > 4 and last < 3.2  # Guessing among some 90 characters gives 4.5.


@pytest.mark.slow
def test_lars_learns_the_digits():
    output = on_the_pool("launch/train_digits_lars.py", "--epochs=4")
    assert float(re.search(r"epoch 4: test accuracy (\S+)", output)[1]) > 0.93


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_fine_tuning_distilgpt2_gives_ddps_losses():
    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")

    def losses(*arguments):
        output = on_the_pool("launch/finetune_distilgpt2.py", "--tokens=8", "--updates=3", *arguments)
        return [float(loss) for loss in re.findall(r"^update \d+: loss (\S+)", output, re.MULTILINE)]

    expected = losses("--dtype=float32", "--with-ddp")
    assert len(expected) == 3
    assert losses("--dtype=float32") == pytest.approx(expected, abs=2e-4)
    assert losses() == pytest.approx(expected, abs=0.3)


def pretraining_log(launch, *arguments):
    output = launch("launch/pretrain.py", "--log-every=1", "--steps=12", *arguments)
    lines = re.findall(r"^step \d+: (.*)", output, re.MULTILINE)
    return [float(number) for line in lines for number in re.findall(r"\d+\.\d+", line)]


@pytest.mark.parametrize(
    ("launch", "dtype", "tolerance"),
    [(on_the_pool, "float32", 2e-4), pytest.param(torchrun, "float16", 2e-3, marks=pytest.mark.slow)],
)
def test_the_one_line_changes_no_loss_or_norm_of_the_pretraining_script(tmp_path, launch, dtype, tolerance):
    common, out = f"--dtype={dtype}", f"--out={tmp_path / 'run.pt'}"
    expected = pretraining_log(launch, common, "--without-distopt")
    assert len(expected) == 4 * 12 and expected[-4] < expected[0] - 0.5
    # The run passes from distopt to plain DDP and back, through the script's own file.
    parts = [["--stop-at=6"], ["--stop-at=8", "--without-distopt"], []]
    logged = [number for part in parts for number in pretraining_log(launch, common, out, *part)]
    assert logged == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_trl_fine_tunes_smollm2_with_sharded_weights_and_muon(tmp_path):
    try:
        base = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    output = torchrun("launch/finetune_trl.py", "--steps=2", "--tokens=16", f"--out={tmp_path}")
    assert len(re.findall(r"'loss': ", output)) == 2
    corpus, tokenizer = Corpus(), AutoTokenizer.from_pretrained(tmp_path)
    tokens = torch.tensor(tokenizer(corpus.decode(corpus.held_out[:2000])).input_ids[:256]).view(16, 16)
    with torch.no_grad():
        models = (AutoModelForCausalLM.from_pretrained(one, dtype=torch.float32) for one in (base, tmp_path))
        before, after = (model(tokens, labels=tokens).loss for model in models)
    assert after < before - 0.01

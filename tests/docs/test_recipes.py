"""The two scripts of docs/recipes.md, under torchrun. test_migration.py has the recipe for DeepSpeed."""

import re

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from distopt.demo.text import Corpus
from tests.docs.examples import runs

PAGE = "docs/recipes.md"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def losses(script, command, folder):
    corpus = Corpus()
    (folder / "corpus.txt").write_text(corpus.decode(corpus.train[:20_000]), encoding="utf-8")
    script.save(folder / command.text.split()[-2])
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", command.shell(folder), re.MULTILINE)]


@runs(PAGE, script="LlamaConfig(", command="pretrain.py corpus.txt")
def test_pretraining_learns_and_goes_on(script, command, tmp_path):
    (first,) = losses(script.replaced({"= 200,": "= 20,"}), command, tmp_path)
    (second,) = losses(script.replaced({"= 200,": "= 40,"}), command, tmp_path)
    assert second < first < 3.5  # Guessing among 256 bytes gives 5.5.


@runs(PAGE, script="init_empty_weights()", command="finetune.py corpus.txt")
def test_fine_tuning_starts_from_the_hubs_weights_and_exports_better_ones(script, command, tmp_path):
    try:
        source = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.txt", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    first, _ = losses(script.replaced({"= 10, 64": "= 2, 64"}), command, tmp_path)
    text = (tmp_path / "corpus.txt").read_text(encoding="utf-8")
    tokens = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "tuned")(text).input_ids[:64]])
    with torch.no_grad():
        models = (
            AutoModelForCausalLM.from_pretrained(one, dtype=torch.float32)
            for one in (source, tmp_path / "tuned")
        )
        before, after = (model(tokens, labels=tokens).loss.item() for model in models)
    assert first == pytest.approx(before, abs=2e-3) and after < before - 0.1

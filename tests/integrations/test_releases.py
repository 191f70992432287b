"""The oldest supported transformers and accelerate, and the refusal of releases that are not supported."""

import os
import re
import sys

import accelerate
import pytest
import transformers

import distopt
from distopt.integrations import accelerate as accelerate_adapter
from distopt.integrations import transformers as transformers_adapter
from launch.run import OLD_RELEASES, OLD_RELEASES_FOLDER
from tests.integrations.huggingface import accelerator, in_launch, trainer
from tests.launch.commands import ROOT, python

# Between them, these reach every method that the adapters override.
SELECTION = {
    "test_sharded_weights.py": [
        "test_the_trainer_clips_accumulates_evaluates_and_saves_the_model",
        "test_the_trainers_checkpoints_resume_on_other_ranks_and_under_other_strategies",
        "test_accelerate_trains_saves_and_resumes",
    ],
    "test_trainer.py": [
        "test_it_clips_accumulates_schedules_and_logs_as_under_ddp",
        "test_ddp_broadcast_buffers_false_leaves_each_ranks_buffers_alone",
        "test_without_clipping_in_one_process_and_on_two_ranks",
        "test_fp16_skips_and_resumes_as_the_grad_scaler_does",
        "test_a_resumed_run_is_bit_identical",
        "test_training_again_with_the_same_trainer_and_with_another",
        "test_checkpoints_pass_between_world_sizes_and_the_stock_trainer",
        "test_model_init_and_optimizers_of_ones_own",
        "test_contradictions_are_refused_with_the_remedy",
    ],
    "test_accelerate.py": [
        "test_it_clips_accumulates_and_schedules_as_under_ddp",
        "test_a_resumed_run_is_bit_identical",
        "test_several_models_and_optimizers_prepared_one_by_one",
        "test_contradictions_are_refused_with_the_remedy",
    ],
}


@pytest.mark.slow
def test_the_adapters_work_with_the_oldest_releases():
    folder = ROOT / OLD_RELEASES_FOLDER
    if not folder.is_dir():
        pytest.skip(f"`python3 launch/run.py test` installs the old releases into {OLD_RELEASES_FOLDER}.")
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        # The new huggingface_hub announces a plugin that the old one does not have.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    script = (
        "import sys, accelerate, pytest, transformers\n"
        "print(f'transformers=={transformers.__version__} accelerate=={accelerate.__version__}')\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    tests = [f"tests/integrations/{file}::{name}" for file, names in SELECTION.items() for name in names]
    output = python("-c", script, "-p", "pytest_timeout", "-q", "-x", *tests, env=env)
    assert " ".join(OLD_RELEASES[:2]) in output and not re.search(r"\d+ skipped", output)


def test_the_extra_and_the_errors_name_the_oldest_releases_that_are_tested():
    oldest = [
        f"transformers>={transformers_adapter._TESTED[0]}",
        f"accelerate>={accelerate_adapter._TESTED[0]}",
    ]
    extra = re.search(r"^huggingface = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert re.findall('"(.*?)"', extra) == oldest == [pin.replace("==", ">=") for pin in OLD_RELEASES[:2]]


@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (transformers.Trainer, "create_accelerator_and_postprocess"),
        (transformers.Trainer, "_load_optimizer_and_scheduler"),
        (transformers.Trainer, "_load_scaler"),
        (accelerate.Accelerator, "_prepare_one"),
    ],
)
@in_launch
def test_a_release_without_an_overridden_method_is_refused(cls, method, monkeypatch, tmp_path):
    monkeypatch.delattr(cls, method)
    package = cls.__module__.partition(".")[0]
    with pytest.raises(
        distopt.DistoptError, match=rf"{package} \S+ because it lacks `{method}`.*pip install"
    ):
        trainer(tmp_path, {})


@in_launch
def test_a_release_that_is_too_old_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(accelerate, "__version__", "1.9.0")
    with pytest.raises(distopt.DistoptError, match=r"accelerate 1\.9\.0 because it is too old.*>=1\.10\.1"):
        accelerator({})
    monkeypatch.setattr(transformers_adapter.transformers, "__version__", "4.56.2")
    with pytest.raises(
        distopt.DistoptError, match=r"transformers 4\.56\.2 because it is too old.*>=4\.57\.1"
    ):
        trainer(tmp_path, {})


@in_launch
def test_a_trainer_with_an_accelerator_class_of_its_own_is_refused(monkeypatch, tmp_path):
    class Custom(accelerate.Accelerator):
        pass

    monkeypatch.setattr(sys.modules["transformers.trainer"], "Accelerator", Custom)
    with pytest.raises(distopt.StrategyError, match=r"built a Custom.*plain Accelerator"):
        trainer(tmp_path, {})

"""`distopt convert` on the files of trainers: gpt-neox, Accelerate's launcher, Hugging Face and PaddleNLP."""

import json

import pytest
from hypothesis import given, settings

from tests.cli.test_convert import (
    LOST,
    MASTERS,
    REPEATABLY,
    Converted,
    assert_accounted_for_or_blamed,
    assert_all_named,
    invoke,
    mixtures,
    scaled,
)

CLIP = {"clip": {"max_norm": 1}}
STAGE_2 = {"sharded": {"stage": 2}}
SPARED = {"groups": [{"match": [{"ndim": 1}], "weight_decay": 0}]}
ADAMW = {"optimizer": {"name": "adamw", "weight_decay": 0}}
PADDLE_ADAMW = {"name": "adamw", "lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}


def neox(**keys):
    return {"num_layers": 2, "optimizer": {"type": "Adam"}, "weight_decay": 0} | keys


STAGE_3 = {"sharded": {"stage": 3}}


def launcher(kind, **keys):
    return {"distributed_type": kind} | keys


def paddlenlp(**keys):
    return {"output_dir": "out", "max_grad_norm": 0, "recompute": False} | keys


def huggingface(**keys):
    return {"output_dir": "out", "max_grad_norm": 0} | keys


# A config, its strategy, and all that is listed as not carried over.
NEOX = {
    "the decay is beside the optimizer": (
        neox(weight_decay=0.05, precision="bfloat16", zero_optimization={"stage": 2}),
        {"optimizer": {"name": "adamw", "weight_decay": 0.05} | SPARED, "precision": MASTERS}
        | {"skip_nonfinite": True}
        | CLIP
        | STAGE_2,
        [],
    ),
    "hyphens": (
        {"num-layers": 2, "optimizer": {"type": "SGD"}, "weight-decay": 0.01, "gradient-clipping": 0}
        | {"pipe-parallel-size": 1, "model-parallel-size": 2, "lr-decay-style": "cosine"},
        {"optimizer": {"name": "sgd", "weight_decay": 0.01} | SPARED},
        ["model-parallel-size"],
    ),
    "its own default decay": (
        {"train_iters": 9, "optimizer": {"type": "cpu_torch_adam"}},
        {"optimizer": {"name": "adam", "weight_decay": 0.1} | SPARED} | CLIP,
        [],
    ),
    "8-bit Adam": (neox(use_bnb_optimizer=True), ADAMW | CLIP | {"precision": {"state": "int8"}}, []),
    "bf16 as a type of fp16": (
        neox(fp16={"enabled": True, "type": "bfloat16", "loss_scale": 0}),
        ADAMW | CLIP | {"precision": MASTERS},
        [],
    ),
    "precision switches the fp16 block on": (
        neox(precision="fp16", fp16={"initial_scale_power": 4, "hysteresis": 1}),
        ADAMW | CLIP | {"precision": MASTERS | scaled(16, 1000)},
        ["fp16.min_loss_scale"],
    ),
    "extra keys for DeepSpeed": (
        neox(deepspeed_extra_args={"bf16": {"enabled": True}}),
        ADAMW | CLIP | {"precision": MASTERS},
        [],
    ),
    "lr beside the optimizer": (
        neox(optimizer={"type": "SGD", "params": {"lr": 0.5}}, optimizer_type="sgd", lr=0.1),
        {"optimizer": {"name": "sgd", "lr": 0.5, "weight_decay": 0}} | CLIP,
        [],
    ),
    "lr and no optimizer": ({"train_iters": 9, "gradient_clipping": 0, "lr": 0.1}, {}, []),
    "another optimizer": (neox(optimizer={"type": "sm3"}), CLIP, ["optimizer", "weight_decay"]),
}
ACCELERATE = {
    "DeepSpeed's settings inside": (
        launcher(
            "DEEPSPEED",
            mixed_precision="bf16",
            deepspeed_config={"zero_stage": 1, "gradient_clipping": 0.25, "gradient_accumulation_steps": 3}
            | {"offload_optimizer_device": "cpu", "offload_param_device": "none", "zero3_init_flag": False},
        ),
        {"accumulate": {"steps": 3}, "clip": {"max_norm": 0.25}, "sharded": {"stage": 1}, "offload": True}
        | {"precision": MASTERS, "skip_nonfinite": True},
        [],
    ),
    "Accelerate's defaults": (launcher("DEEPSPEED", mixed_precision="no"), CLIP | STAGE_2, []),
    "stage 3 and auto": (
        launcher("DEEPSPEED", deepspeed_config={"zero_stage": 3, "gradient_clipping": "auto"}),
        STAGE_3,
        ["deepspeed_config.gradient_clipping"],
    ),
    "the old fp16 switch": (
        launcher("DEEPSPEED", fp16=True),
        CLIP | STAGE_2 | {"precision": MASTERS | scaled(65536, 1000)},
        ["deepspeed_config.fp16.hysteresis", "deepspeed_config.fp16.min_loss_scale"],
    ),
    "DDP under autocast": (
        launcher("MULTI_GPU", mixed_precision="fp16", num_processes=8, deepspeed_config={"zero_stage": 2}),
        {"precision": {"loss_scale": "dynamic"}},
        [],
    ),
    "accumulation under DDP": (
        launcher("MULTI_GPU", gradient_accumulation_steps=3),
        {"accumulate": {"steps": 3}},
        [],
    ),
    "hybrid sharding": (
        launcher("FSDP", num_processes=12, num_machines=3, fsdp_config={"fsdp_sharding_strategy": 5}),
        {"sharded": {"stage": 2, "group_size": 4}},
        [],
    ),
    "one process": (launcher(False, mixed_precision="bf16"), {}, []),
    "FSDP2": (
        launcher("FSDP", fsdp_config={"fsdp_version": 2, "fsdp_reshard_after_forward": True}),
        STAGE_3,
        [],
    ),
    "FSDP with offload": (
        launcher("FSDP", fsdp_config={"fsdp_sharding_strategy": 2, "fsdp_offload_params": True}),
        STAGE_2 | {"offload": True},
        ["fsdp_config.fsdp_offload_params"],
    ),
    "FSDP that does not shard": (launcher("FSDP", fsdp_config={"sharding_strategy": "NO_SHARD"}), {}, []),
}
PADDLENLP = {
    "no optimizer": (
        paddlenlp(sharding="stage2", max_grad_norm=0.25, gradient_accumulation_steps=3, bf16=True),
        STAGE_2 | {"clip": {"max_norm": 0.25}, "accumulate": {"steps": 3}},
        [],
    ),
    "clipping by default": ({"sharding": "", "recompute": 1}, CLIP, []),
    "AdamW": (
        paddlenlp(learning_rate=3e-5, min_learning_rate=3e-6, adam_beta2=0.95, weight_decay=0.1),
        {"optimizer": PADDLE_ADAMW | {"lr": 3e-5, "betas": [0.9, 0.95], "weight_decay": 0.1} | SPARED},
        [],
    ),
    "16-bit moments": (
        paddlenlp(optim="adamw_16bit_moment"),
        {"optimizer": PADDLE_ADAMW, "precision": {"state": "bf16"}},
        [],
    ),
    "another optimizer": (paddlenlp(optim="adamw_mini", weight_decay=0.1), {}, ["optim", "weight_decay"]),
    "fp16 weights": (
        paddlenlp(fp16=1, fp16_opt_level="O2", scale_loss=1024),
        {"precision": MASTERS | {"loss_scale": {"init": 1024}}},
        [],
    ),
    "stage 3 in groups, with offload": (
        paddlenlp(sharding="stage3 offload", sharding_parallel_degree=4, tensor_parallel_degree=2),
        {"sharded": {"stage": 3, "group_size": 4}, "offload": True},
        ["tensor_parallel_degree"],
    ),
    "a degree of 1": (paddlenlp(sharding="stage2", sharding_parallel_degree=1), {}, []),
    "a switch means stage 1": (
        paddlenlp(sharding=True, offload_optim=True),
        {"sharded": {"stage": 1}, "offload": True},
        [],
    ),
}
HUGGING_FACE = {
    "AdamW": (
        huggingface(optim="paged_adamw_32bit", learning_rate=1e-4, gradient_accumulation_steps=3, fp16=True),
        {"optimizer": PADDLE_ADAMW | {"lr": 1e-4}, "accumulate": {"steps": 3}}
        | {"precision": {"loss_scale": "dynamic"}},
        [],
    ),
    "full sharding": (huggingface(fsdp="full_shard auto_wrap", bf16=True), STAGE_3, []),
    "FSDP as a switch": (huggingface(fsdp=True, fsdp_config="a.json"), STAGE_3, ["fsdp_config"]),
    "offload": (huggingface(fsdp=["shard_grad_op", "offload"]), STAGE_2 | {"offload": True}, ["fsdp"]),
    "no FSDP": (huggingface(fsdp="", gradient_checkpointing=True), {}, []),
}
FORMATS = {"gpt-neox": NEOX, "Accelerate": ACCELERATE, "Hugging Face": HUGGING_FACE, "PaddleNLP": PADDLENLP}


def converted(path, *arguments):
    result = invoke(path, *arguments)
    assert result.exit_code == 0, result.output
    return Converted(path.parent, result.stdout)


@pytest.mark.parametrize(("name", "case"), [(name, case) for name in FORMATS for case in FORMATS[name]])
def test_what_a_trainers_file_becomes(tmp_path, name, case):
    config, strategy, lost = FORMATS[name][case]
    (tmp_path / "in.json").write_text(json.dumps(config))
    result = converted(tmp_path / "in.json")
    assert result.text.startswith(f"# Converted from the {name} ")
    assert result.strategy == strategy
    assert result.notes[LOST] == lost
    assert_all_named(config, result)


@pytest.mark.parametrize("name", FORMATS)
def test_any_mixture_is_accounted_for_or_blamed_on_the_input(tmp_path, name):
    @settings(REPEATABLY, max_examples=20)
    @given(mixtures([config for config, _, _ in FORMATS[name].values()]))
    def check(mixture):
        assert_accounted_for_or_blamed(tmp_path, mixture)

    check()


def strategy_and_prose(tmp_path, config, *arguments):
    (tmp_path / "in.json").write_text(json.dumps(config))
    result = converted(tmp_path / "in.json", *arguments)
    assert_all_named(config, result)
    return result.strategy, result.text.replace("\n#       ", " ")


@pytest.mark.parametrize(
    "degrees",
    [{"model_parallel_size": 4}, {"pipe_parallel_size": 2, "context_parallel_size": 2}],
    ids=["tensor", "pipeline and context"],
)
@pytest.mark.parametrize(
    ("total", "steps", "ranks", "expected", "grows"),
    [
        (48, 8, 8, 2, False),  # The devices that it was written for.
        (48, None, 8, 2, False),
        (48, 8, 2, 8, False),  # One rank for each copy of the model.
        (24, 4, 8, 1, False),
        (12, 2, 8, 2, True),  # Half a step is not to be had.
        (48, 8, None, 8, True),
        (None, 8, 8, 8, True),
    ],
)
def test_a_split_model_keeps_its_batch_size_or_is_told(
    tmp_path, degrees, total, steps, ranks, expected, grows
):
    batches = {"train_batch_size": total, "train_micro_batch_size_per_gpu": 3}
    config = neox(gradient_accumulation_steps=steps, **batches, **degrees)
    strategy, prose = strategy_and_prose(tmp_path, config, *(["--world-size", ranks] if ranks else []))
    assert strategy.get("accumulate", {"steps": 1}) == {"steps": expected}
    assert ("4 times as many samples" in prose) is grows


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"gradient_clipping": 1, "sequence_parallel_size": 2}, "2 times as many samples"),
        ({"gradient_clipping": 1, "tensor_parallel": {"autotp_size": 4}}, "4 times as many samples"),
        (
            paddlenlp(tensor_parallel_degree=2, pipeline_parallel_degree=3, virtual_pp_degree=5),
            " 6 times as many samples",
        ),
        ({"hybrid_configs": {"mp_degree": 2, "pp_degree": 4, "ep_degree": 2}}, " 8 times as many samples"),
        (huggingface(fsdp="hybrid_shard"), "sharded.group_size"),
        (launcher("FSDP", fsdp_config={"fsdp_sharding_strategy": "HYBRID_SHARD"}), "sharded.group_size"),
    ],
)
def test_the_notes_say_what_to_do_about_a_split_model(tmp_path, config, words):
    assert words in strategy_and_prose(tmp_path, config)[1]


def test_gpt_neox_writes_json_with_pythons_true_and_yamls_comments(tmp_path):
    (tmp_path / "in.yml").write_text(
        '# A small model.\n{\n  "train-iters": 10,  # Short.\n  "weight-decay": 1.e-2,\n'
        '  "optimizer": {"type": "Adam", "params": {"lr": 0.97e-4,}},\n  "use-bnb-optimizer": True,\n}\n'
    )
    strategy = converted(tmp_path / "in.yml").strategy
    assert strategy["optimizer"] == {"name": "adamw", "lr": 0.97e-4, "weight_decay": 0.01} | SPARED
    assert strategy["precision"] == {"state": "int8"}


@pytest.mark.parametrize("name", ["configs/ds.json", "ds.json", "elsewhere/ds.json", "~/ds.json"])
def test_the_launcher_brings_in_deepspeeds_own_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "configs"
    folder.mkdir()
    config = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": "auto"}
    config |= {"zero_optimization": {"stage": 1}, "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    ((home if name.startswith("~") else folder) / "ds.json").write_text(json.dumps(config))
    (folder / "in.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 4\nmixed_precision: bf16\n"
        f"deepspeed_config: {{deepspeed_config_file: {name}, gradient_clipping: 0.5, zero_stage: 2}}"
    )
    result = converted(folder / "in.yaml")
    assert result.strategy == {
        "accumulate": {"steps": 3},
        "precision": MASTERS,
        "skip_nonfinite": True,
        "clip": {"max_norm": 0.5},
        "sharded": {"stage": 1},
    }
    assert result.notes[LOST] == ["deepspeed_config.zero_stage"]
    assert "train_batch_size = 24 (line 1 of ds.json)" in result.text
    assert_all_named(config, result)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deepspeed_config: {zero_stage: 2}", "in.yaml:1: distributed_type: Accelerate needs this key"),
        ("distributed_type: DEEPSPED", "in.yaml:1: distributed_type: 'DEEPSPED' is not known"),
        ("distributed_type: FSDP\nmixed_precision: bf61", "in.yaml:2: mixed_precision: 'bf61' is not known"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: gone.json",
            "in.yaml:3: deepspeed_config.deepspeed_config_file: DeepSpeed's settings are in 'gone.json'",
        ),
        ("sharding: stage4", "in.yaml:1: sharding: 'stage4' is not known"),
        ("sharding: offload", "in.yaml:1: sharding: 'offload' is not known"),
        ("sharding: stage1\nfp16: true\nbf16: true", "in.yaml:3: bf16: fp16 is true as well"),
        ("precision: bf16\nbf16: {enabled: false}", "in.yaml:2: bf16.enabled: this is false, but"),
        ("num_layers: 2", "in.yaml:1: this is not a config"),
        (
            "num_layers: 2\nprecision: bfloat16\nfp16: {enabled: true}",
            "in.yaml:3: fp16.enabled: bf16 is enabled as well, by precision",
        ),
        (
            "num_layers: 2\nfp16: {}\nweight_decay: 0\nweight-decay: 0.1",
            "in.yaml:4: weight-decay: this is given as weight_decay too",
        ),
    ],
)
def test_a_bad_file_gets_its_line_and_no_strategy(tmp_path, text, message):
    (tmp_path / "in.yaml").write_text(text)
    result = invoke(tmp_path / "in.yaml")
    assert result.exit_code == 1 and result.stdout == ""
    assert message in result.stderr

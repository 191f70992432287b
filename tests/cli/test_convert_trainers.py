"""`distopt convert` on the files of trainers: gpt-neox, Accelerate's launcher, Hugging Face and PaddleNLP."""

import json

import pytest
from hypothesis import given, settings

from tests.cli.test_convert import (
    ASSUMED,
    BF16,
    FP16,
    MASTERS,
    REPEATABLY,
    Converted,
    assert_accounted_for_or_blamed,
    assert_all_named,
    assert_fails_at,
    invoke,
    mixtures,
    scaled,
)

BATCH = "per_device_train_batch_size: 2"
CLIP = {"clip": {"max_norm": 1}}
STAGE_2 = {"sharded": {"stage": 2}}
SPARED = {"groups": [{"match": [{"ndim": 1}], "weight_decay": 0}]}
ADAMW = {"optimizer": {"name": "adamw", "weight_decay": 0}}
PADDLE_ADAMW = {"name": "adamw", "lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}


def neox(**keys):
    return {"num_layers": 2, "optimizer": {"type": "Adam"}, "weight_decay": 0} | keys


STAGE_3 = {"sharded": {"stage": 3}}
KEPT = {"sharded": {"stage": 3, "reshard": False}}


def sizes(**kinds):
    return {"parallelism_config": {f"parallelism_config_{kind}_size": size for kind, size in kinds.items()}}


def launcher(kind, **keys):
    return {"distributed_type": kind} | keys


def paddlenlp(**keys):
    return {"per_device_train_batch_size": 2, "max_grad_norm": 0, "recompute": False} | keys


def huggingface(**keys):
    return {"per_device_train_batch_size": 2, "max_grad_norm": 0} | keys


# A config, its strategy, and all that is listed as not carried over or as unknown.
NEOX = {
    "the decay is beside the optimizer": (
        neox(weight_decay=0.05, precision="bfloat16", zero_optimization={"stage": 2}),
        {"optimizer": {"name": "adamw", "weight_decay": 0.05} | SPARED, "precision": BF16}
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
        {"optimizer": {"name": "adamw", "weight_decay": 0.1} | SPARED} | CLIP,
        [],
    ),
    "8-bit Adam": (neox(use_bnb_optimizer=True), ADAMW | CLIP | {"precision": {"state": "int8"}}, []),
    "bf16 as a type of fp16": (
        neox(fp16={"enabled": True, "type": "bfloat16", "loss_scale": 0}),
        ADAMW | CLIP | {"precision": BF16},
        [],
    ),
    "precision switches the fp16 block on": (
        neox(precision="fp16", fp16={"initial_scale_power": 4, "hysteresis": 1}),
        ADAMW | CLIP | {"precision": FP16 | scaled(16, 1000)},
        ["fp16.min_loss_scale"],
    ),
    "extra keys for DeepSpeed": (
        neox(deepspeed_extra_args={"bf16": {"enabled": True}}),
        ADAMW | CLIP | {"precision": BF16},
        [],
    ),
    "lr beside the optimizer": (
        neox(optimizer={"type": "SGD", "params": {"lr": 0.5}}, optimizer_type="sgd", lr=0.1),
        {"optimizer": {"name": "sgd", "lr": 0.5, "weight_decay": 0}} | CLIP,
        [],
    ),
    "lr and no optimizer": (
        {"train_iters": 9, "train_batch_size": 8, "gradient_clipping": 0, "lr": 0.1},
        {},
        [],
    ),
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
        | {"precision": BF16, "skip_nonfinite": True},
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
        CLIP | STAGE_2 | {"precision": FP16 | scaled(65536, 1000)},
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
        {"sharded": {"stage": 3, "reshard": False, "group_size": 4}},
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
        KEPT | {"offload": True},
        ["fsdp_config.fsdp_offload_params"],
    ),
    "FSDP2 goes by its switch": (
        launcher("FSDP", fsdp_config={"version": 2, "reshard_after_forward": False, "sharding_strategy": 1}),
        KEPT,
        [],
    ),
    "FSDP2 ignores FSDP1's strategy": (
        launcher("FSDP", fsdp_config={"fsdp_version": 2, "fsdp_sharding_strategy": "NO_SHARD"}),
        STAGE_3,
        [],
    ),
    "FSDP keeps fp32 weights": (launcher("FSDP", mixed_precision="bf16"), STAGE_3 | {"precision": BF16}, []),
    "FSDP2 in groups": (
        launcher("FSDP", num_processes=8, **sizes(dp_replicate=2, dp_shard=4, tp=1)),
        {"sharded": {"stage": 3, "group_size": 4}},
        [],
    ),
    "FSDP2 in groups, with context parallelism": (
        launcher("FSDP", num_processes=12, **sizes(dp_replicate=2, dp_shard=2, cp=3)),
        {"sharded": {"stage": 3, "group_size": 6}},
        ["parallelism_config.parallelism_config_cp_size"],
    ),
    "FSDP that does not shard": (launcher("FSDP", fsdp_config={"sharding_strategy": "NO_SHARD"}), {}, []),
}
PADDLENLP = {
    "no optimizer": (
        paddlenlp(sharding="stage2", max_grad_norm=0.25, gradient_accumulation_steps=3, bf16=True),
        STAGE_2 | {"clip": {"max_norm": 0.25}, "accumulate": {"steps": 3}},
        [],
    ),
    "clipping by default": ({"per_device_train_batch_size": 2, "sharding": "", "recompute": 1}, CLIP, []),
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
    "SGD": (
        huggingface(optim="sgd", learning_rate=0.1, weight_decay=0.01, adam_beta1=0.8),
        {"optimizer": {"name": "sgd", "lr": 0.1, "weight_decay": 0.01} | SPARED},
        [],
    ),
    "8-bit AdamW": (
        huggingface(optim="paged_adamw_8bit"),
        {"optimizer": PADDLE_ADAMW, "precision": {"state": "int8"}},
        [],
    ),
    "null does not clip": (huggingface(max_grad_norm=None), {}, []),
    "a script's own keys": (
        huggingface(vllm_tensor_parallel_size=2, torch_dtype="bfloat16", use_muon=False),
        {},
        ["vllm_tensor_parallel_size"],
    ),
    "full sharding": (
        huggingface(fsdp="full_shard auto_wrap", fp16=True),
        STAGE_3 | {"precision": FP16 | {"loss_scale": "dynamic"}},
        [],
    ),
    "FSDP's own block": (
        huggingface(fsdp=True, fsdp_config={"fsdp_reshard_after_forward": False, "cpu_offload": True}),
        KEPT | {"offload": True},
        ["fsdp_config.cpu_offload"],
    ),
    "offload": (huggingface(fsdp=["shard_grad_op", "offload"]), KEPT | {"offload": True}, ["fsdp"]),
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
    assert result.left_out == lost
    assert_all_named(config, result)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (huggingface(learning_rate=2e-5, use_muon=True), "use_muon"),
        (huggingface(optim="adamw_torch", use_galore=True), "use_galore"),
        (huggingface(optimizer={"name": "lion"}), "optimizer"),
        (huggingface(optim="adafactor"), "optim"),
        (huggingface(optim="sgd", optim_args="momentum=0.9"), "optim_args"),
        (huggingface(pure_bf16=True), "pure_bf16"),
        (huggingface(fp16=True, fp16_opt_level="O2"), "fp16_opt_level"),
        (huggingface(deepspeed="ds.json"), "deepspeed"),
        (paddlenlp(optim="adamw_mini"), "optim"),
        (neox(optimizer={"type": "sm3"}), "optimizer.type"),
        (neox(use_mup=True), "use_mup"),
        (launcher("MULTI_GPU", mixed_precision="fp8"), "mixed_precision"),
        (launcher("MEGATRON_LM"), "distributed_type"),
    ],
)
def test_an_optimizer_or_a_precision_that_is_not_carried_over_fails(tmp_path, config, key):
    assert_fails_at(tmp_path, config, key)


def test_the_trainers_default_optimizer_is_named_as_an_assumption(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(huggingface(weight_decay=0)))
    assert converted(tmp_path / "in.json").notes[ASSUMED] == ["optim", "learning_rate"]


def test_the_trainer_brings_in_fsdps_own_file(tmp_path):
    (tmp_path / "fsdp.json").write_text('{"reshard_after_forward": false, "other": 1}')
    (tmp_path / "in.json").write_text(json.dumps(huggingface(fsdp=True, fsdp_config="fsdp.json")))
    result = converted(tmp_path / "in.json")
    assert result.strategy == KEPT
    assert "fsdp_config.other = 1 (line 1 of fsdp.json)" in result.text


@pytest.mark.parametrize("name", ["in.yaml", "ds.yaml"])
def test_aliases_count_in_every_file_that_is_read(tmp_path, name):
    (tmp_path / "ds.yaml").write_text(f"zero_optimization: {{}}\nx: [&a {'x' * 500_000}{', *a' * 15_000}]")
    (tmp_path / "in.yaml").write_text(
        "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.yaml}"
    )
    assert "ds.yaml:2: with its aliases expanded" in invoke(tmp_path / name).stderr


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
        ({"zero_optimization": {}, "sequence_parallel_size": 2}, "2 times as many samples"),
        ({"zero_optimization": {}, "tensor_parallel": {"autotp_size": 4}}, "4 times as many samples"),
        (
            paddlenlp(tensor_parallel_degree=2, pipeline_parallel_degree=3, virtual_pp_degree=5),
            " 6 times as many samples",
        ),
        ({"hybrid_configs": {"mp_degree": 2, "pp_degree": 4, "ep_degree": 2}}, " 8 times as many samples"),
        (
            {"tensor_parallel": True, "tensor_parallel_configs": {"tensor_parallel_degree": 2}},
            " 2 times as many",
        ),
        (launcher("FSDP", num_processes=14, **sizes(cp=7, dp_shard=2)), " 7 times as many samples"),
        (launcher("DEEPSPEED", **sizes(sp=4)), " 4 times as many samples"),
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
    config = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5}
    config |= {"zero_optimization": {"stage": 1}, "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    ((home if name.startswith("~") else folder) / "ds.json").write_text(json.dumps(config))
    (folder / "in.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 4\nmixed_precision: bf16\n"
        f"deepspeed_config: {{deepspeed_config_file: {name}}}"
    )
    result = converted(folder / "in.yaml")
    assert result.strategy == {
        "accumulate": {"steps": 3},
        "precision": BF16,
        "skip_nonfinite": True,
        "clip": {"max_norm": 0.5},
        "sharded": {"stage": 1},
    }
    assert result.left_out == []
    assert "train_batch_size = 24 (line 1 of ds.json)" in result.text
    assert_all_named(config, result)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("compute_environment: LOCAL_MACHINE", "in.yaml:1: distributed_type: Accelerate needs this key"),
        ("distributed_type: DEEPSPED", "in.yaml:1: distributed_type: 'DEEPSPED' is not converted"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: a.json, zero_stage: 2}",
            "in.yaml:2: deepspeed_config.zero_stage: Accelerate refuses this beside",
        ),
        ("distributed_type: FSDP\nmixed_precision: bf61", "in.yaml:2: mixed_precision: 'bf61' is not known"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: gone.json",
            "in.yaml:3: deepspeed_config.deepspeed_config_file: there is no file 'gone.json'",
        ),
        (f"sharding: stage4\n{BATCH}", "in.yaml:1: sharding: 'stage4' is not known"),
        (f"sharding: offload\n{BATCH}", "in.yaml:1: sharding: 'offload' is not known"),
        (f"{BATCH}\nfp16: true\nbf16: true", "in.yaml:3: bf16: fp16 is true as well"),
        (
            "precision: bf16\nbf16: {enabled: false}\nnum_layers: 2",
            "in.yaml:2: bf16.enabled: this is false, but",
        ),
        ("num_layers: 2", "in.yaml:1: this is not a format"),
        (
            "optimizer: {type: Adam, params: {weight_decay: 0}}\nweight_decay: 0.1\nnum_layers: 2",
            "in.yaml:2: weight_decay: 0.1 is not the 0.0 of optimizer.params.weight_decay",
        ),
        (
            "num_layers: 2\nprecision: bfloat16\nfp16: {enabled: true}",
            "in.yaml:3: fp16.enabled: bf16 is enabled as well, by precision",
        ),
        (
            "num_layers: 2\nzero_optimization: {}\nweight_decay: 0\nweight-decay: 0.1",
            "in.yaml:4: weight-decay: this is given as weight_decay too",
        ),
    ],
)
def test_a_bad_file_gets_its_line_and_no_strategy(tmp_path, text, message):
    (tmp_path / "in.yaml").write_text(text)
    result = invoke(tmp_path / "in.yaml")
    assert result.exit_code == 1 and result.stdout == ""
    assert message in result.stderr

"""`distopt convert`. The expected values are those of DeepSpeed 0.20.3's and Paddle 3.3's sources."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distopt.cli import main
from distopt.strategy.reader import read

LOST, ASSUMED, SCRIPT, NEEDLESS = "Not carried over", "Assumed", "For your script to do", "Not needed"
NO_CLIP = {"gradient_clipping": 0}


def invoke(path, *arguments):
    return CliRunner().invoke(main, ["convert", str(path), *map(str, arguments)], catch_exceptions=False)


class Converted:
    """The printed strategy, and the keys under each heading of its notes."""

    def __init__(self, folder, text):
        (folder / "out.yaml").write_text(text)
        self.text, self.strategy = text, read(folder / "out.yaml").plain()
        self.notes = {heading: [] for heading in (LOST, ASSUMED, SCRIPT, NEEDLESS)}
        for heading, body in re.findall(r"^# ([\w ]+):\n((?:#.*\n)+)", text, re.MULTILINE):
            self.notes[heading] = re.findall(r"^#   (\S+) ", body, re.MULTILINE)
        origins = re.findall(r"^[^#\n].*  # (.*)$", text, re.MULTILINE)
        self.named = {*", ".join(origins).split(", "), *(key for keys in self.notes.values() for key in keys)}


@pytest.fixture
def convert(tmp_path):
    def convert(config, *arguments):
        (tmp_path / "in.json").write_text(json.dumps(config, indent="\t"))
        result = invoke(tmp_path / "in.json", *arguments)
        assert result.exit_code == 0, result.output
        return Converted(tmp_path, result.stdout)

    return convert


def optimizer(kind, **params):
    return NO_CLIP | {"optimizer": {"type": kind, "params": params}}


def zero(**options):
    return NO_CLIP | {"zero_optimization": options}


def fleet(**flags):
    return dict.fromkeys(flags, True) | {f"{flag}_configs": options for flag, options in flags.items()}


def scaled(init, interval, **others):
    return {"loss_scale": {"init": init, "dynamic": True, "growth_interval": interval, **others}}


MASTERS = {"master_weights": True}
SHARDED = {"sharded": {"stage": 1}}
PADDLE_LARS = {"coeff": 0.001, "weight_decay": 0.0005, "eps": 0, "always_adapt": False}
PADDLE_SCALE = scaled(32768, 1000, growth_factor=2, backoff_factor=0.8)
BATCHES = NO_CLIP | {"train_batch_size": 48, "train_micro_batch_size_per_gpu": 4}

# A config, its strategy, and all that is listed as not carried over.
CASES = {
    "Adam is AdamW, without torch's decay": (
        optimizer("Adam", lr=1e-5, betas=[0.8, 0.9]),
        {"optimizer": {"name": "adamw", "lr": 1e-5, "betas": [0.8, 0.9], "weight_decay": 0}},
        [],
    ),
    "torch's AdamW decays": (
        optimizer("adamw", torch_adam=True, adam_w_mode=False),
        {"optimizer": {"name": "adamw", "weight_decay": 0.01}},
        [],
    ),
    "Adam with L2": (
        optimizer("Adam", adam_w_mode=False, weight_decay=0.1, bias_correction=False),
        {"optimizer": {"name": "adam", "weight_decay": 0.1}},
        ["optimizer.params.bias_correction"],
    ),
    "SGD": (
        optimizer("SGD", momentum=0.9, nesterov=True, betas=[0.1, 0.2]),
        {"optimizer": {"name": "sgd", "momentum": 0.9, "nesterov": True}},
        ["optimizer.params.betas"],
    ),
    "Lamb": (
        optimizer("Lamb", weight_decay=0.01, max_coeff=0.3),
        {"optimizer": {"name": "adam", "weight_decay": 0.01}, "lars": True},
        ["optimizer.type", "optimizer.params.max_coeff"],
    ),
    "another optimizer": (optimizer("Lion", lr=0.1), {}, ["optimizer"]),
    "an auto lr never becomes torch's default": (optimizer("AdamW", lr="auto", eps=1e-6), {}, ["optimizer"]),
    "auto": (
        {"gradient_clipping": "auto", "gradient_accumulation_steps": "auto", "fp16": {"enabled": "auto"}},
        {},
        ["gradient_accumulation_steps", "gradient_clipping", "fp16"],
    ),
    "clipping by default": ({"train_batch_size": 8}, {"clip": {"max_norm": 1}}, []),
    "accumulation from an unknown world size": (BATCHES, {}, ["gradient_accumulation_steps"]),
    "accumulation by the script": (
        NO_CLIP | {"gradient_accumulation_steps": 4, "managed_gradient_accumulation": False},
        {},
        [],
    ),
    "fp16": (
        NO_CLIP | {"fp16": {"enabled": True}},
        {"precision": MASTERS | scaled(65536, 1000)},
        ["fp16.hysteresis", "fp16.min_loss_scale"],
    ),
    "fp16 with options": (
        NO_CLIP
        | {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 5, "hysteresis": 1}},
        {"precision": MASTERS | scaled(256, 5)},
        ["fp16.min_loss_scale"],
    ),
    "a fixed scale": (
        NO_CLIP | {"fp16": {"enabled": True, "loss_scale": 128, "loss_scale_window": 5}},
        {"precision": MASTERS | {"loss_scale": 128}},
        [],
    ),
    "bf16 by its old name": (
        NO_CLIP | {"bfloat16": {"enabled": True}, "communication_data_type": "fp32"},
        {"precision": MASTERS},
        ["communication_data_type"],
    ),
    "bf16 is checked for overflow under ZeRO": (
        zero(stage=1) | {"bf16": {"enabled": True}},
        SHARDED | {"precision": MASTERS, "skip_nonfinite": True},
        [],
    ),
    "a trainer's decay and dtype": (
        optimizer("AdamW") | {"weight_decay": 0.1, "precision": "bf16"},
        {"optimizer": {"name": "adamw", "weight_decay": 0.1}, "precision": MASTERS},
        [],
    ),
    "8-bit Adam": (
        optimizer("Adam8bit", lr=0.1),
        {"optimizer": {"name": "adamw", "lr": 0.1, "weight_decay": 0}, "precision": {"state": "int8"}},
        [],
    ),
    "8-bit AdamW decays": (
        optimizer("paged_adamw_8bit"),
        {"optimizer": {"name": "adamw", "weight_decay": 0.01}, "precision": {"state": "int8"}},
        [],
    ),
    "a huge bucket": (zero(stage=1, reduce_bucket_size=5e8), SHARDED, []),
    "offload by its old name": (zero(stage=1, cpu_offload=True), SHARDED | {"offload": True}, []),
    "offload by both names": (
        zero(stage=1, cpu_offload=True, offload_optimizer={"device": "CPU", "pin_memory": True}),
        SHARDED | {"offload": True},
        [],
    ),
    "quantization does nothing below stage 3": (zero(stage=1, zero_quantized_weights=True), SHARDED, []),
    "autocast": (
        NO_CLIP
        | {"torch_autocast": {"enabled": True, "dtype": "float16"}, "communication_data_type": "bf16"},
        {"precision": {"loss_scale": "dynamic", "reduce_dtype": "bf16"}},
        [],
    ),
    "ZeRO as a switch": (NO_CLIP | {"zero_optimization": True}, SHARDED, []),
    "overlap_comm is not overlap": (zero(stage=1, overlap_comm=True), SHARDED, []),
    "buckets count elements": (zero(stage=1, reduce_bucket_size=2**20), SHARDED | {"bucket_mb": 4}, []),
    "buckets of bf16": (
        zero(stage=1, reduce_bucket_size=2**20) | {"bf16": {"enabled": True, "check_grad_overflow": False}},
        SHARDED | {"bucket_mb": 2, "precision": MASTERS},
        [],
    ),
    "stage 3 and offload": (
        zero(stage=3, offload_optimizer={"device": "cpu"}, offload_param={"device": "none"}),
        {"sharded": {"stage": 3}, "offload": True},
        [],
    ),
    "offload to a disk": (
        zero(stage=2, offload_optimizer={"device": "nvme"}, offload_param={"device": "cpu"}),
        {"sharded": {"stage": 2}, "offload": True},
        ["zero_optimization.offload_optimizer", "zero_optimization.offload_param"],
    ),
    "MiCS": (
        zero(stage=3, mics_shard_size=4),
        {"sharded": {"stage": 3, "group_size": 4}},
        [],
    ),
    "misspelt keys": (zero(stage=1, stge=2) | {"fp61": 1}, SHARDED, ["zero_optimization.stge", "fp61"]),
    "lars": ({"lars": True}, {"lars": PADDLE_LARS}, []),
    "lars excludes by substring": (
        fleet(lars={"lars_coeff": 0.01, "exclude_from_weight_decay": ["norm", "w[0]"]}),
        {"lars": PADDLE_LARS | {"coeff": 0.01, "exclude": ["*norm*", "*w[[]0]*"]}},
        [],
    ),
    "lamb excludes by suffix": (
        fleet(lamb={"exclude_from_weight_decay": [".bias"]}),
        {"lars": {"weight_decay": 0.01, "always_adapt": False, "exclude": ["*.bias"]}},
        [],
    ),
    "lars and lamb": ({"lars": True, "lamb": True}, {"lars": PADDLE_LARS}, ["lamb"]),
    "options without their flag": ({"lars_configs": {"lars_coeff": 0.1}, "amp": False}, {}, []),
    "gradient_merge": (fleet(gradient_merge={"k_steps": 4}), {"accumulate": {"steps": 4}}, []),
    "sharding": ({"sharding": True}, {"sharded": {"stage": 1, "group_size": 8}}, []),
    "sharding with options": (
        fleet(sharding={"stage": 3, "sharding_degree": 2, "gradient_merge_acc_step": 3, "mp_degree": 2}),
        {"sharded": {"stage": 3, "group_size": 2}, "accumulate": {"steps": 3}},
        ["sharding_configs.mp_degree"],
    ),
    "a sharding degree of 1": (fleet(sharding={"sharding_degree": 1}), {}, []),
    "hybrid_configs": (
        {"hybrid_configs": {"dp_degree": 2, "sharding_degree": 4, "pp_degree": 2, "mp_degree": 1}},
        {"sharded": {"stage": 1, "group_size": 4}},
        ["hybrid_configs.pp_degree"],
    ),
    "localsgd": (fleet(localsgd={"k_steps": 4}), {"local_sgd": {"steps": 4, "begin_step": 1}}, []),
    "localsgd gives way to sharding": (
        fleet(localsgd={"k_steps": 4}, sharding={"sharding_degree": 2}),
        {"sharded": {"stage": 1, "group_size": 2}},
        ["localsgd", "localsgd_configs"],
    ),
    "amp": ({"amp": True}, {"precision": PADDLE_SCALE}, ["amp_configs.decr_every_n_nan_or_inf"]),
    "pure fp16 at a fixed scale": (
        fleet(amp={"use_pure_fp16": True, "use_dynamic_loss_scaling": False, "incr_ratio": 4}),
        {"precision": MASTERS | {"loss_scale": {"init": 32768, "dynamic": False}}},
        [],
    ),
    "pure bf16": (fleet(amp={"use_pure_bf16": True, "init_loss_scaling": 2}), {"precision": MASTERS}, []),
    "the reduction": (
        {"fp16_allreduce": True, "fuse_grad_size_in_MB": 16, "dgc": True},
        {"precision": {"reduce_dtype": "fp16"}, "bucket_mb": 16},
        ["dgc"],
    ),
}


def leaves(value, path=()):
    if not (isinstance(value, dict) and value):
        yield path
        return
    for key, child in value.items():
        yield from leaves(child, (*path, key))


def assert_all_named(config, converted):
    """By itself, or by a block around it that is shown with its content."""
    for path in leaves(config):
        around = {".".join(path[:end]) for end in range(1, len(path))}
        shown = any(re.search(rf"^#   {re.escape(key)} = {{", converted.text, re.MULTILINE) for key in around)
        assert ".".join(path) in converted.named or shown, f"{path} is missing from\n{converted.text}"


@pytest.mark.parametrize("case", CASES)
def test_what_a_config_becomes(convert, case):
    config, strategy, lost = CASES[case]
    converted = convert(config)
    assert converted.strategy == strategy
    assert converted.notes[LOST] == lost
    assert_all_named(config, converted)


@pytest.mark.parametrize(
    ("config", "heading", "key"),
    [
        ({"train_batch_size": 8}, ASSUMED, "gradient_clipping"),
        (optimizer("Adam"), ASSUMED, "optimizer.params.adam_w_mode"),
        ({"scheduler": {"type": "WarmupLR"}}, SCRIPT, "scheduler"),
        (NO_CLIP | {"gradient_allreduce_op": "sum"}, SCRIPT, "gradient_allreduce_op"),
        ({"sharding": True}, ASSUMED, "sharding_configs.sharding_degree"),
        (fleet(gradient_merge={"k_steps": 2, "avg": False}), SCRIPT, "gradient_merge_configs.avg"),
        (
            fleet(lars={"exclude_from_weight_decay": ["b_0"]}),
            ASSUMED,
            "lars_configs.exclude_from_weight_decay",
        ),
    ],
)
def test_what_the_user_has_to_know(convert, config, heading, key):
    assert key in convert(config).notes[heading]


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (zero(stage=3, zero_quantized_gradients=True), "`compress: {gradients: int8}`"),
        (zero(stage=3, zero_quantized_weights=True), "`compress: {weights: int8}`"),
        (optimizer("OneBitAdam"), "`compress: {gradients: int8}`"),
        ({"dgc": True}, "`compress: {gradients: int8}`"),
        ({"dgc": True, "fp16_allreduce": True}, "does not combine with `precision.reduce_dtype`"),
    ],
)
def test_what_is_lost_points_to_the_nearest_thing(convert, config, advice):
    converted = convert(config)
    assert advice in converted.text.replace("\n#       ", " ")
    assert "compress" not in converted.strategy


ADAM = {"optimizer": {"type": "Adam"}}


@pytest.mark.parametrize(
    ("config", "given", "meant"),
    [
        (optimizer("Adam", weight_decy=0.1), "optimizer.params.weight_decy", "optimizer.params.weight_decay"),
        (ADAM | {"Weight-Decay": 0.1}, "Weight-Decay", "optimizer.params.weight_decay"),
        (ADAM | {"weight_decay:0.1": None}, "weight_decay:0.1", "optimizer.params.weight_decay"),
        (ADAM | {"train": {"wd": 0.1}}, "train.wd", "optimizer.params.weight_decay"),
        ({"optimizer": {"type": "SGD", "lr": 0.1}}, "optimizer.lr", "optimizer.params.lr"),
        (optimizer("Adam", beta2=0.95), "optimizer.params.beta2", "optimizer.params.betas"),
        (ADAM | {"max_grad_norm": 0.5}, "max_grad_norm", "gradient_clipping"),
        (ADAM | {"zero_optimisation": {"stage": 2}}, "zero_optimisation.stage", "zero_optimization.stage"),
        (ADAM | {"zero_optimization.stage": 2}, "zero_optimization.stage", "zero_optimization.stage"),
        ({"fp16": {"enable": True}}, "fp16.enable", "fp16.enabled"),
        (fleet(lars={"weight_decay": 0.1}), "lars_configs.weight_decay", "lars_configs.lars_weight_decay"),
        (ADAM | {"num_layers": 2, "clip_grad": 0.5}, "clip_grad", "gradient_clipping"),
        ({"sharding": "stage1", "lr": 0.1}, "lr", "learning_rate"),
        *(
            (ADAM | {key: value}, key, meant)
            for meant, keys in {
                "gradient_clipping": "gradient_clip max_norm clip_grads grad_norm_clip maxGradientNorm",
                "optimizer.params.weight_decay": "decay weight_decay_value adamw_wd l2_reg",
                "gradient_accumulation_steps": "accum_steps n_accumulate grad_acc",
                "optimizer.params.lr": "peak_lr init_learning_rate",
                "optimizer.params.betas": "adamw_beta_2",
            }.items()
            for key, value in zip(keys.split(), (2, 0, "1e-2", 0.5, 3), strict=False)
        ),
        (ADAM | {"grad_clipping": {"threshold": 2}}, "grad_clipping.threshold", "gradient_clipping"),
        (ADAM | {"clip_gradients": False}, "clip_gradients", "gradient_clipping"),
        (fleet(sharding={"degree": 2}), "sharding_configs.degree", "sharding_configs.sharding_degree"),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"stage": 1}},
            "deepspeed_config.stage",
            "deepspeed_config.zero_stage",
        ),
    ],
)
def test_no_default_stands_in_for_a_value_that_was_not_understood(tmp_path, config, given, meant):
    (tmp_path / "in.json").write_text(json.dumps(config))
    result = invoke(tmp_path / "in.json")
    assert result.exit_code == 1 and result.stdout == ""
    assert f"in.json:1: '{given}' is not understood, and may be meant as {meant}," in result.stderr


def test_a_key_about_something_else_is_listed_as_unread(convert):
    others = {"lr_decay_rate": 0.5, "decay_steps": 9, "ema": {"decay": 0.99}}
    others |= {"min_lr": 0, "clip_range": 0.2, "clip_model": "vit", "eval_accumulation_steps": 2}
    others |= {"rms_norm_eps": 1e-6, "dpo_beta": 0.1, "decoupled_decay": True}
    converted = convert(ADAM | others)
    assert converted.notes[LOST] == list(others)
    assert "does not read this key" in converted.text and "counterpart" not in converted.text
    assert "clip" in convert({"sharding": "stage1", "lr_decay_style": "cosine"} | others).strategy


@pytest.mark.parametrize("off", [0, "0", "false", False])
def test_a_switch_is_off_however_that_is_written(convert, off):
    notes = convert({"sharding": "stage1", "recompute": off, "amp_master_grad": off, "seed": 0}).notes
    assert notes[NEEDLESS] == ["recompute", "amp_master_grad"] and "seed" in notes[SCRIPT]
    notes = convert(NO_CLIP | {"fp32_allreduce": off, "wandb": {"enabled": off}}).notes
    assert notes[LOST] == []


def test_the_world_size_settles_accumulation_and_groups(convert):
    assert convert(BATCHES, "--world-size", 3).strategy == {"accumulate": {"steps": 4}}
    assert convert(BATCHES, "--world-size", 12).strategy == {}
    converted = convert({"sharding": True}, "--world-size", 12)
    assert converted.strategy == SHARDED
    assert converted.notes[LOST] == ["sharding_configs.sharding_degree"]


def test_nothing_in_a_config_can_end_a_comment(tmp_path):
    path = tmp_path / "a\nlars: true.json"
    path.write_text(json.dumps(NO_CLIP | {"x\noverlap: true": "\u2028\x85\nsharded: true\x00\U0001f600"}))
    converted = Converted(tmp_path, invoke(path).stdout)
    assert converted.strategy == {} and converted.text.isascii()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "in.yaml: this is not a config of DeepSpeed, gpt-neox"),
        ("[1]", "in.yaml:1: this is not a config"),
        ("lars: true\nsharded: true", "in.yaml:2: sharded is distopt's own key"),
        (
            '{"zero_optimization": {"overlap_comm": true\n"stage":2}}',
            "in.yaml:2: the text from line 1 runs on",
        ),
        ("fp16: {}\nlars: true", "fp16 is DeepSpeed's key, and lars is Paddle's"),
        ("\nfp16: true", "in.yaml:2: fp16: true is not a mapping"),
        ("fp16: {enabled: true}\nbf16: {enabled: true}", "in.yaml:2: bf16.enabled: fp16 is enabled as well"),
        ("zero_optimization:\n  stage: 4", "in.yaml:2: zero_optimization.stage: 4 is not a stage"),
        ("optimizer:\n  type: Adam\n  params:\n    lr: -1", "in.yaml:4: optimizer.lr: -1.0 is out of"),
        (
            "train_batch_size: 10\ntrain_micro_batch_size_per_gpu: 4",
            "in.yaml:1: train_batch_size: 10 is not 4",
        ),
        (
            "amp: true\namp_configs:\n  decr_ratio: 2",
            "in.yaml:3: precision.loss_scale.backoff_factor: 2.0 is",
        ),
        (
            "optimizer: {type: Adam, params: {weight_decay: 0}}\nweight_decay: 0.1",
            "in.yaml:2: weight_decay: 0.1 is not the 0.0 of optimizer.params.weight_decay",
        ),
        ("zero_optimization: {stage: 1, cpu_offload: gpu}", "cpu_offload: 'gpu' is not known"),
        ("gradient_accumulation_steps: 1e300", "in.yaml:1: gradient_accumulation_steps: 1e+300 is out of"),
        ("lars: maybe", "in.yaml:1: lars: 'maybe' is neither true nor false"),
        ("lars: !!python/object:os.system x", "in.yaml:1: the tag"),
        ("lars: true\nlars: false", "in.yaml:2: 'lars' is given twice"),
    ],
)
def test_a_bad_config_gets_its_line_and_no_strategy(tmp_path, text, message):
    (tmp_path / "in.yaml").write_text(text)
    result = invoke(tmp_path / "in.yaml", "--world-size=2")
    assert result.exit_code == 1 and result.stdout == ""
    assert message in result.stderr


def test_a_comment_in_json_hides_no_setting(tmp_path):
    (tmp_path / "in.json").write_text('{"zero_optimization": { // DeepSpeed allows this.\n"stage":2}}')
    assert Converted(tmp_path, invoke(tmp_path / "in.json").stdout).strategy["sharded"] == {"stage": 2}


def _put(config, path, value):
    for key in path[:-1]:
        if not isinstance(config.get(key), dict):
            config[key] = {}
        config = config[key]
    config[path[-1]] = value


def _settings_of(configs):
    """The (path, value) pairs of each config."""

    def at(config, path):
        return at(config[path[0]], path[1:]) if path else config

    return [[(path, at(config, path)) for path in leaves(config)] for config in configs]


def mixtures(configs):
    """Several of the cases in one, with some values replaced by odd ones."""
    cases = _settings_of(configs)
    paths = sorted({path[:end] for case in cases for path, _ in case for end in range(1, len(path) + 1)})
    odd = st.sampled_from([None, True, False, 0, 1, 2, -1, 0.5, 1e300, "auto", "x", [], [1], {}, {"a": 1}])
    chosen = st.lists(st.sampled_from(cases), min_size=1, max_size=5)
    return st.tuples(chosen, st.lists(st.tuples(st.sampled_from(paths), odd), max_size=2))


CONFIGS = [config for config, _, _ in CASES.values()]
FIRST_OF_PADDLE = list(CASES).index("lars")


REPEATABLY = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), database=None)


@settings(REPEATABLY, max_examples=100)
@given(mixtures(CONFIGS[:FIRST_OF_PADDLE]) | mixtures(CONFIGS[FIRST_OF_PADDLE:]))
def test_any_mixture_is_accounted_for_or_blamed_on_the_input(tmp_path, mixture):
    assert_accounted_for_or_blamed(tmp_path, mixture)


def assert_accounted_for_or_blamed(tmp_path, mixture):
    cases, oddities = mixture
    config = {}
    for path, value in [*(setting for case in cases for setting in case), *oddities]:
        _put(config, path, json.loads(json.dumps(value)))
    (tmp_path / "in.json").write_text(json.dumps(config))
    result = invoke(tmp_path / "in.json")
    if result.exit_code:
        assert result.stderr.startswith(f"Error: {tmp_path / 'in.json'}:1: ")
    else:
        assert_all_named(config, Converted(tmp_path, result.stdout))


def test_the_converter_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, distopt.convert; sys.exit('torch' in sys.modules)"], check=True
    )


def test_muon_comes_with_deepspeeds_defaults(convert):
    rest = {"name": "adamw", "lr": 3e-4, "betas": [0.9, 0.95], "eps": 1e-10, "weight_decay": 0}
    defaults = {"name": "muon", "lr": 0.02, "momentum": 0.95, "weight_decay": 0, "rest": rest}
    assert convert(optimizer("Muon")).strategy["optimizer"] == defaults
    given = convert(optimizer("Muon", lr=0.5, muon_lr=0.25, weight_decay=0.1, per_head_muon=True))
    changed = {"lr": 0.25, "weight_decay": 0.1, "rest": rest | {"lr": 0.5, "weight_decay": 0.1}}
    assert given.strategy["optimizer"] == defaults | changed
    assert given.notes[LOST] == ["optimizer.params.per_head_muon"]

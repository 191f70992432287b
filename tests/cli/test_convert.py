"""`distopt convert`. The expected values are those of DeepSpeed 0.20's and Paddle's sources."""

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
UNKNOWN = "Unknown"
DEEPSPEED = {"zero_optimization": {"stage": 0}}
NO_CLIP = DEEPSPEED | {"gradient_clipping": 0}


def invoke(path, *arguments):
    return CliRunner().invoke(main, ["convert", str(path), *map(str, arguments)], catch_exceptions=False)


class Converted:
    """The printed strategy, and the keys under each heading of its notes."""

    def __init__(self, folder, text):
        (folder / "out.yaml").write_text(text)
        self.text, self.strategy = text, read(folder / "out.yaml").plain()
        self.notes = {heading: [] for heading in (UNKNOWN, LOST, ASSUMED, SCRIPT, NEEDLESS)}
        for heading, body in re.findall(r"^# ([\w ]+):\n((?:#.*\n)+)", text, re.MULTILINE):
            self.notes[heading] = re.findall(r"^#   (\S+) ", body, re.MULTILINE)
        self.left_out = self.notes[LOST] + self.notes[UNKNOWN]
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
BF16, FP16 = (MASTERS | {"reduce_dtype": dtype} for dtype in ("bf16", "fp16"))
SHARDED = {"sharded": {"stage": 1}}
PADDLE_LARS = {"coeff": 0.001, "weight_decay": 0.0005, "eps": 0, "always_adapt": False}
PADDLE_SCALE = scaled(32768, 1000, growth_factor=2, backoff_factor=0.8)
BATCHES = NO_CLIP | {"train_batch_size": 48, "train_micro_batch_size_per_gpu": 4}

# A config, its strategy, and all that is listed as not carried over or as unknown.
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
        optimizer("Adam", adam_w_mode=False, weight_decay=0.1, bias_correction=True),
        {"optimizer": {"name": "adam", "weight_decay": 0.1}},
        [],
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
    "an auto lr never becomes torch's default": (optimizer("AdamW", lr="auto", eps=1e-6), {}, ["optimizer"]),
    "auto": (
        {"gradient_clipping": "auto", "gradient_accumulation_steps": "auto", "fp16": {"enabled": "auto"}},
        {},
        ["gradient_accumulation_steps", "gradient_clipping", "fp16"],
    ),
    "clipping by default": ({"train_micro_batch_size_per_gpu": 8}, {"clip": {"max_norm": 1}}, []),
    "accumulation from an unknown world size": (BATCHES, {}, ["gradient_accumulation_steps"]),
    "accumulation by the script": (
        NO_CLIP | {"gradient_accumulation_steps": 4, "managed_gradient_accumulation": False},
        {},
        [],
    ),
    "fp16": (
        NO_CLIP | {"fp16": {"enabled": True}},
        {"precision": FP16 | scaled(65536, 1000)},
        ["fp16.hysteresis", "fp16.min_loss_scale"],
    ),
    "fp16 with options": (
        NO_CLIP
        | {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 5, "hysteresis": 1}},
        {"precision": FP16 | scaled(256, 5)},
        ["fp16.min_loss_scale"],
    ),
    "a fixed scale": (
        NO_CLIP | {"fp16": {"enabled": True, "loss_scale": 128, "loss_scale_window": 5}},
        {"precision": FP16 | {"loss_scale": 128}},
        [],
    ),
    "bf16 by its old name": (
        NO_CLIP | {"bfloat16": {"enabled": True}, "communication_data_type": "fp32"},
        {"precision": MASTERS},
        [],
    ),
    "bf16 is checked for overflow under ZeRO": (
        zero(stage=1) | {"bf16": {"enabled": True}},
        SHARDED | {"precision": BF16, "skip_nonfinite": True},
        [],
    ),
    "but not under stage 3, which has no buckets either": (
        zero(stage=3, reduce_bucket_size=2**20) | {"bf16": {"enabled": True}},
        {"sharded": {"stage": 3}, "precision": BF16},
        [],
    ),
    "sums in fp32": (
        NO_CLIP
        | {"bf16": {"enabled": True}, "fp32_allreduce": True, "data_types": {"grad_accum_dtype": "fp32"}},
        {"precision": MASTERS},
        [],
    ),
    "bf16 without masters": (
        NO_CLIP | {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}},
        {"precision": {"state": "fp32", "reduce_dtype": "bf16"}},
        [],
    ),
    "bf16 throughout": (
        NO_CLIP
        | {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
        {"precision": {"state": "bf16", "reduce_dtype": "bf16"}},
        [],
    ),
    "DeepSpeed does not read a decay at the top": (
        optimizer("AdamW") | {"weight_decay": 0.1},
        {"optimizer": {"name": "adamw", "weight_decay": 0}},
        ["weight_decay"],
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
        SHARDED | {"bucket_mb": 2, "precision": BF16},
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
    "offload to no device": (
        zero(stage=1, offload_optimizer={"devise": "cpu"}),
        SHARDED,
        ["zero_optimization.offload_optimizer.devise"],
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
    assert converted.left_out == lost
    assert_all_named(config, converted)


@pytest.mark.parametrize(
    ("config", "heading", "key"),
    [
        (DEEPSPEED, ASSUMED, "gradient_clipping"),
        (optimizer("Adam"), ASSUMED, "optimizer.params.adam_w_mode"),
        (DEEPSPEED | {"scheduler": {"type": "WarmupLR"}}, SCRIPT, "scheduler"),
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
        ({"dgc": True}, "`compress: {gradients: int8}`"),
        ({"dgc": True, "fp16_allreduce": True}, "in place of `precision.reduce_dtype`"),
    ],
)
def test_what_is_lost_points_to_the_nearest_thing(convert, config, advice):
    converted = convert(config)
    assert advice in converted.text.replace("\n#       ", " ")
    assert "compress" not in converted.strategy


@pytest.mark.parametrize(
    "config",
    [
        zero(stage=3, zero_quantized_weights=True),
        zero(stage=3, zero_quantized_gradients=True, mics_shard_size=2),
        {"dgc": True, "localsgd": True},
    ],
)
def test_nothing_is_advised_that_would_be_refused(convert, config):
    converted = convert(config)
    assert converted.notes[LOST] and "compress" not in converted.text


def test_unknown_keys_are_listed_first_whatever_their_values(convert):
    others = {"max_grad_norm": 0.5, "clip_gradients": False, "ema": {"enabled": False}, "warmup": None}
    converted = convert(optimizer("Adam", weight_decy=0.1) | {"fp16": {"enable": True}} | others)
    assert converted.strategy == {"optimizer": {"name": "adamw", "weight_decay": 0}}
    assert converted.notes[UNKNOWN] == ["optimizer.params.weight_decy", "fp16.enable", *others]
    assert re.findall(r"^# ([\w ]+):$", converted.text, re.MULTILINE)[0] == UNKNOWN


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        "lars: true\nsharded: true",
        "output_dir: out\nlearning_rate: 3e-5\ngradient_accumulation_steps: 4\n"
        "clip_grad_norm: null\noptimizer: {_component_: torch.optim.AdamW, lr: 3e-5}",
        "base_model: a\nmicro_batch_size: 2\nlearning_rate: 1e-4\nbf16: true\nfsdp: [full_shard]",
        "optimizer: {type: AdamW, lr: 1e-4}",
        "train_batch_size: 16\ngradient_accumulation_steps: 4\nnum_train_epochs: 3",
        "amp: true\nopt: lamb",
        "scheduler: cosine\ndataset_configs: [a]",
    ],
)
def test_another_format_is_refused_with_those_that_are_known(tmp_path, text):
    (tmp_path / "in.yaml").write_text(text)
    result = invoke(tmp_path / "in.yaml")
    assert result.exit_code == 1 and result.stdout == ""
    assert "this is not a format that `distopt convert` knows" in result.stderr
    for name in ("DeepSpeed", "gpt-neox", "Accelerate", "Hugging Face", "PaddleNLP", "Paddle fleet"):
        assert f"\n  {name} " in result.stderr


def assert_fails_at(tmp_path, config, key):
    (tmp_path / "in.json").write_text(json.dumps(config))
    result = invoke(tmp_path / "in.json")
    assert result.exit_code == 1 and result.stdout == ""
    assert re.search(rf"in.json:1: '?{key}[':]", result.stderr)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        *((optimizer(kind), "optimizer.type") for kind in ("Lion", "OneBitAdam", "Adam8bit", "cpu_adam")),
        (DEEPSPEED | {"optimizer": {"name": "Lion"}}, "optimizer.type"),
        (optimizer("SGD", lr="auto"), "optimizer.params"),
        (optimizer("Adam", bias_correction=False), "optimizer.params.bias_correction"),
        (optimizer("Adam", fp32_optimizer_states=False), "optimizer.params.fp32_optimizer_states"),
        (DEEPSPEED | {"precision": "bf16"}, "precision"),
        (DEEPSPEED | {"amp": {"enabled": True, "opt_level": "O1"}}, "amp"),
        (
            {"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}},
            "fp16.fp16_master_weights_and_grads",
        ),
        (
            zero(stage=3) | {"bf16": {"enabled": True}, "communication_data_type": "fp32"},
            "communication_data_type",
        ),
        ({"lars": True, "lamb": True}, "lamb"),
        (fleet(amp={"use_optimizer_fp16": True}), "amp_configs.use_optimizer_fp16"),
    ],
)
def test_an_optimizer_or_a_precision_that_is_not_carried_over_fails(tmp_path, config, key):
    assert_fails_at(tmp_path, config, key)


@pytest.mark.parametrize("off", [0, "0", "false", False])
def test_a_switch_is_off_however_that_is_written(convert, off):
    notes = convert({"per_device_train_batch_size": 1, "recompute": off, "use_muon": off, "seed": 0}).notes
    assert notes[NEEDLESS] == ["recompute", "use_muon"] and "seed" in notes[SCRIPT]
    assert convert(NO_CLIP | {"amp": {"enabled": off}, "wandb": {"enabled": off}}).left_out == []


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
        (
            '{"zero_optimization": {"overlap_comm": true\n"stage":2}}',
            "in.yaml:2: the text from line 1 runs on",
        ),
        ("zero_optimization: {}\nlars_configs: {}", "keys of the DeepSpeed config and of the Paddle fleet"),
        ("zero_optimization: {}\nfp16: true", "in.yaml:2: fp16: true is not a mapping"),
        ("fp16: {enabled: true}\nbf16: {enabled: true}", "in.yaml:2: bf16.enabled: fp16 is enabled as well"),
        (
            "zero_optimization: {}\noptimizer: {params: {}}",
            "in.yaml:2: optimizer.type: the optimizer needs a type",
        ),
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
        ("zero_optimization: {stage: 1, cpu_offload: gpu}", "cpu_offload: 'gpu' is not known"),
        (
            "train_micro_batch_size_per_gpu: 1e300",
            "in.yaml:1: train_micro_batch_size_per_gpu: 1e+300 is out of",
        ),
        ("lars: maybe\nlars_configs: {}", "in.yaml:1: lars: 'maybe' is neither true nor false"),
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

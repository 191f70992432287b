"""The `optimizer` block of a DeepSpeed config, and the weight decay that gpt-neox keeps beside it."""

from typing import Any

from distopt.convert.blocks import AUTO
from distopt.convert.draft import Draft, Kind, as_mapping, as_name
from distopt.fields.values import as_number, as_switch, show
from distopt.strategy.schema import OPTIMIZER_OPTIONS

TYPE, DECAY = "optimizer.type", "weight_decay"
_PARAMS = "optimizer.params"
_KINDS = ("adam", "adamw", "adagrad", "sgd", "lamb", "muon")
# gpt-neox builds DeepSpeed's Adam on the host for both of these.
_OF_NEOX = ("cpu_adam", "cpu_torch_adam")
_YOUR_OWN = "Convert the file without `optimizer`, and pass your own to wrap()."


def translate(draft: Draft, default_decay: float | None = None) -> None:
    """`default_decay` is that of gpt-neox, which builds the optimizer itself."""
    if not draft.get("optimizer", as_mapping, None):
        for key in ("optimizer",) if default_decay is None else ("optimizer", DECAY):
            draft.note(Kind.SCRIPT, key, "Build the optimizer, and pass it to wrap().")
        return
    kind = draft.get(TYPE, as_name, "")
    if not kind:
        raise draft.error(TYPE, "the optimizer needs a type. Give one, as in AdamW.")
    if kind in _OF_NEOX and default_decay is not None:
        kind = "adamw"
    if kind not in _KINDS:
        text = f"a strategy builds Adam, AdamW, Adagrad, SGD, Lamb and Muon, but not {show(kind)}."
        raise draft.error(TYPE, f"{text} {_YOUR_OWN}")
    params: dict[str, Any] = draft.get(_PARAMS, as_mapping, {})
    if any(value == "auto" or (isinstance(value, list) and "auto" in value) for value in params.values()):
        if kind not in ("adam", "adamw"):
            raise draft.error(_PARAMS, f"{AUTO} Write the numbers, and convert again.")
        text = "Let the Trainer build the optimizer, or pass one to wrap(), or write the numbers and convert"
        draft.note(Kind.LOST, "optimizer", f"{AUTO} {text} again.")
        return
    if kind == "lamb":
        draft.carry("lars", True, TYPE)
        draft.note(
            Kind.LOST,
            TYPE,
            "`lars` over Adam is LAMB as published. DeepSpeed's also holds the trust ratio between min_coeff "
            "and max_coeff (0.01 and 10), and corrects the bias after the ratio. So the two runs differ.",
        )
    if kind == "muon":
        return _muon(draft, params)
    name = _name(draft, kind)
    for option in OPTIMIZER_OPTIONS[name]:
        key = f"{_PARAMS}.{option}"
        if option != DECAY and draft.gives(key):
            draft.carry(f"optimizer.{option}", params[option], key)
    _decay(draft, name, default_decay)
    for option in ("torch_adam", "foreach", "fused"):
        draft.note_if_given(Kind.NEEDLESS, f"{_PARAMS}.{option}", "distopt picks the kernel.")
    key = f"{_PARAMS}.bias_correction"
    if not draft.get(key, as_switch, True):
        raise draft.error(
            key, f"only distopt.optim.FusedAdam and distopt.optim.LAMB have this option. {_YOUR_OWN}"
        )
    draft.note_if_given(Kind.NEEDLESS, key, "Adam corrects the bias here too.")
    if not draft.get(key := f"{_PARAMS}.fp32_optimizer_states", as_switch, True):
        raise draft.error(key, "this is not converted. Remove it, and set `precision.state` in the result.")
    draft.note_if_given(Kind.NEEDLESS, key, "With master weights, the state is fp32.")


def _muon(draft: Draft, params: dict[str, Any]) -> None:
    """The defaults are those of DeepSpeed's MuonWithAuxAdam."""
    draft.carry("optimizer.name", "muon", TYPE)
    mode = f"{_PARAMS}.adam_w_mode"
    draft.carry("optimizer.rest.name", "adamw" if draft.get(mode, as_switch, True) else "adam", TYPE, mode)
    for target, keys, default in (
        ("lr", ("muon_lr", "lr"), 0.02),
        ("momentum", ("momentum",), 0.95),
        (DECAY, (DECAY,), 0),
        ("rest.lr", ("adam_lr", "lr"), 3e-4),
        ("rest.betas", ("betas",), [0.9, 0.95]),
        ("rest.eps", ("eps",), 1e-10),
        (f"rest.{DECAY}", (DECAY,), 0),
    ):
        key = next((key for key in keys if draft.gives(f"{_PARAMS}.{key}")), None)
        draft.carry(
            f"optimizer.{target}",
            default if key is None else params[key],
            f"{_PARAMS}.{key or keys[0]}",
            TYPE,
        )
    if all(draft.gives(f"{_PARAMS}.{key}") for key in ("muon_lr", "adam_lr")):
        draft.note_if_given(Kind.NEEDLESS, f"{_PARAMS}.lr", "muon_lr and adam_lr take its place.")
    for option in ("ns_method", "torch_adam"):
        draft.note_if_given(Kind.NEEDLESS, f"{_PARAMS}.{option}", "distopt picks the fastest way.")
    if draft.get(key := f"{_PARAMS}.per_head_muon", as_switch, False):
        draft.note(
            Kind.LOST, key, "Put the attention's projections into `optimizer.groups`, each with its `split`."
        )
    draft.note(
        Kind.ASSUMED,
        TYPE,
        "DeepSpeed gives Muon each matrix without `embed` or `lm_head` in its name. distopt leaves out all "
        "embeddings and a known output head, and filters unless you set `flatten`. The plan lists who takes "
        "what.",
    )


def _name(draft: Draft, kind: str) -> str:
    mode = f"{_PARAMS}.adam_w_mode"
    if kind != "adam":
        name = "adam" if kind == "lamb" else kind
        draft.carry("optimizer.name", name, TYPE)
        if kind == "adamw":
            draft.note_if_given(Kind.NEEDLESS, mode, "DeepSpeed's AdamW ignores this.")
        return name
    decoupled = draft.get(mode, as_switch, True)
    if not draft.gives(mode):
        draft.note(Kind.ASSUMED, mode, "DeepSpeed's Adam is then AdamW: its weight decay is decoupled.")
    name = "adamw" if decoupled else "adam"
    draft.carry("optimizer.name", name, TYPE, mode)
    return name


def _decay(draft: Draft, name: str, default: float | None) -> None:
    target, inner = "optimizer.weight_decay", f"{_PARAMS}.{DECAY}"
    keys = (inner,) if default is None else (inner, DECAY)
    given = {key: draft.get(key, as_number, 0.0) for key in keys if draft.gives(key)}
    if len(set(given.values())) > 1:
        raise draft.error(DECAY, f"{given[DECAY]} is not the {given[inner]} of {inner}. Keep one of the two.")
    if given:
        draft.carry(target, max(given.values()), *given)
    elif default is not None:
        draft.carry(target, default, DECAY)
    elif name == "adamw":
        # DeepSpeed's own class does not decay by default. torch's AdamW does.
        draft.carry(target, 0.01 if draft.get(f"{_PARAMS}.torch_adam", as_switch, False) else 0, inner)

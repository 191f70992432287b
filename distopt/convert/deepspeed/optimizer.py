"""The `optimizer` block of a DeepSpeed config, and the weight decay that some trainers keep beside it."""

from typing import Any

from distopt.convert import blocks
from distopt.convert.deepspeed.auto import AUTO
from distopt.convert.draft import Draft, Kind, as_mapping, as_name
from distopt.fields.values import as_number, as_switch
from distopt.strategy.schema import OPTIMIZER_OPTIONS

TYPE, DECAY = "optimizer.type", "weight_decay"
_PARAMS = "optimizer.params"
_ONE_BIT = ("onebitadam", "zerooneadam", "onebitlamb")
# gpt-neox's names for DeepSpeed's Adam on the host, and for torch's Adam.
_ON_THE_HOST = {"cpu_adam": "adamw", "cpu_torch_adam": "adam"}


def translate(draft: Draft, default_decay: float | None = None) -> None:
    """`default_decay` is that of a trainer which builds the optimizer itself."""
    kind = draft.get(TYPE, as_name, "")
    if kind not in ("lamb", *OPTIMIZER_OPTIONS, *_ON_THE_HOST) and not blocks.is_8bit_adam(kind):
        text = "Build the optimizer, and pass it to wrap()."
        if kind:
            text = f"A strategy builds only Adam, AdamW, Adagrad, SGD, LAMB and Muon. {text}"
        return _leave_out(draft, Kind.LOST if kind else Kind.SCRIPT, text)
    if kind == "lamb":
        draft.carry("lars", True, TYPE)
        draft.note(
            Kind.LOST,
            TYPE,
            "`lars` over Adam is LAMB as published. DeepSpeed's also holds the trust ratio between min_coeff "
            "and max_coeff (0.01 and 10), and corrects the bias after the ratio. So the two runs differ.",
        )
    if blocks.is_8bit_adam(kind):
        blocks.store_8_bits(draft, TYPE)
    params: dict[str, Any] = draft.get(_PARAMS, as_mapping, {})
    if any(value == "auto" or (isinstance(value, list) and "auto" in value) for value in params.values()):
        text = "Let the Trainer build the optimizer, or pass one to wrap(), or write the numbers and convert"
        return _leave_out(draft, Kind.LOST, f"{AUTO} {text} again.")
    if kind == "muon":
        return _muon(draft, params)
    name = _name(draft, kind)
    for option in OPTIMIZER_OPTIONS[name]:
        key = f"{_PARAMS}.{option}"
        if option == DECAY:
            continue
        draft.expect(key)
        if draft.gives(key):
            draft.carry(f"optimizer.{option}", params[option], key)
    _decay(draft, kind, name, default_decay)
    for option in ("torch_adam", "foreach", "fused"):
        draft.note_if_given(Kind.NEEDLESS, f"{_PARAMS}.{option}", "distopt picks the kernel.")
    key = f"{_PARAMS}.bias_correction"
    if draft.get(key, as_switch, True):
        draft.note_if_given(Kind.NEEDLESS, key, "Adam corrects the bias here too.")
    else:
        draft.note(
            Kind.LOST,
            key,
            f"Pass distopt.optim.{'LAMB' if kind == 'lamb' else 'FusedAdam'} with bias_correction=False to "
            f"wrap(), in place of `optimizer`{' and `lars`' if kind == 'lamb' else ''}.",
        )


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


def note_compression(draft: Draft) -> None:
    if draft.get(TYPE, as_name, "") in _ONE_BIT:
        blocks.point_to_compress(draft, TYPE, "gradients", "This optimizer sends 1 bit a number.")


def _leave_out(draft: Draft, kind: Kind, text: str) -> None:
    draft.note(kind, "optimizer", text)
    draft.note_if_given(kind, DECAY, text)


def _name(draft: Draft, kind: str) -> str:
    mode = f"{_PARAMS}.adam_w_mode"
    if kind != "adam":
        # bitsandbytes decouples the decay in its Adam too.
        name = "adamw" if blocks.is_8bit_adam(kind) else {"lamb": "adam", **_ON_THE_HOST}.get(kind, kind)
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


def _decay(draft: Draft, kind: str, name: str, default: float | None) -> None:
    target, inner = "optimizer.weight_decay", f"{_PARAMS}.{DECAY}"
    given = {key: draft.get(key, as_number, 0.0) for key in (inner, DECAY) if draft.gives(key)}
    if len(set(given.values())) > 1:
        raise draft.error(DECAY, f"{given[DECAY]} is not the {given[inner]} of {inner}. Keep one of the two.")
    if given:
        draft.carry(target, max(given.values()), *given)
        if default is None and inner not in given:
            text = "DeepSpeed does not read this key, so your trainer is taken to hand it to the optimizer."
            draft.note(Kind.ASSUMED, DECAY, text)
        return
    key = inner if default is None else DECAY
    draft.expect(key)
    if default is not None:
        draft.carry(target, default, key)
    elif name == "adamw":
        # DeepSpeed's own class does not decay by default. torch's and bitsandbytes' AdamW do.
        of_bitsandbytes = blocks.is_8bit_adam(kind) and "adamw" in kind
        decays = of_bitsandbytes or draft.get(f"{_PARAMS}.torch_adam", as_switch, False)
        draft.carry(target, 0.01 if decays else 0, key)

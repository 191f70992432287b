"""The arguments that Hugging Face's Trainer and PaddleNLP's have in common, with the same defaults."""

from distopt.convert import blocks
from distopt.convert.draft import Draft, Kind, as_name, one_of
from distopt.fields.values import as_number, show

_ADAM = ("optim", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")
_ADAMW = ("adamw", "adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
_IN_8_BITS = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit")
_NAMES = dict.fromkeys((*_ADAMW, *_IN_8_BITS, "adamw_16bit_moment"), "adamw")
_NAMES |= {"sgd": "sgd", "adagrad": "adagrad"}
as_flag = one_of({True: True, False: False, "1": True, "0": False})

REMARKS = {
    (Kind.SCRIPT, blocks.SCHEDULE): "lr_scheduler_* warmup_* min_learning_rate min_lr decay_steps lr_end",
    (Kind.NEEDLESS, "Only AdamW takes this."): "adam_beta1 adam_beta2 adam_epsilon",
    (Kind.SCRIPT, blocks.MICRO_BATCH): "per_device_train_batch_size",
    (
        Kind.SCRIPT,
        blocks.RECOMPUTE,
    ): "recompute recompute_* gradient_checkpointing* activation_checkpointing*",
    (Kind.SCRIPT, blocks.OUTSIDE): (
        "*_name_or_path *_dir *_path do_* eval_* evaluation_strategy per_device_eval_batch_size save_* "
        "logging_* *_length max_seq_len max_steps num_train_epochs seed device dataloader_* *_dataloader "
        "disable_tqdm *best_model* use_flash_attention use_fused_* fuse_attention_* lora lora_* zero_padding "
        "continue_training unified_checkpoint* report_to run_name hub_* push_to_hub bnb_4bit_* "
        "resume_from_checkpoint remove_unused_columns dataset*"
    ),
    (Kind.SCRIPT, "Load the model in this type, unless another note says to cast it."): "dtype torch_dtype",
}


def optimizer(draft: Draft, trainer: str) -> None:
    kind = draft.get("optim", as_name, "adamw")
    if kind not in _NAMES:
        raise draft.error(
            "optim",
            f"a strategy cannot build {show(kind)}. Convert the file without this key, remove `optimizer` "
            "from the result, and pass your own to wrap().",
        )
    if not any(map(draft.gives, _ADAM)):
        text = f"Pass an optimizer to wrap(). {trainer}'s is AdamW with lr=5e-5 and weight_decay=0."
        draft.note(Kind.SCRIPT, "optim", text)
        return
    draft.carry("optimizer.name", _NAMES[kind], "optim")
    draft.copy("optimizer.lr", "learning_rate", as_number, 5e-5)
    for key in ("optim", "learning_rate"):
        if not draft.gives(key):
            text = f"{trainer}'s own default applies. A script that builds on it may have another."
            draft.note(Kind.ASSUMED, key, text)
    if _NAMES[kind] == "adamw":
        betas = [draft.get("adam_beta1", as_number, 0.9), draft.get("adam_beta2", as_number, 0.999)]
        draft.carry("optimizer.betas", betas, "adam_beta1", "adam_beta2")
        draft.copy("optimizer.eps", "adam_epsilon", as_number, 1e-8)
    if draft.copy("optimizer.weight_decay", "weight_decay", as_number, 0.0):
        blocks.spare_biases_and_norms(draft, "weight_decay", trainer)
    if kind == "adamw_16bit_moment":
        draft.carry("precision.state", "bf16", "optim")
    elif kind in _IN_8_BITS:
        blocks.store_8_bits(draft, "optim")


def gradients(draft: Draft) -> None:
    blocks.accumulate(draft, "gradient_accumulation_steps")
    key = "max_grad_norm"
    default = 1.0 if draft.node(key) is None else 0.0  # `null` switches clipping off.
    limit = draft.get(key, as_number, default)
    draft.carry_if(limit > 0, "clip.max_norm", limit, key)


def dtypes(draft: Draft) -> list[str]:
    """The 16-bit type that is switched on, if any."""
    on = [dtype for dtype in ("fp16", "bf16") if draft.get(dtype, as_flag, False)]
    if len(on) > 1:
        raise draft.error("bf16", "fp16 is true as well. Keep one of the two.")
    draft.note_off(*(dtype for dtype in ("fp16", "bf16") if dtype not in on))
    return on

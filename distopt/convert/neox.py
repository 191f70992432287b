"""gpt-neox's files, which have DeepSpeed's keys among those of the model, the data and the loop."""

from typing import Any

from distopt.convert import blocks, deepspeed
from distopt.convert.deepspeed import optimizer
from distopt.convert.draft import Draft, Kind, as_mapping, as_name
from distopt.fields.values import as_switch

NAME = "gpt-neox config"
MARKS = "num_layers or train_iters, beside a key of DeepSpeed's"

_SIGNS = ("num_layers", "pipe_parallel_size", "train_iters", "lr_decay_style", "use_bnb_optimizer")
_DEGREES = ("pipe_parallel_size", "model_parallel_size", "context_parallel_size")
_EXTRA = "deepspeed_extra_args"
_DEFAULT_DECAY = 0.1

REMARKS = deepspeed.REMARKS | {
    (Kind.SCRIPT, blocks.SCHEDULE): "lr_decay_style lr_decay_iters min_lr warmup *_lr_scheduler",
    (Kind.SCRIPT, "gpt-neox recomputes activations. " + blocks.RECOMPUTE): (
        "checkpoint_activations checkpoint_num_layers partition_activations synchronize_each_layer"
    ),
    (Kind.SCRIPT, blocks.OUTSIDE): (
        "num_layers num_*_heads *_size seq_length max_position_embeddings norm *norm_epsilon pos_emb "
        "rotary_* no_weight_tying gpt_j_* activation attention_config output_layer_* init_method* *_dropout "
        "*_fusion use_bias_in_* data_* *_data_* split *_file tokenizer_type num_workers seed train_iters "
        "eval_* save save_* load finetune checkpoint_factor extra_save_iters keep_last_n_checkpoints log_* "
        "*wandb* tensorboard_dir distributed_backend hostfile launcher"
    ),
    (Kind.NEEDLESS, "gpt-neox replaces this with gradient_accumulation_steps."): "gas",
    (Kind.NEEDLESS, "`enabled` decides this."): "fp16.fp16",
}


def recognises(config: dict[str, Any]) -> bool:
    config = {key.replace("-", "_"): value for key, value in config.items()}
    return deepspeed.recognises(config) and any(key in _SIGNS for key in config)


def translate(draft: Draft) -> None:
    _spellings(draft)
    _optimizer(draft)
    deepspeed.translate_engine(draft, "precision", deepspeed.CLIPS_BY_DEFAULT, degrees=_DEGREES)


def _spellings(draft: Draft) -> None:
    """A hyphen in a key at the top counts as an underscore, and one block has more keys for DeepSpeed."""
    for written in draft.source.value:
        key = written.replace("-", "_")
        if key != written and "." not in key:
            if draft.node(key) is not None:
                raise draft.error(written, f"this is given as {draft.written(key)} too. Keep one of the two.")
            draft.alias(key, written)
    for key in draft.get(_EXTRA, as_mapping, dict[str, Any]()):
        if "." not in key and draft.node(key) is None:
            draft.alias(key, f"{draft.written(_EXTRA)}.{key}")


def _optimizer(draft: Draft) -> None:
    optimizer.translate(draft, _DEFAULT_DECAY)
    for key, inner in {"optimizer_type": optimizer.TYPE, "lr": "optimizer.params.lr"}.items():
        if draft.gives(inner):
            draft.note_if_given(Kind.NEEDLESS, key, f"gpt-neox replaces this with {inner}.")
        elif not draft.has("optimizer"):
            text = (
                "gpt-neox replaces this with the value in its `optimizer` block, or with that block's "
                "default. Set it on the optimizer that you pass to wrap()."
            )
            draft.note_if_given(Kind.SCRIPT, key, text)
    key = "use_bnb_optimizer"
    if not draft.get(key, as_switch, False):
        draft.note_off(key)
    elif draft.get(optimizer.TYPE, as_name, "adam") == "adam":
        blocks.store_8_bits(draft, key)
    else:
        draft.note(Kind.NEEDLESS, key, "gpt-neox uses this only with the type Adam.")
    decay = draft.strategy.plain().get("optimizer", {}).get("weight_decay")
    if decay and not draft.origins["optimizer", "weight_decay"]:
        text = f"gpt-neox then decays by {_DEFAULT_DECAY}. Its early versions took 0.01."
        draft.note(Kind.ASSUMED, optimizer.DECAY, text)
    if decay:
        blocks.spare_biases_and_norms(draft, optimizer.DECAY, "gpt-neox")

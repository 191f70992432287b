# yaml-language-server: $schema=strategy.schema.json
# Fine-tuning a pretrained model whose weights are bf16, as launch/finetune_distilgpt2.py does.
accumulate:
  steps: 2                # Call step() after every micro-batch; the second applies their mean.
precision:
  master_weights: true    # The update runs on fp32 copies, so that small steps are not rounded away.
clip:
  max_norm: 1.0           # The exact global norm, although no rank holds the whole gradient.
sharded:
  stage: 2                # Each rank holds its part of the state, the fp32 copies and the gradient.

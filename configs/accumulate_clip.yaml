# yaml-language-server: $schema=strategy.schema.json
# A large batch from small ones, with clipping. Call step() after every micro-batch, and move a
# scheduler only when optimizer.last_step.applied is true.
accumulate:
  steps: 4          # Every fourth step() applies the mean.
clip:
  max_norm: 1.0     # The global norm of that mean, over all shards.
sharded:
  stage: 2
overlap:
  into: forward     # Clipping needs all gradients first, so the update runs behind the next forward pass.

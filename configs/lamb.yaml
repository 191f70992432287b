# yaml-language-server: $schema=strategy.schema.json
# LAMB, for transformers at large batch sizes: the trust ratio of lars, over Adam.
# This file builds the optimizer as well: call distopt.wrap(model, strategy=...) without one.
optimizer:
  name: adamw
  lr: 1e-2
  betas: [0.9, 0.999]
  eps: 1e-6
  weight_decay: 0.01
lars:
  exclude: [{ndim: 1}]    # Biases and normalisation weights: no decay and no trust ratio.
sharded:
  stage: 2
overlap: true

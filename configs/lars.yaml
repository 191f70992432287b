# yaml-language-server: $schema=strategy.schema.json
# LARS, for convolutional networks at large batch sizes.
# This file builds the optimizer as well: call distopt.wrap(model, strategy=...) without one.
optimizer:
  name: sgd
  lr: 2.0                 # Far above plain SGD's, since the trust ratio scales it down.
  momentum: 0.9
  weight_decay: 1e-4
  groups:
    - match: {ndim: 1}    # Excluded below, so these need an ordinary learning rate.
      lr: 0.05
lars:
  coeff: 0.005            # A tensor moves by about lr * coeff of its own norm, before momentum.
  exclude: [{ndim: 1}]    # Biases and normalisation weights: no decay and no trust ratio.
sharded:
  stage: 2                # The ratios stay exact when a tensor is split between ranks.

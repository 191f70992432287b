# yaml-language-server: $schema=strategy.schema.json
# `fast`, with Muon for the hidden matrices and AdamW for the rest. Call wrap(model, strategy="muon").
optimizer:
  name: muon
  adjust_lr_fn: match_rms_adamw  # Steps of AdamW's size, so that one learning rate serves both.
  rest: {name: adamw}            # Embeddings, the output head, biases and gains.
sharded:
  stage: 2
overlap:
  into: auto

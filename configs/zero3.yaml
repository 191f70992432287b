# yaml-language-server: $schema=strategy.schema.json
# For a model whose weights do not fit on one device. Its parameters become DTensors, as under FSDP2.
sharded:
  stage: 3      # Each rank holds its part of the weights, of the gradients and of the optimizer's state.

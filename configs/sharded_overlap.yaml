# yaml-language-server: $schema=strategy.schema.json
# Start here if the loop is just backward, step and zero_grad.
sharded:
  stage: 2          # Shard the state and the gradients. Reading .grad then raises an error.
overlap:
  into: backward    # Update each bucket as soon as it is reduced. Use forward to combine this with clip.

# yaml-language-server: $schema=strategy.schema.json
# For slow links: each rank trains on its own, and the weights are averaged now and then.
# Unlike sharding and overlap, this changes the result.
local_sgd:
  steps: 8          # Average after every eighth update.
  begin_step: 100   # Until then, average the gradients as usual, while the weights still move fast.

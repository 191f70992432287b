# yaml-language-server: $schema=strategy.schema.json
# Each rank holds the optimizer state for its own part of the weights, and updates that part (ZeRO stage 1).
# .grad is still the whole average, so code that reads or edits it before step() keeps working.
# That costs 1.5 times the traffic of plain data parallel; stage 2 does not.
sharded:
  stage: 1

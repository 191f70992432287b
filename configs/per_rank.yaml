# yaml-language-server: $schema=strategy.schema.json
# Ranks of unequal memory or speed. The result is the same as without the overrides.
# To see what each rank runs: distopt explain configs/per_rank.yaml --world-size 4
sharded:
  stage: 2
overlap: true

# Merged over the above, in this order. Selectors: 3, "2-5", "0,2", last, "local:0", "node:1".
ranks:
  0:
    sharded: {share: 0.5}   # It also logs and evaluates, so it holds half as much state as each other rank.
  last:
    overlap: false          # It updates in step() instead of during backward.

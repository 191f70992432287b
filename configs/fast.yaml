# yaml-language-server: $schema=strategy.schema.json
# Start here. The loop stays as it is, with torch's own clipping, GradScaler and accumulation by hand.
sharded:
  stage: 2      # Each rank holds its part of the optimizer's state and of the gradients (ZeRO stage 2).
overlap:
  into: auto    # Finish the update behind the next forward pass, on hardware where that saves time.

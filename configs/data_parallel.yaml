# yaml-language-server: $schema=strategy.schema.json
# Plain data parallel training, the same as giving no strategy: gradients are averaged during backward,
# every rank runs the whole update, and .grad holds what DistributedDataParallel would leave there.
# These are the defaults of the general keys.
kernel: auto
transport: auto
bucket_mb: auto
timeout_s: 600

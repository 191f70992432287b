# yaml-language-server: $schema=strategy.schema.json
# For a model whose weights are bf16. For fp16, add loss_scale: dynamic under precision, and call
# optimizer.backward(loss) in place of loss.backward(). Then also raise the patience to 20, since the
# updates that are skipped while the scale comes down count too.
precision:
  master_weights: true    # The update runs on fp32 copies, so that small steps are not rounded away.
skip_nonfinite:
  patience: 10            # All ranks skip an update with an inf or a NaN; ten in a row raise an error.
sharded:
  stage: 2                # The fp32 copies are sharded along with the state.

"""The model that the benchmarks share."""

from distopt.demo import model

VOCABULARY = 8192
CONTEXT = 256


class GPT(model.GPT):
    """8 layers of width 512 and an untied head. Maps token ids [batch, <= 256] to logits."""

    def __init__(self) -> None:
        super().__init__(VOCABULARY, context=CONTEXT, width=512, layers=8, heads=8)

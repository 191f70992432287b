"""English text that every Python has: the language reference behind `help()`."""

import re
from pydoc_data.topics import topics

import torch
from torch import Tensor


class Corpus:
    """The text as one token per character, with every twentieth paragraph held out."""

    def __init__(self) -> None:
        # Topics repeat each other's paragraphs, which would leak into the held-out part.
        paragraphs = dict.fromkeys(
            " ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")
        )
        prose = [
            paragraph.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").encode("ascii", "ignore").decode() + " "
            for paragraph in paragraphs
            if re.fullmatch(r"[A-Z].{40,}[.:]", paragraph)
        ]
        self.alphabet = sorted(set("".join(prose)))
        self.train = self.encode("".join(text for index, text in enumerate(prose) if index % 20))
        self.held_out = self.encode("".join(prose[::20]))

    def encode(self, text: str) -> Tensor:
        token_of = {character: token for token, character in enumerate(self.alphabet)}
        return torch.tensor([token_of[character] for character in text])

    def decode(self, tokens: Tensor) -> str:
        return "".join(self.alphabet[token] for token in tokens.tolist())

    def batch(self, size: int, context: int, generator: torch.Generator) -> Tensor:
        """Random passages of the training text, each one token longer than `context`."""
        passages = self.train.unfold(0, context + 1, 1)
        return passages[torch.randint(len(passages), (size,), generator=generator)]

    def held_out_batch(self, context: int) -> Tensor:
        return self.held_out.unfold(0, context + 1, context)

"""A plain GPT: learned positions, pre-norm blocks and an untied head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class GPT(nn.Module):
    """Maps tokens of shape (batch, length <= context) to the logits of each next token."""

    def __init__(
        self, vocabulary: int, context: int = 64, width: int = 96, layers: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        # At torch's default scale of 1, the embeddings would drown what the blocks add.
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))

    @torch.no_grad()
    def generate(self, prompt: Tensor, length: int, temperature: float = 0.6) -> Tensor:
        """The one-dimensional `prompt`, followed by `length` sampled tokens."""
        for _ in range(length):
            logits = self(prompt[None, -self.context :])[0, -1].float()
            prompt = torch.cat([prompt, torch.multinomial((logits / temperature).softmax(0), 1)])
        return prompt


def next_token_loss(model: nn.Module, batch: Tensor) -> Tensor:
    """The mean cross-entropy of each token of `batch` given those before it. `model` may be under DDP."""
    logits = model(batch[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

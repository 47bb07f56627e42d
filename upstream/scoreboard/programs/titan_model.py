"""Llama 3.1, with the operations that torchtitan's model had when its table was made."""

import torch
from torch import nn
from torch.nn import functional as F

WORDS, HEAD, KEY_HEADS = 128_256, 128, 8
# Width, feed-forward width and layers.
SIZES = {"8B": (4096, 14_336, 32), "70B": (8192, 28_672, 80), "405B": (16_384, 53_248, 126)}


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden):
        wide = hidden.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(hidden) * self.weight


def rotate(heads, angles):
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles[:, None]).flatten(3).type_as(heads)


def repeat(heads, times):
    return heads[:, :, :, None].expand(-1, -1, -1, times, -1).flatten(2, 3)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, size, bias=False) for size in (width, KEY_HEADS * HEAD, KEY_HEADS * HEAD, width)
        )
        self.sharing = width // HEAD // KEY_HEADS

    def forward(self, hidden, angles):
        query, key, value = [
            one(hidden).unflatten(-1, (-1, HEAD)) for one in (self.query, self.key, self.value)
        ]
        query, key = rotate(query, angles), rotate(key, angles)
        key, value = repeat(key, self.sharing), repeat(value, self.sharing)
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_causal=True
        )
        return self.out(attended.transpose(1, 2).contiguous().flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        self.up = nn.Linear(width, inner, bias=False)

    def forward(self, hidden):
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.attention, self.mlp = Attention(width), FeedForward(width, inner)
        self.before_attention, self.before_mlp = Norm(width), Norm(width)

    def forward(self, hidden, angles):
        hidden = hidden + self.attention(self.before_attention(hidden), angles)
        return hidden + self.mlp(self.before_mlp(hidden))


class Stage(nn.Module):
    """Some of the layers. The first stage has the embedding, and the last has the head."""

    def __init__(self, size, layers, positions, first=True, last=True):
        super().__init__()
        width, inner, _ = SIZES[size]
        self.embedding = nn.Embedding(WORDS, width) if first else None
        self.register_buffer("angles", torch.empty(positions, HEAD // 2, dtype=torch.complex64))
        self.blocks = nn.ModuleList(Block(width, inner) for _ in range(layers))
        self.norm, self.head = (Norm(width), nn.Linear(width, WORDS, bias=False)) if last else (None, None)

    def forward(self, inputs):
        hidden = self.embedding(inputs) if self.embedding else inputs
        for block in self.blocks:
            hidden = block(hidden, self.angles)
        return self.head(self.norm(hidden)) if self.head else hidden

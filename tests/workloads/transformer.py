"""A small transformer under AdamW, in the variants whose peaks the tests explain."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, LAYERS, HEADS, BATCH, POSITIONS = 256, 64, 3, 4, 8, 64


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        inner = F.gelu(self.up(hidden))
        return self.down(inner)


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = (
            nn.Linear(base.in_features, 4, bias=False),
            nn.Linear(4, base.out_features, bias=False),
        )

    def forward(self, hidden):
        return self.base(hidden) + self.b(self.a(hidden))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), Mlp()

    def forward(self, hidden):
        heads = self.qkv(self.first_norm(hidden)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.second_norm(hidden))


class Transformer(nn.Module):
    def __init__(self, *, is_checkpointed=False):
        super().__init__()
        self.is_checkpointed = is_checkpointed
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.is_checkpointed else block(hidden)
        return self.head(hidden)


def training(device, variant="plain"):
    """Return the model, its optimizer and a step. Gradients stay until the next forward pass is done."""
    model = Transformer(is_checkpointed=variant == "checkpointing")
    if variant == "lora":
        for block in model.requires_grad_(False).blocks:
            block.qkv = Lora(block.qkv)
    model.to(device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    tokens = torch.randint(VOCABULARY, (BATCH, POSITIONS), device=device)

    def step():
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=variant == "autocast"):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return model, optimizer, step


def train(device):
    return training(device)[2]


if __name__ == "__main__":
    step = train("cuda" if torch.cuda.is_available() else "cpu")
    for _ in range(8):
        step()

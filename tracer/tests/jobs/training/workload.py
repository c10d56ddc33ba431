"""What the jobs share: their options, a small GPT, and random tokens that take a while to load.

The simulated GPU computes nothing, so no control flow here depends on a tensor's value.
"""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, SEQUENCE, HEAD_WIDTH = 1024, 512, 64


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--steps", type=int, default=45)
    add("--batch", type=int, default=2, help="sequences; the device's time follows it")
    add("--width", type=int, default=768)
    add("--layers", type=int, default=2)
    add("--load-ms", type=float, default=0, help="how long a training batch takes to make")
    add("--load-by", choices=["computing", "sleeping"], default="computing")
    add("--workers", type=int, default=0)
    add("--log-every", type=int, default=0, help="steps between reads of the loss")
    add("--evaluate-every", type=int, default=0)
    add("--evaluation-batches", type=int, default=32)
    add("--save-every", type=int, default=0)
    torch.set_num_threads(1)
    return parser


def is_due(step, every):
    return every > 0 and step % every == 0


def compute(milliseconds):
    """Ends by the clock, so that it lasts as long on any CPU."""
    until = time.monotonic() + milliseconds / 1e3
    while time.monotonic() < until:
        sum(range(200))


def prepare(options):
    """Takes as long as one training batch does."""
    if options.load_by == "sleeping":
        time.sleep(options.load_ms / 1e3)
    else:
        compute(options.load_ms)


class Tokens(torch.utils.data.Dataset):
    def __init__(self, options, batches, is_slow):
        self.options, self.length, self.is_slow = options, batches * options.batch, is_slow
        self.rows = list(torch.randint(VOCABULARY, (64, SEQUENCE)))

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        if self.is_slow:
            prepare(self.options)
        return [self.rows[index % len(self.rows)] for index in indices]


def training_tokens(options):
    """More than the steps take, as in most runs of a language model."""
    return Tokens(options, 2 * options.steps, is_slow=True)


def training_loader(options):
    tokens = training_tokens(options)
    return torch.utils.data.DataLoader(tokens, options.batch, num_workers=options.workers, pin_memory=True)


def evaluation_loader(options):
    tokens = Tokens(options, options.evaluation_batches, is_slow=False)
    return torch.utils.data.DataLoader(tokens, options.batch, pin_memory=True)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """Gives the loss of predicting each next token."""

    def __init__(self, options):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, options.width)
        self.blocks = nn.Sequential(*(Block(options.width) for _ in range(options.layers)))
        self.head = nn.Linear(options.width, VOCABULARY, bias=False)

    def forward(self, tokens):
        # A captured graph must not use weights that were cast outside it.
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            logits = self.head(self.blocks(self.embedding(tokens)))
            return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    total = sum(model(tokens.to("cuda", non_blocking=True)) for tokens in batches)
    model.train()
    return total

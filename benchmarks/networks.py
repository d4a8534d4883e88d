"""Whole models that hold few idioms or none, where fusepass must cost nothing."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width, heads, is_causal):
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.is_causal:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = Attention(width, 4, is_causal=True)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        x = x + self.attention(normalised(x))
        gate, up = self.up(normalised(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def normalised(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Decoder(nn.Module):
    """In the manner of Llama, with its loss."""

    def __init__(self, width, words, layers):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))

    def forward(self, tokens):
        logits = self.head(normalised(self.blocks(self.embedding(tokens))))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def convolutional():
    def stage(before, after):
        return nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.SiLU()

    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10), nn.LogSoftmax(-1)
    return nn.Sequential(*stage(3, 32), *stage(32, 64), *stage(64, 128), *pooled)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before

        def normed(inputs, size, stride):
            conv = nn.Conv2d(inputs, after, size, stride, size // 2, bias=False)
            return conv, nn.BatchNorm2d(after)

        self.body = nn.Sequential(*normed(before, 3, stride), nn.ReLU(True), *normed(after, 3, 1))
        self.shortcut = nn.Sequential(*normed(before, 1, stride) if stride > 1 else ())

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def resnet18():
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(True)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Residual, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1), *blocks, *head)


@dataclass(frozen=True)
class Network:
    model: nn.Module
    batch: torch.Tensor
    train: bool = True

    def step(self, backend):
        compiled = torch.compile(self.model.train(self.train), backend=backend)
        parameters = list(self.model.parameters())

        def run():
            with torch.set_grad_enabled(self.train):
                output = compiled(self.batch)
            return (
                torch.autograd.grad(output.square().mean(), parameters) if self.train else [output]
            )

        return run


def networks(device="cpu"):
    torch.manual_seed(0)
    sequences = torch.randn(4, 256, 256)
    cases = {
        "hand-written attention, inference": (Attention(256, 4, False), sequences, False),
        "hand-written attention": (Attention(256, 4, False), sequences, True),
        "two-layer decoder": (Decoder(256, 8192, 2), torch.randint(8192, (4, 128)), True),
        "convolutional network": (convolutional(), torch.randn(32, 3, 64, 64), True),
    }
    return {
        name: Network(m.to(device), x.to(device), train) for name, (m, x, train) in cases.items()
    }

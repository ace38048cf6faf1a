"""A language model in one file. Its blocks hand on two tensors, and take entries of the batch by name.

shardtrain model=custom model._target_=two_streams.TwoStreams +model.vocab_size=512 parallel.pp=2
"""

import torch
from torch import nn

from shardtrain import Plan


class Embed(nn.Module):
    def __init__(self, vocab_size, width):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)

    def forward(self, input_ids):
        x = self.tokens(input_ids)
        return x, x[..., : x.size(-1) // 2].tanh()


class Block(nn.Module):
    """Adds to `memory` a mean of the document's earlier tokens, in which recent ones weigh more."""

    def __init__(self, width):
        super().__init__()
        self.write = nn.Linear(width, width // 2)
        self.up, self.down = nn.Linear(width // 2, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x, memory, token_positions, document_ids):
        age = token_positions[:, :, None] - token_positions[:, None, :]
        visible = (age >= 0) & (document_ids[:, :, None] == document_ids[:, None, :])
        weights = torch.where(visible, -0.5 * age, -torch.inf).softmax(-1).to(x.dtype)
        memory = memory + weights @ self.write(x)
        return x + self.down(self.up(memory).relu()), memory


class Head(nn.Module):
    def __init__(self, width, vocab_size):
        super().__init__()
        self.output = nn.Linear(width, vocab_size)

    def forward(self, x, memory):
        return self.output(x)


class TwoStreams(nn.Module):
    def __init__(self, vocab_size, width=64, depth=4):
        super().__init__()
        self.embed = Embed(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = Head(width, vocab_size)

    def forward(self, input_ids, token_positions, document_ids):
        streams = self.embed(input_ids)
        for block in self.blocks:
            streams = block(*streams, token_positions, document_ids)
        return self.head(*streams)

    def plan(self):
        return Plan(
            ["embed", "blocks.*", "head"], {"blocks.*.up": Plan.column(), "blocks.*.down": Plan.row()}
        )

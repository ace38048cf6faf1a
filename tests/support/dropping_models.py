"""Users' models with each kind of dropout. Their sizes equal those of batches, to mislead any guess."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from shardtrain import Plan


class Samples(torch.utils.data.Dataset):
    def __init__(self, shape):
        self.x = torch.randn(16, *shape, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "length": 1 + index * 3 % 4}


class Images(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 4, 1), nn.Dropout2d(rate), nn.Conv2d(4, 4, 1), nn.Dropout(rate, inplace=True)),
            *(nn.Flatten(2), nn.Dropout1d(rate), nn.Flatten(), nn.Linear(64, 8), nn.AlphaDropout(rate)),
        )
        self.rate = rate

    def forward(self, x, length):
        frames = F.dropout(x.flatten(0, 1), self.rate, self.training)
        return self.layers(frames.view(x.shape)).square().mean()


class Series(nn.Module):
    """torch's layers take [T, B, C] unless told otherwise."""

    def __init__(self, rate, batch_first=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, rate, batch_first=batch_first)
        self.layers, self.batch_first = nn.ModuleList([layer]), batch_first
        self.pool = nn.MultiheadAttention(4, 2, rate, batch_first=batch_first)
        self.lstm = nn.LSTM(4, 4, 2, batch_first=batch_first, dropout=rate, bidirectional=True)
        self.gru = nn.GRU(8, 4, 3, batch_first=batch_first, dropout=rate)

    def forward(self, x, length):
        x = self.layers[0](x if self.batch_first else x.transpose(0, 1))
        x = self.lstm(x + self.pool(x, x, x)[0])[0]
        return self.gru(pack_padded_sequence(x, length, self.batch_first, enforce_sorted=False))[1].mean()


class Planned(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 4), nn.Dropout(rate))
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.Dropout(rate), nn.Linear(8, 4), nn.Dropout(rate))
        self.last = _Loss(4, 4)

    def forward(self, x, length):
        return self.last(self.mlp(self.first(x)))

    def plan(self):
        return Plan(["first", "mlp", "last"], {"mlp.0": Plan.column(), "mlp.2": Plan.row()})


class _Loss(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).square().mean()


class Text(nn.Module):
    def __init__(self, rate, vocab_size):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 6), nn.Linear(6, vocab_size)
        self.layers, self.drop = nn.ModuleList([nn.TransformerEncoderLayer(6, 2, 8, rate)]), nn.Dropout(rate)

    def forward(self, input_ids):
        x = self.layers[0](self.drop(self.embed(input_ids.T))).permute(1, 2, 0)
        return self.head(F.dropout(x, self.drop.p, self.training).mT)


class Noisy(nn.Linear):
    def __init__(self, rate):
        super().__init__(4, 4)

    def forward(self, x, length):
        return (super().forward(x) + torch.randn_like(x)).square().mean()

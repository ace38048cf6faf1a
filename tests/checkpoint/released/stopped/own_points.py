import torch


class Points(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": torch.tensor([index / 8, index % 3]), "y": torch.tensor([float(index % 5)])}


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x, y):
        return (super().forward(x) - y).square().mean()

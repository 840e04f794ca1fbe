"""Small torch modules with the operations of convolutional and recurrent models."""

import torch
from torch import nn
from torch.nn import functional


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 3), nn.Conv2d(6, 8, 3)
        self.fc1, self.fc2 = nn.Linear(32, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = functional.max_pool2d(self.conv1(x).relu(), 2)
        x = functional.max_pool2d(self.conv2(x).relu(), 2)
        return self.fc2(self.fc1(x.flatten(1)).relu())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.middle = nn.Conv2d(8, 12, 3, padding=2, dilation=2)
        self.up, self.out = nn.ConvTranspose2d(12, 6, 2, 2), nn.Conv2d(26, 2, 1)

    def forward(self, x):
        skip = functional.silu(self.norm(self.down(x)))
        low = functional.leaky_relu(self.middle(functional.avg_pool2d(skip, 2)), 0.1)
        resized = functional.interpolate(low, scale_factor=2, mode="bilinear")
        return self.out(torch.cat([skip, self.up(low).tanh(), resized], 1))


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.squeeze, self.excite = nn.Conv2d(8, 6, 1), nn.Conv2d(6, 8, 1)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = functional.relu6(self.depthwise(functional.hardswish(self.norm(self.stem(x)))))
        gate = self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu())
        return self.head((x * functional.hardsigmoid(gate)).mean((2, 3)))


class Temporal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv1d(3, 8, 3), nn.InstanceNorm1d(8, affine=True)
        self.second, self.third = nn.Conv1d(8, 10, 3, dilation=2), nn.Conv1d(10, 2, 1)

    def forward(self, x):
        x = functional.elu(self.norm(self.first(functional.pad(x, (2, 0)))))
        return self.third(self.second(functional.pad(x, (4, 0))).relu())


class Volumetric(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.slope = nn.Conv3d(1, 6, 3, padding=1), nn.PReLU(6)
        self.second = nn.Conv3d(6, 4, 2)

    def forward(self, x):
        return functional.softplus(self.second(functional.max_pool3d(self.slope(self.first(x)), 2)))


class TwoTowers(nn.Module):
    """Several inputs and outputs, one of them integers."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(40, 8), nn.LayerNorm(8)
        self.fc1, self.fc2, self.head = nn.Linear(5, 12), nn.Linear(12, 8), nn.Linear(8, 3)

    def forward(self, ids, features):
        joint = self.norm(self.table(ids).mean(1)) * self.fc2(self.fc1(features).relu())
        return self.head(joint).log_softmax(-1), joint.sum(-1).sigmoid()


class Encoder(nn.Module):
    """torch's own transformer layer, which takes a fused path in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, activation="gelu")

    def forward(self, x):
        return self.layer(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.fc1, self.fc2 = nn.GRUCell(4, 6), nn.Linear(6, 10), nn.Linear(10, 2)

    def forward(self, x):
        state = x.new_zeros(len(x), 6)
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.fc2(self.fc1(state).relu())

"""Models from other fields than plain PINNs."""

import torch
from problems import Size
from torch import Tensor, nn


class WaveFunction(nn.Module):
    """Like FermiNet: features of electrons and of their pairs, and a determinant. Returns ``log |psi|``."""

    def __init__(self, electrons: int = 6, width: int = 64, pair_width: int = 16, depth: int = 3) -> None:
        super().__init__()
        singles, pairs = [4] + [width] * depth, [4] + [pair_width] * (depth - 1)
        self.single_layers = nn.ModuleList(nn.Linear(2 * singles[at] + pairs[at], width) for at in range(depth))
        self.pair_layers = nn.ModuleList(nn.Linear(size, pair_width) for size in pairs[:-1])
        self.orbitals = nn.Linear(width, electrons)

    def forward(self, r: Tensor) -> Tensor:
        eye, offsets = torch.eye(r.shape[1]), r[:, :, None] - r[:, None]
        radius = r.norm(dim=2, keepdim=True)
        distances = (offsets + eye[..., None]).norm(dim=3, keepdim=True) * (1 - eye[..., None])
        single, pair = torch.cat([r, radius], 2), torch.cat([offsets, distances], 3)
        for at, layer in enumerate(self.single_layers):
            single = layer(torch.cat([single, single.mean(1, keepdim=True).expand_as(single), pair.mean(2)], 2)).tanh()
            if at < len(self.pair_layers):
                pair = self.pair_layers[at](pair).tanh()
        return torch.linalg.slogdet((self.orbitals(single) + eye) * (-radius).exp())[1]


class DeepOnet(nn.Module):
    def __init__(self, sensors: int = 100, width: int = 64) -> None:
        super().__init__()
        self.branch, self.trunk = (Size(inputs, width, 4, 0).build(True, width)[0] for inputs in (sensors, 2))

    def forward(self, samples: Tensor, points: Tensor) -> Tensor:
        return torch.einsum("bk,bpk->bp", self.branch(samples), self.trunk(points))


class SignedDistance(nn.Sequential):
    """The network of IGR and NeuS, with their initialisation to a sphere."""

    def __init__(self, width: int = 256, depth: int = 4) -> None:
        layers = [nn.Linear(size, width) for size in [3] + [width] * (depth - 1)]
        super().__init__(*(part for layer in layers for part in (layer, nn.Softplus(beta=100))), nn.Linear(width, 1))
        for layer in layers:
            nn.init.normal_(layer.weight, 0, (2 / width) ** 0.5)
            nn.init.zeros_(layer.bias)
        nn.init.normal_(self[-1].weight, (torch.pi / width) ** 0.5, 1e-4)

"""``hessian(batch=...)`` against torch's Hessian of each structure alone."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import rows
from tests.support.models import GEOMETRIC_IMPORTS


def neighbours(positions, batch):
    is_pair = (batch[:, None] == batch) & ~torch.eye(len(batch), dtype=torch.bool)
    return is_pair.nonzero().T


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 1)).double()

    def forward(self, positions, batch, count=None):
        first, second = neighbours(positions, batch)
        pairs = self.net((positions[first] - positions[second]).norm(dim=1, keepdim=True))[:, 0]
        return positions.new_zeros(count or int(batch.max()) + 1).index_add(0, batch[first], pairs)


def alone(energy, positions, **options):
    return torch.autograd.functional.hessian(energy, positions, **options)


@pytest.mark.parametrize("batch", [[0, 0, 0, 1, 2, 2], [2, 0, 2, 0, 0, 1], [0, 0, 0, 0], [0, 0, 3, 3, 3]], ids=str)
def test_blocks_and_their_weight_gradients(batch):
    model, batch = Pairs(), torch.tensor(batch)
    x = rows(len(batch))
    got = ops.hessian(lambda x: model(x, batch, 5), x, batch=batch)
    parts = [x[batch == structure] for structure in range(5)]
    expected = [
        alone(lambda x: model(x, batch[: len(x)] * 0).sum(), part, create_graph=True)
        if len(part)
        else x.new_zeros(0, 3, 0, 3)
        for part in parts
    ]
    assert_close(got, expected)
    losses = (sum(block.square().sum() for block in blocks) for blocks in (got, expected))
    assert_close(*(torch.autograd.grad(loss, model.net[0].weight) for loss in losses))


@pytest.mark.skipif(not GEOMETRIC_IMPORTS, reason="PyTorch Geometric does not support this torch")
def test_schnet_in_inference_mode():
    from torch_geometric.nn import models

    def graph(positions, batch):
        first, second = edges = neighbours(positions, batch)
        return edges, (positions[first] - positions[second]).norm(dim=1)

    model = models.SchNet(16, 16, 2, 10, interaction_graph=graph)
    batch = torch.repeat_interleave(torch.tensor([3, 5, 2, 4]))
    elements, x = torch.randint(1, 9, batch.shape), 2 * torch.randn(len(batch), 3)
    with torch.inference_mode():
        got = ops.hessian(lambda x: model(elements, x, batch), x.clone(), batch=batch.clone())
    for structure, block in enumerate(got):
        chosen = batch == structure
        assert_close(block, alone(lambda x, z=elements[chosen]: model(z, x).sum(), x[chosen]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fault", ["one spring at rest", "another index", "mean of the batch"])
def test_structures_that_interact_raise(fault, dtype):
    model, batch, x = Pairs().to(dtype), torch.arange(40) // 2, rows(40).to(dtype)
    rest = (x[7] - x[30]).norm()

    def energies(x):
        if fault == "another index":
            return model(x, batch.roll(1))
        if fault == "mean of the batch":
            return model(x, batch) - model(x, batch).mean()
        return model(x, batch) + (torch.arange(20) == 3) * ((x[7] - x[30]).norm() - rest).square()

    for _ in range(3):
        with pytest.raises(ValueError, match="depend on each other"):
            ops.hessian(energies, x, batch=batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": [0, 0, 1, 1]}, "a tensor of integers"),
        ({"batch": torch.zeros(4)}, "a tensor of integers, but got torch.float32"),
        ({"batch": torch.tensor([0, 1])}, r"shape \(4,\).* but got \(2,\)"),
        ({"batch": torch.tensor([0, 0, -1, 1])}, "from 0, but it holds -1"),
        ({"batch": torch.tensor([0, 1, 2, 2])}, r"`fn\(x\)` of shape \(3,\).* but got \(2,\)"),
        ({"batch": torch.tensor([0, 0, 1, 1]), "dims": 0}, "no `dims`"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.hessian(lambda x: x.sin().view(2, -1).sum(1), rows(4), **options)

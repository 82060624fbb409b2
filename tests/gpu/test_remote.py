"""``remote`` beside NCCL."""

import time

import pytest
import torch
import torch.distributed as dist

from lightning_inputgrad import remote
from tests.support.gpus import attempt_on_gpus, on_gpus

pytestmark = pytest.mark.gpu(count=2)


def _round_trip(rank, sent_from, loss_on):
    """Rank 0 computes 2x, rank 1 triples it, and rank 0 takes a loss of the answer through its GPU."""
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    with pytest.raises(ValueError, match="no message tags"):
        remote.recv(1 - rank)
    group = dist.new_group(backend="gloo")
    if rank:
        return remote.send(3 * remote.recv(0, group).cuda(), 0, group).backward()
    x = torch.ones(2, device="cuda", requires_grad=True)
    token = remote.send((2 * x).to(sent_from), 1, group)
    loss = remote.recv(1, group).cuda().square().to(loss_on).sum()
    loss.register_hook(lambda _: time.sleep(0.05))  # or autograd's two threads race
    (loss + token).backward()
    return x.grad.tolist()


def test_round_trip_beside_nccl():
    assert on_gpus(_round_trip, 2, "cuda", "cuda")[0] == [72, 72]


@pytest.mark.parametrize(
    ("sent_from", "loss_on"),
    [("cpu", "cuda"), ("cuda", "cpu")],
)
def test_round_trip_out_of_turn_ends(sent_from, loss_on):
    (outcome,) = attempt_on_gpus(_round_trip, 2, sent_from, loss_on, wait_for=[0], deadline=20)
    assert outcome == [72, 72] or "A token waits" in outcome.message

"""The simulated GPU is as strict as a real one."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests.support import simulated_gpu
from tests.support.gpus import attempt_on_gpus, on_gpus

pytestmark = pytest.mark.gpu(only="simulated")


def _strictness(rank):
    torch.cuda.set_device(rank)
    x = torch.ones(2, device="cuda")
    assert (type(x), x.device, (x * torch.tensor(2)).tolist()) == (torch.Tensor, torch.device("cuda", rank), [2, 2])
    for mixing in (lambda: x + torch.ones(2), lambda: torch.cat([x, x.cpu()]), lambda: x @ torch.ones(2, 2)):
        with pytest.raises(RuntimeError, match="same device"):
            mixing()
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        x.numpy()
    with simulated_gpu.counting() as counts:
        x.sum().item(), bool(x[0]), x.tolist(), x.cpu(), x.nonzero(), x[x > 0], torch.tensor(1.0, device="cuda")
        torch.ones(2).to("cuda", non_blocking=True).sin().view(1, 2)
    assert counts.waits.total() == 7
    state, threads = torch.get_rng_state(), []
    y = torch.rand(2, device="cuda").requires_grad_().sin()
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    assert threads not in ([], [threading.get_ident()])

    dist.init_process_group("nccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="only implemented for GLOO"):
        dist.monitored_barrier()
    dist.all_reduce(x)
    assert x.tolist() == [2, 2]
    dist.all_reduce(x[: 1 + rank])
    with pytest.raises(AssertionError, match="NCCL would hang"):
        x.tolist()


def test_the_rig_is_as_strict_as_cuda_and_nccl():
    on_gpus(_strictness, 2)


def _sending_a_gpu_tensor(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    dist.all_gather_object([None, None], torch.ones(1, device="cuda"))


def test_the_rig_notices_a_context_on_another_gpu():
    assert all(
        "has a context on the GPUs {0, 1}" in error.message for error in attempt_on_gpus(_sending_a_gpu_tensor, 2)
    )

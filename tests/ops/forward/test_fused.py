"""``fused=True``."""

import pytest
import torch
from torch._inductor import config
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops import _costs
from lightning_inputgrad.ops._forward import pointwise, replay
from tests.ops.oracle import forward_only, rows, stock_laplacian
from tests.ops.test_training import Skipping, gradients


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(only="real"))])
def test_fused_compiles_once_and_is_as_exact_as_float32(device, monkeypatch):
    monkeypatch.setattr(replay, "CPU_CHUNK_BYTES", 2**17)
    monkeypatch.setattr(_costs.Estimate, "kernel_pays", lambda *_, **__: False)
    pointwise.compiled.cache_clear()
    for width, count, scale in [(8, 1000, 1), (13, 77, 1e-3), (5, 300, 5)]:
        exact, x = Skipping(width=width), scale * rows(count)
        model = Skipping(width=width).to(device, torch.float32)
        expected = stock_laplacian(exact, x)
        with forward_only():
            got = ops.laplacian(model, x.to(device, torch.float32), fused=True)
            evaluated = ops.laplacian(model, x.to(device, torch.float32), fused=True, create_graph=False)
        assert_close([got, evaluated], [expected.to(got)] * 2, rtol=1e-5, atol=3e-7)
        assert_close(gradients(got, model.net[0].weight)[0], gradients(expected, exact.net[0].weight)[0].to(got))
    assert pointwise.compiled.cache_info().misses == 2


def test_fused_says_that_there_is_no_compiler():
    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(RuntimeError, match="leave `fused` out"):
        ops.laplacian(torch.cosh, rows(), fused=True)
    assert_close(ops.laplacian(torch.cosh, rows()), rows().cosh())

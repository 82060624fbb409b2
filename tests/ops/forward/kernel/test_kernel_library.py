"""Building the kernel, and doing without it."""

import logging
import multiprocessing
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward.kernel import library
from tests.ops.oracle import kernel_only, mlp, on_engines, rows, stock_laplacian, with_gradients

pytestmark = on_engines("kernel")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one, in a folder whose name a shell would misread."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a b; $(c)"))
    monkeypatch.setattr("lightning_inputgrad.ops._dispatch.load", library.load.__wrapped__)
    library._say_what_is_lost.cache_clear()
    return tmp_path / "a b; $(c)" / "lightning_inputgrad"


def check_a_laplacian():
    net = mlp()
    assert_close(*(with_gradients(laplacian(net, rows()), net) for laplacian in (ops.laplacian, stock_laplacian)))


def test_callers_that_compile_at_once_leave_one_private_file_which_is_used_again(cache, monkeypatch):
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(library.load.__wrapped__, [torch.float64] * 2))
    (built,) = cache.iterdir()
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    monkeypatch.setattr(library, "_compile", None)
    check_a_laplacian()
    assert list(cache.iterdir()) == [built]


def test_a_damaged_file_is_built_again(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(library, "_compile", lambda command, target: target.write_text("no library") and target)
        assert library.load.__wrapped__(torch.float64) is None
    assert library.load.__wrapped__(torch.float64) is not None


@pytest.mark.parametrize("obstacle", ["others may write", "cannot be made"])
def test_a_cache_that_is_unsafe_or_missing_is_left_alone(obstacle, cache):
    if obstacle == "others may write":
        cache.mkdir(parents=True)
        cache.chmod(0o777)
    else:
        cache.parent.write_text("a file")
    assert library.load.__wrapped__(torch.float64) is not None
    assert list(cache.parent.parent.rglob("*.so")) == []


@pytest.mark.parametrize("compiler", ["no-such-compiler", shutil.which("false")])
def test_without_a_working_compiler_the_log_says_so_once(compiler, cache, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    with caplog.at_level(logging.INFO, "lightning_inputgrad.ops"):
        for _ in range(3):
            check_a_laplacian()
    assert ["times as fast" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(("size", "registers"), [(16, 16), (16, 32), (64, 32)], ids=["SSE", "NEON", "AVX-512"])
def test_the_tiles_of_other_cpus(size, registers, cache, monkeypatch):
    """The compiler splits vectors that this CPU does not have."""
    monkeypatch.setattr(
        library, "_instruction_set", lambda: [f"-DVECTOR_BYTES={size}", f"-DREGISTERS={registers}", "-O1"]
    )
    net = torch.nn.Sequential(mlp(37), torch.nn.GELU(), torch.nn.Linear(37, 29), torch.nn.SiLU(), mlp(1, 29)).double()
    with kernel_only():
        got = with_gradients(ops.laplacian(lambda x: net(x.sin()), rows()), net)
    assert_close(got, with_gradients(stock_laplacian(lambda x: net(x.sin()), rows()), net))


def _laplacian_on_two_threads():
    torch.set_num_threads(2)
    return ops.laplacian(mlp(1).requires_grad_(False), rows(1).expand(100_000, 3))[0].item()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_use_threads_too():
    if not library.load(torch.float64).has_threads:
        pytest.skip("not run: needs GCC on Linux")
    expected = _laplacian_on_two_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_laplacian_on_two_threads).get(60) == expected


def test_a_truncated_file_is_not_loaded(cache, monkeypatch):
    whole = library._compile(
        ["c++", *library._FLAGS, *library._instruction_set(), "-DREAL=double", "-O0"], Path("a.so")
    ).read_bytes()
    monkeypatch.setattr(library, "_compile", lambda command, target: target.write_bytes(whole) and target)
    with monkeypatch.context() as patch:  # a file that is in use must not be cut
        patch.setattr(library, "Library", mock.Mock())
        library.load.__wrapped__(torch.float64)
    (built,) = cache.iterdir()
    os.truncate(built, len(whole) // 3)
    assert library.load.__wrapped__(torch.float64) is not None
    assert [path.read_bytes() for path in cache.iterdir()] == [whole]


@pytest.mark.parametrize("asks_for_strict", [True, False])
def test_a_compiler_that_defaults_to_fast_math(asks_for_strict, cache, monkeypatch, caplog):
    """If it does not heed the request either, its library fails the proof."""
    if not shutil.which("g++"):
        pytest.skip("not run: needs g++")
    monkeypatch.setenv("CXX", "g++ -fassociative-math -fno-signed-zeros -fno-trapping-math -ffinite-math-only")
    if not asks_for_strict:
        monkeypatch.setattr(library, "_FLAGS", [flag for flag in library._FLAGS if flag not in library._STRICT])
    for _ in range(2):
        assert_close(ops.laplacian(torch.sin, 3 * rows()), -(3 * rows()).sin())
    assert sum("wrong results" in message for message in caplog.messages) == (not asks_for_strict)

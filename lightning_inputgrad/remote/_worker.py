"""What a worker does for one item of ``process_map``.

No executor can send a second task to the same worker, so backward repeats the forward pass under the same seed.
Everything travels as plain pickles: torch's own transport would hold a file descriptor for each tensor.
"""

import gc
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_inputgrad._utils.containers import detached, map_tensors, tensors_in
from lightning_inputgrad._utils.graph import leaves_behind
from lightning_inputgrad._utils.seeding import seeded


class Task(NamedTuple):
    fn: bytes
    item: bytes
    seed: int
    grad_enabled: bool
    default_dtype: torch.dtype


def pack(data: Any) -> bytes:
    """Pickle ``data`` with each tensor as a leaf."""
    return pickle.dumps(map_tensors(data, lambda part: detached(part, copy=True).requires_grad_(part.requires_grad)))


def trainable_parameters(fn: object) -> list[Tensor]:
    return [parameter for parameter in fn.parameters() if parameter.requires_grad] if isinstance(fn, nn.Module) else []


def differentiable(output: Any) -> list[Tensor]:
    return list(dict.fromkeys(tensor for tensor in tensors_in(output) if tensor.requires_grad))


def forward(task: Task) -> bytes:
    fn, item = _load(task)
    buffers = {name: buffer.clone() for name, buffer in fn.named_buffers()} if isinstance(fn, nn.Module) else {}
    with _as_in_caller(task):
        output = fn(item.clone())
    for name, before in buffers.items():
        if not _same(fn.get_buffer(name), before, rtol=0, atol=0):  # type: ignore[attr-defined]
            raise ValueError(
                f"`fn` changed its buffer {name!r} in a worker, where the change would be lost. Put layers with "
                "running statistics, such as batch norm, in eval mode."
            )
    known = {item, *trainable_parameters(fn)}
    others = [weakref.ref(leaf) for leaf in leaves_behind(*differentiable(output)) if leaf not in known]
    result = pack(output)
    del output
    _refuse_survivors(others)
    return result


def backward(task: Task, result: bytes, cotangents: bytes) -> bytes:
    """The gradients of the item and of each trainable parameter."""
    fn, item = _load(task)
    with _as_in_caller(task):
        outputs = differentiable(fn(item.clone()))
    earlier = differentiable(pickle.loads(result))
    if len(outputs) != len(earlier) or not all(map(_is_repetition, outputs, earlier)):
        raise RuntimeError(
            "`fn` gave another result when backward ran it again, so its gradient would be wrong. It may draw only "
            "from the global generators of torch, NumPy and `random`, and must not depend on earlier calls."
        )
    pairs = zip(outputs, pickle.loads(cotangents), strict=True)
    used, weights = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    sources = [item, *trainable_parameters(fn)]
    wanted = [source for source in sources if source.requires_grad]
    gradients = dict(zip(wanted, torch.autograd.grad(used, wanted, weights, allow_unused=True), strict=True))
    return pack([gradients.get(source) for source in sources])


def _load(task: Task) -> tuple[Callable[[Tensor], Any], Tensor]:
    try:
        fn = pickle.loads(task.fn)
    except (AttributeError, ImportError) as error:
        raise TypeError(
            f"A worker cannot unpickle `fn` ({error}). Define it at the top level of a module that workers can import."
        ) from error
    return fn, pickle.loads(task.item)


@contextmanager
def _as_in_caller(task: Task) -> Iterator[None]:
    dtype = torch.get_default_dtype()
    try:
        with seeded(task.seed), torch.inference_mode(False), torch.set_grad_enabled(task.grad_enabled):
            torch.cuda.manual_seed_all(task.seed)
            torch.set_default_dtype(task.default_dtype)
            yield
    finally:
        torch.set_default_dtype(dtype)


def _same(one: Any, other: Any, **tolerances: Any) -> bool:
    try:
        torch.testing.assert_close(one, other, equal_nan=True, **tolerances)
    except AssertionError:
        return False
    return True


def _is_repetition(again: Tensor, first: Tensor) -> bool:
    """Equal but for rounding, which is measured against the size of the result, however small that is."""
    magnitudes = first.detach().to_dense().abs().nan_to_num(0, 0)
    tolerance = min(max(100 * torch.finfo(first.dtype).eps, 1e-7), 0.02)
    return _same(again, first, rtol=0, atol=tolerance * magnitudes.max().item() if magnitudes.numel() else 0)


def _refuse_survivors(leaves: list["weakref.ref[Tensor]"]) -> None:
    """A leaf that ``fn`` made for itself ends with the graph. One that lives on belongs to the user."""
    if any(leaf() is not None for leaf in leaves):
        gc.collect()
    for leaf in leaves:
        if (tensor := leaf()) is not None:
            raise ValueError(
                f"`fn` uses a tensor of shape {tuple(tensor.shape)} that requires grad, and its gradient would be lost "
                "in the worker. Pass a `torch.nn.Module` that has it as a parameter, or detach it."
            )

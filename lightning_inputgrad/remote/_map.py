"""``process_map``: a differentiable ``executor.map``."""

import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from io import BytesIO
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_inputgrad._utils.containers import map_tensors
from lightning_inputgrad._utils.graph import is_recording
from lightning_inputgrad.remote import _worker
from lightning_inputgrad.remote._first_order import first_order_only

T = TypeVar("T")


def process_map(fn: Callable[[Tensor], T], tensors: Iterable[Tensor], executor: Executor) -> list[T]:
    """``[fn(tensor) for tensor in tensors]`` on an executor, with all items in parallel, forward and backward.

    Gradients reach the items and, if ``fn`` is a module, its parameters. A ``ThreadPoolExecutor`` has no boundary to
    cross, so its results carry an ordinary graph.

    Args:
        fn: A picklable function or module. It returns a tensor or a container of them.
        tensors: The items. They need not be leaves.
        executor: It must stay open until the backward pass has run.

    Examples:
        >>> from concurrent.futures import ProcessPoolExecutor
        >>> from multiprocessing import get_context
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        ...     sum(process_map(torch.square, 3 * x, pool)).backward()
        >>> x.grad.tolist()
        [18.0, 36.0]
    """
    items = list(tensors)
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(f"Expected `tensors` to hold tensors, but got {type(item).__name__}.")
    if not isinstance(executor, Executor):
        raise TypeError(f"Expected a `concurrent.futures.Executor`, but got {type(executor).__name__}.")
    grad_enabled = is_recording()
    if isinstance(executor, ThreadPoolExecutor):
        return list(executor.map(partial(_call_in_thread, fn, grad_enabled), items))

    snapshot = _pickled(fn)
    seeds = torch.randint(2**32, (len(items),), device="cpu").tolist()
    tasks = [
        _worker.Task(snapshot, _worker.pack(item), seed, grad_enabled, torch.get_default_dtype())
        for item, seed in zip(items, seeds, strict=True)
    ]
    batch = _MappedCall(executor, tasks)
    outputs = list(map(pickle.loads, batch.results))
    leaves = list(map(_worker.differentiable, outputs))
    linked = _Map.apply(batch, leaves, *items, *_worker.trainable_parameters(fn)) if any(leaves) else ()
    replacements = dict(zip(chain(*leaves), linked, strict=True))
    return map_tensors(outputs, lambda tensor: replacements.get(tensor, tensor))


def _call_in_thread(fn: Callable[[Tensor], T], grad_enabled: bool, item: Tensor) -> T:
    with torch.set_grad_enabled(grad_enabled):  # each thread has a grad mode of its own
        return fn(item)


class _WithPresentFlags(pickle.Pickler):
    """In an evaluation, a pickle holds the user's own flags. A worker needs the parameters as frozen as ours are."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__reduce_ex__ is not nn.Parameter.__reduce_ex__:
            return NotImplemented
        rebuild, (data, _, *rest) = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return rebuild, (data, obj.requires_grad, *rest)


def _pickled(fn: object) -> bytes:
    file = BytesIO()
    try:
        _WithPresentFlags(file).dump(fn)
    except Exception as error:
        raise TypeError(
            f"Cannot pickle `fn` to send it to the workers ({error}). Use a top-level function or a "
            "`torch.nn.Module` in place of a lambda or a local function."
        ) from error
    return file.getvalue()


class _MappedCall:
    """The items of one call, as they were in the forward pass."""

    def __init__(self, executor: Executor, tasks: list[_worker.Task]) -> None:
        self._executor = executor
        self._tasks = tasks
        self.results = list(executor.map(_worker.forward, tasks))

    def gradients(self, cotangents: list[list[Tensor | None]], parameters: int) -> list[Tensor | None]:
        """Those of the items, then those of the parameters."""
        used = [index for index, of_item in enumerate(cotangents) if any(tensor is not None for tensor in of_item)]
        calls = [(self._tasks[index], self.results[index], _worker.pack(cotangents[index])) for index in used]
        of_items: list[Tensor | None] = [None] * len(self._tasks)
        of_parameters: list[Tensor | None] = [None] * parameters
        for index, reply in zip(used, self._executor.map(_worker.backward, *zip(*calls, strict=True)), strict=True):
            of_items[index], *shares = pickle.loads(reply)
            of_parameters = list(map(_add, of_parameters, shares))
        return of_items + of_parameters


def _add(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other


class _Map(torch.autograd.Function):
    """One node for all items, because autograd runs the nodes of a CPU graph one after another."""

    @staticmethod
    def forward(ctx: Any, batch: _MappedCall, leaves: list[list[Tensor]], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.batch = batch
        ctx.counts = list(map(len, leaves))
        ctx.sources = sources
        return tuple(leaf.detach().clone() for leaf in chain(*leaves))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        remaining = iter(cotangents)
        by_item = [[next(remaining) for _ in range(count)] for count in ctx.counts]
        gradients = ctx.batch.gradients(by_item, parameters=len(ctx.sources) - len(by_item))
        # One link to all sources for all gradients to share. A link each would take quadratic memory.
        link = first_order_only(torch.zeros(()), *ctx.sources, *cotangents)
        return None, None, *(first_order_only(gradient, link) for gradient in gradients)

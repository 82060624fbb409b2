"""What goes into and comes out of an evaluation step."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_inputgrad._utils.containers import attributes_of, map_tensors, tensors_in


def apart_from_data_set(batch: Any) -> Any:
    """Alias the tensors, so that ``requires_grad_()`` and ``.grad`` in a step never reach stored data."""

    def alias(tensor: Tensor) -> Tensor:
        if tensor.is_inference():
            return _cut(tensor, copy=True)
        return _cut(tensor).requires_grad_(tensor.requires_grad) if _is_differentiable(tensor) else tensor

    return map_tensors(batch, alias)


def without_graph(output: Any) -> Any:
    if not any(tensor.requires_grad for tensor in tensors_in(output)):
        return output
    return map_tensors(output, lambda tensor: _cut(tensor) if tensor.requires_grad else tensor)


def mark_inputs(batch: Any, selectors: Sequence[str | int | bool]) -> Any:
    """Return the batch with the selected entries as leaves that require grad. ``True`` selects the whole batch."""
    stored = {id(tensor) for tensor in tensors_in(batch)}
    selected: set[int] = set()
    for selector in selectors:
        entry = batch if selector is True else _entry(batch, selector)
        found = {id(tensor) for tensor in tensors_in(entry) if _is_differentiable(tensor)} & stored
        if not found:
            kind = f"a {entry.dtype} tensor" if isinstance(entry, Tensor) else f"a {type(entry).__name__}"
            raise ValueError(
                f"`inputs={selector!r}` selects {kind}, in which the batch stores no floating-point tensor. Only those "
                "can require grad: select another entry, or convert this one to float in the data set."
            )
        selected |= found

    def mark(tensor: Tensor) -> Tensor:
        # A leaf that the user's transfer hook marked may have other entries computed from it already.
        if id(tensor) not in selected or (tensor.requires_grad and tensor.is_leaf):
            return tensor
        return _cut(tensor, copy=True).requires_grad_(True)

    return map_tensors(batch, mark)


def _is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _cut(tensor: Tensor, copy: bool = False) -> Tensor:
    result = tensor.detach().clone() if copy else tensor.detach()
    vars(result).update(vars(tensor))  # labels and units that a subclass or the user attached
    return result


def _entry(batch: Any, selector: str | int) -> Any:
    if isinstance(batch, Tensor):
        raise ValueError(f"`inputs` names {selector!r}, but the batch is a single tensor. Use `inputs=True`.")
    # Graph objects have keys without being mappings.
    has_keys = callable(getattr(type(batch), "keys", None))
    names = list(batch.keys()) if has_keys else [*getattr(type(batch), "_fields", ()), *attributes_of(batch)]
    if isinstance(batch, Mapping):
        if selector in batch:
            return batch[selector]
    elif isinstance(selector, str):
        if has_keys and selector in names and hasattr(type(batch), "__getitem__"):
            return batch[selector]
        if hasattr(batch, selector):
            return getattr(batch, selector)
    if isinstance(batch, Sequence):
        if isinstance(selector, int) and -len(batch) <= selector < len(batch):
            return batch[selector]
        names += range(len(batch))
    raise ValueError(
        f"`inputs` names {selector!r}, but the batch ({type(batch).__name__}) has {names}. "
        "Name one of these, or use `inputs=True` for every floating-point tensor."
    )

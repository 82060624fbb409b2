"""Telling whether all ranks read the same stream."""

import hashlib
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_inputgrad._utils.containers import walk


def fingerprint(batch: Any) -> bytes:
    """A digest of the numbers and strings in a batch."""
    digest = hashlib.sha256()
    for _, item in walk(batch, with_atoms=True):
        if isinstance(item, Tensor) and not item.is_nested:
            dense = item.detach() if item.layout == torch.strided else item.detach().to_sparse().coalesce().values()
            flat = dense.resolve_conj().flatten().to("cpu", memory_format=torch.contiguous_format, copy=True)
            digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(item, (np.ndarray, np.generic)):
            digest.update(fingerprint(item.tolist()) if item.dtype.hasobject else item.tobytes())
        elif isinstance(item, (str, bytes, int, float, complex, os.PathLike)):
            digest.update(repr(item).encode())
    return digest.digest()

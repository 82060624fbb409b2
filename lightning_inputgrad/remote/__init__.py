"""First derivatives across process boundaries. Autograd ends at a process's edge, so these send the gradient back."""

from lightning_inputgrad._utils.patching import publish
from lightning_inputgrad.remote._exchange import recv, send
from lightning_inputgrad.remote._map import process_map

__all__ = ["process_map", "recv", "send"]
publish(__name__)

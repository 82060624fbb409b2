"""Derivatives of a function with respect to its input points.

``fn`` maps points ``(..., D)`` to ``(..., C)``, each point on its own. It may return complex numbers.

A result has a graph if grad mode is on and ``x`` or something that ``fn`` uses requires grad. One function therefore
serves training and evaluation, and calls can be nested. ``create_graph=False`` gives no graph, and ``True`` gives one
even under ``no_grad``.
"""

from lightning_inputgrad._utils.patching import publish
from lightning_inputgrad.ops._check import Finding as Finding
from lightning_inputgrad.ops._check import check
from lightning_inputgrad.ops._explain import Explanation as Explanation
from lightning_inputgrad.ops._explain import explain
from lightning_inputgrad.ops._grad import grad
from lightning_inputgrad.ops._operators import Derivatives as Derivatives
from lightning_inputgrad.ops._operators import derivatives, divergence, hessian, jacobian, laplacian, partials
from lightning_inputgrad.ops._taylor import taylor

__all__ = [
    "check",
    "derivatives",
    "divergence",
    "explain",
    "grad",
    "hessian",
    "jacobian",
    "laplacian",
    "partials",
    "taylor",
]
publish(__name__, "Derivatives", "Explanation", "Finding")

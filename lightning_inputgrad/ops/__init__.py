"""Derivatives of a function with respect to its input rows.

``fn`` maps ``(N, D)`` to ``(N, C)``, each row on its own. It may return complex numbers. A result carries a graph if
``x`` or something that ``fn`` uses requires grad, unless ``create_graph=False``. On many rows, derivatives are carried
forward through ``fn`` in small chunks, and ``fused=True`` compiles the pointwise part of that. Set the logger
``lightning_inputgrad.ops`` to ``DEBUG`` to see why a call took autograd instead.
"""

from lightning_inputgrad.ops._grad import grad
from lightning_inputgrad.ops._operators import derivatives, divergence, hessian, jacobian, laplacian, partials

__all__ = ["derivatives", "divergence", "grad", "hessian", "jacobian", "laplacian", "partials"]

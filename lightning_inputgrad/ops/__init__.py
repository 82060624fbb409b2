"""Derivatives of a function with respect to its input rows.

``fn`` maps ``(N, D)`` to ``(N, C)``, each row on its own. A result carries a graph only if ``x`` or something that
``fn`` uses requires grad. Without a graph, derivatives are carried forward through ``fn`` in small chunks; set the
logger ``lightning_inputgrad.ops`` to ``DEBUG`` to see why a call took autograd instead.
"""

from lightning_inputgrad.ops._grad import grad
from lightning_inputgrad.ops._operators import derivatives, divergence, hessian, jacobian, laplacian

__all__ = ["derivatives", "divergence", "grad", "hessian", "jacobian", "laplacian"]

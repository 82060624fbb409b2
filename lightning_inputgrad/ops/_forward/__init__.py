"""The forward path: Taylor-mode differentiation.

A *jet* is a value with its derivatives, which are its *coefficients*. The ``tape`` records a function as a ``program``
of ``steps``, by the ``rules``. Later calls only check, by a ``script``, that they would record the same. The ``replay``
or the ``kernel`` then pushes a jet through the steps, and ``engine`` puts the results into autograd's graph.
"""

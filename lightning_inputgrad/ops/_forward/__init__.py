"""The forward engine: Taylor-mode differentiation.

``tape`` records a function once as a ``program`` of ``steps``, by the ``rules``. ``replay`` then pushes a jet, which is
a value with its derivatives, through those steps. ``docs/architecture.md`` works an example.
"""

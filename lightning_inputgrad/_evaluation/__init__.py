"""What an evaluation does to a model, its batches and the random generators, in one process.

``scope`` is the entry for the callback, and ``mode`` for plain loops. Both rest on ``freezing`` and ``grad_mode``.
"""

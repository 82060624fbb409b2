"""All that this package assumes of the private parts of torch, Lightning and torchmetrics.

``tests/upstream/test_upstream.py`` fails by name when a release of theirs drops a name or changes a signature.
"""

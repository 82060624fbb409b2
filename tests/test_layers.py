"""Imports point down: adapters, then ranks, then plain torch."""

import ast
from pathlib import Path

import pytest

import lightning_inputgrad

PACKAGE = Path(lightning_inputgrad.__file__).parent
LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning", "_adapters"}


@pytest.mark.parametrize(
    ("pattern", "above"),
    [
        ("_ranks/*.py", LIGHTNING),
        ("ops/*.py", {"_ranks", *LIGHTNING}),
        ("remote/*.py", {"_ranks", *LIGHTNING}),
        ("metrics.py", {"_ranks", *LIGHTNING}),
        ("_core/*.py", {"ops", "remote", "metrics", "_ranks", *LIGHTNING}),
    ],
)
def test_no_import_from_above(pattern, above):
    imported = set()
    for file in PACKAGE.glob(pattern):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                paths = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
                imported |= {path.removeprefix("lightning_inputgrad.").split(".")[0] for path in paths}
    assert "torch" in imported
    assert not imported & above

"""Imports point down, and only one file patches Lightning's loops."""

import ast
from pathlib import Path

import pytest

import lightning_inputgrad

PACKAGE = Path(lightning_inputgrad.__file__).parent
# Each layer may import those before it.
LAYERS = [
    {"_upstream"},
    {"_utils"},
    {"_core", "ops", "remote", "metrics"},
    {"_ranks"},
    {"_adapters", "lightning", "lightning_fabric", "pytorch_lightning"},
]


def imports_of(name):
    for file in [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    yield f"{getattr(node, 'module', '')}.{alias.name}".strip(".").removeprefix("lightning_inputgrad.")


@pytest.mark.parametrize(
    ("level", "name"), [(i, name) for i, names in enumerate(LAYERS[:-1]) for name in sorted(names)]
)
def test_no_import_from_above_or_beside(level, name):
    imported = {path.split(".")[0] for path in imports_of(name)}
    assert "torch" in imported
    assert not imported & set().union(*LAYERS[level:]) - {name}


def test_autograd_engine_knows_nothing_of_the_forward_one():
    assert not [path for path in imports_of("ops/_reverse") if path.startswith("ops._forward")]

"""Imports point down and form no cycle. Those under ``TYPE_CHECKING`` or inside a function count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lightning_inputgrad

PACKAGE = Path(lightning_inputgrad.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}
# Each layer may import those before it.
LAYERS = [
    {"_upstream"},
    {"_utils"},
    {"_evaluation", "ops", "remote", "metrics"},
    {"_distributed"},
    {"_callback", "_options", "_participants", "_pickles", "_plots", "_strategy"},
]


def imports_of(module):
    """Our modules by their path within the package, and those of others by their full name."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").removeprefix("lightning_inputgrad.")
                is_ours = getattr(node, "module", alias.name).startswith("lightning_inputgrad")
                yield path.rpartition(".")[0] if is_ours and path not in FILES else path


IMPORTS = {module: set(imports_of(module)) for module in FILES}


def reached_from(package):
    found = [module for module in FILES if f"{module}.".startswith(f"{package}.")]
    for module in found:  # grows as we go
        found += IMPORTS.get(module, set()) - set(found)
    return found


@pytest.mark.parametrize(
    ("level", "name"), [(i, name) for i, names in enumerate(LAYERS[:-1]) for name in sorted(names)]
)
def test_no_import_from_above_or_beside(level, name):
    imported = {path.split(".")[0] for path in reached_from(name)}
    assert "torch" in imported
    assert not imported & set().union(*LAYERS[level:]) - {name}


def test_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) >= set(FILES)


@pytest.mark.parametrize(("engine", "other"), [("_reverse", "_forward"), ("_forward", "_reverse")])
def test_neither_engine_reaches_the_other(engine, other):
    assert not [path for path in reached_from(f"ops.{engine}") if path.startswith(f"ops.{other}")]

"""Imports point down the layers only."""

import ast

import pytest

from support import ROOT

LAYERS = ["native", "transport", "collective", "cluster", "api", "cli", "bench"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, _, rest in (name.partition(".") for name in names):
            if package == "kungfu":
                yield part if (part := rest.partition(".")[0]) in LAYERS else "api"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_below_it(layer):
    paths = list((ROOT / layer).rglob("*.py"))
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    assert paths
    assert {path: above for path in paths if (above := set(imported_layers(path)) - allowed)} == {}

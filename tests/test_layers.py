"""Imports point down the layers, go through export lists, and form no circle.

A module with no leading underscore in its dotted name exports what its `__all__` lists, and what
it imports as `name as name`.
"""

import ast
import textwrap
from collections import defaultdict
from contextlib import suppress
from graphlib import TopologicalSorter
from itertools import takewhile

import pytest

from support import ROOT

LAYERS = ["native", "transport", "collective", "cluster", "api", "cli", "bench"]
# Their lists are for users, whether or not other code here needs a name.
SUPPORTED = "kungfu.transport", "kungfu.collective", "kungfu.cluster"


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["kungfu", *(part for part in parts if part not in ("api", "__init__"))])


def layer_of(module):
    return part if (part := [*module.split("."), ""][1]) in LAYERS else "api"


def imports_in(source):
    """Pairs of module and name, also inside functions and in scripts that tests keep as text."""
    nodes = list(ast.walk(ast.parse(source)))
    dotted = [
        (x.value, x.attr) for x in nodes if isinstance(x, ast.Attribute) and x.attr[:2] != "__"
    ]
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in PATHS else (node.module, alias.name)
                if whole in PATHS and layer_of(whole) != "api":
                    own = alias.asname or alias.name
                    yield from ((whole, name) for x, name in dotted if getattr(x, "id", "") == own)
        elif isinstance(node, ast.Constant) and "import " in str(node.value):
            with suppress(SyntaxError):
                yield from imports_in(textwrap.dedent(str(node.value)))


def own_imports(path):
    return {pair for pair in imports_in(path.read_text()) if pair[0].split(".")[0] == "kungfu"}


def exports_of(path):
    body = ast.parse(path.read_text()).body
    for node in body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return {item.value for item in ast.walk(node.value) if isinstance(item, ast.Constant)}
    aliases = [alias for node in body if isinstance(node, ast.ImportFrom) for alias in node.names]
    return {alias.name for alias in aliases if alias.name == alias.asname}


def is_exported(module, name):
    if "._" in module:
        return False
    # Some of the front ends' modules have no list, and offer every name with no underscore.
    if name is None or (layer_of(module) == "api" and not EXPORTS.get(module)):
        return not (name or "").startswith("_")
    return name == "*" or name in EXPORTS[module]


PATHS = {module_name(path): path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
IMPORTS = {module: own_imports(path) for module, path in PATHS.items()}
EXPORTS = {module: exports_of(path) for module, path in PATHS.items()}
TESTS = {str(path.relative_to(ROOT)): own_imports(path) for path in ROOT.glob("tests/**/*.py")}


def from_other_layers(layer):
    return [
        (module, *pair)
        for module, pairs in IMPORTS.items()
        for pair in pairs
        if layer_of(module) == layer != layer_of(pair[0])
    ]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_the_exports_of_those_below_it(layer):
    below = LAYERS[: LAYERS.index(layer)]
    found = from_other_layers(layer)
    assert found or not below
    assert [x for x in found if layer_of(x[1]) not in below or not is_exported(*x[1:])] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_tests_import_only_exports(layer):
    found = [(test, *x) for test, pairs in TESTS.items() for x in pairs if layer_of(x[0]) == layer]
    assert found
    # A part of api/ with no underscore would look like API, so its lists are in private modules.
    listed = {(module, name) for module in PATHS for name in EXPORTS[module] if layer == "api"}
    assert [x for x in found if not is_exported(*x[1:]) and x[1:] not in listed] == []


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "api"])
def test_an_internal_export_list_has_only_names_that_are_used(layer):
    used = {pair for pairs in [*IMPORTS.values(), *TESTS.values()] for pair in pairs}
    assert [
        (module, name)
        for module, names in EXPORTS.items()
        if layer_of(module) == layer and module not in SUPPORTED
        for name in sorted(names)
        if (module, name) not in used and name != "main"
    ] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_neither_files_nor_folders_import_each_other_in_a_circle(layer):
    graph = defaultdict(set)
    for module, pairs in IMPORTS.items():
        for target, _ in pairs:
            # `kf.elastic` is an attribute that loads on first use.
            if layer_of(module) == layer and (module, target) != ("kungfu", "kungfu.elastic"):
                ends = module.split("."), target.split(".")
                # The edge joins two entries of the folder that holds both ends.
                depth = len([*takewhile(lambda x: x[0] == x[1], zip(*ends, strict=False))]) + 1
                graph[".".join(ends[0][:depth])].add(".".join(ends[1][:depth]))
    assert graph
    TopologicalSorter(graph).prepare()

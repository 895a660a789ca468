"""No wait in the source can lose a cancellation."""

import ast

from support import ROOT

LAYERS = "native", "transport", "collective", "cluster", "api", "cli", "bench"
CATCHES_IT = ("BaseException", "CancelledError")


def holds(nodes, kind):
    return any(isinstance(inner, kind) for node in nodes for inner in ast.walk(node))


def loses_cancellation(node):
    match node:
        # In Python 3.11, it returns the result if that came together with the cancellation.
        case ast.Attribute(ast.Name("asyncio"), "wait_for") | ast.alias("wait_for"):
            return True
        case ast.With(items, body) if holds(body, ast.Await):
            return any(name in ast.unparse(item) for item in items for name in CATCHES_IT)
        case ast.Try(body, handlers, _, cleanup) if holds(body, ast.Await):
            return holds(cleanup, ast.Return) or any(
                not holds(handler.body, ast.Raise)
                for handler in handlers
                if not handler.type or any(name in ast.unparse(handler.type) for name in CATCHES_IT)
            )
    return False


def test_no_wait_loses_a_cancellation():
    sources = {path: path.read_text() for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path, source in sources.items()
        if "await " in source
        for node in ast.walk(ast.parse(source))
        if loses_cancellation(node)
    ]
    assert found == []

"""The agent as source code, which the launcher sends to a bare Python on each host."""

import functools
import importlib.util

_AGENT_MODULES = (
    "kungfu.native.system_calls",
    "kungfu.native.journal_file",
    *(f"kungfu.cli.agent._{part}" for part in ("frames", "host", "journals", "processes", "relay")),
    "kungfu.cli.agent._main",
)

# Reads the agent's source from stdin, so that a host needs no copy of it and no version differs.
# It holds no quote, backslash or `!`: every login shell must pass it on unchanged.
BOOTSTRAP = "import sys;r=sys.stdin.buffer;exec(r.read(int(r.readline())))"


@functools.cache
def agent_source() -> bytes:
    """What `BOOTSTRAP` reads."""
    sources = []
    for name in _AGENT_MODULES:
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.origin is not None
        with open(spec.origin, encoding="utf-8") as file:
            sources.append((name, file.read()))
    program = (
        "if sys.version_info < (3, 8): sys.exit('KungFu needs Python 3.8 or later on this host')\n"
        f"for name, source in {sources!a}:\n"
        "    module = sys.modules[name] = type(sys)(name)\n"
        "    exec(compile(source, name, 'exec'), module.__dict__)\n"
        "module.main()\n"
    ).encode()
    return b"%d\n%s" % (len(program), program)

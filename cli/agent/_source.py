"""The agent as source code, which the launcher sends to a bare Python on each host."""

import functools
import importlib.util
import marshal
from importlib.machinery import SourceFileLoader

_PARTS = "frames", "host", "input", "journals", "limits", "processes", "relay", "main"
_AGENT_MODULES = (
    "kungfu.native.system_calls",
    "kungfu.native.cgroups",
    "kungfu.native.journal_file",
    *(f"kungfu.cli.agent._{part}" for part in _PARTS),
)

# Reads the agent's source from stdin, so that a host needs no copy of it and no version differs.
# It holds no quote, backslash or `!`: every login shell must pass it on unchanged.
BOOTSTRAP = "import sys;r=sys.stdin.buffer;exec(r.read(int(r.readline())))"


@functools.cache
def agent_source(is_remote: bool) -> bytes:
    """What `BOOTSTRAP` reads. A local agent runs this very Python, so it is spared compiling."""
    modules = []
    for name in _AGENT_MODULES:
        spec = importlib.util.find_spec(name)
        assert spec is not None and isinstance(spec.loader, SourceFileLoader)
        loader = spec.loader
        code = loader.get_source(name) if is_remote else marshal.dumps(loader.get_code(name))
        modules.append((name, code))
    load = "compile(code, name, 'exec')" if is_remote else "marshal.loads(code)"
    program = (
        "if sys.version_info < (3, 8): sys.exit('KungFu needs Python 3.8 or later on this host')\n"
        "import marshal\n"
        f"for name, code in {modules!a}:\n"
        "    module = sys.modules[name] = type(sys)(name)\n"
        f"    exec({load}, module.__dict__)\n"
        "module.main()\n"
    ).encode()
    return b"%d\n%s" % (len(program), program)

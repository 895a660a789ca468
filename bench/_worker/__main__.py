"""Runs one rank. It is started by its path, with the library's name as its argument."""

import sys
from pathlib import Path
from types import ModuleType

if sys.argv[1] != "kungfu":
    # A peer's environment may lack kungfu or hold another release, so reach this very folder.
    package = sys.modules["kungfu"] = ModuleType("kungfu")
    package.__path__ = []
    bench = sys.modules["kungfu.bench"] = ModuleType("kungfu.bench")
    bench.__path__ = [str(Path(__file__).resolve().parents[1])]

from kungfu.bench._worker._rank import serve

sys.exit(serve(sys.argv[1]))

"""Runs one rank. It is started by its path, with the library's name as its argument."""

import gc
import sys
from pathlib import Path
from types import ModuleType

library = sys.argv[1]
if library == "mpi":
    # Its environment may lack kungfu or hold another release, so reach this very folder.
    package = sys.modules["kungfu"] = ModuleType("kungfu")
    package.__path__ = []
    bench = sys.modules["kungfu.bench"] = ModuleType("kungfu.bench")
    bench.__path__ = [str(Path(__file__).resolve().parents[1])]

from kungfu.bench._worker._rank import Rank, load_adapter, serve  # noqa: E402

if library.startswith("train-"):
    # Collecting is a good part of importing PyTorch, which every rank of four jobs does at once.
    gc.disable()
    from kungfu.bench._worker._training import TrainingRank

    sys.exit(serve(TrainingRank(library.removeprefix("train-"))))
if library == "straggler":
    gc.disable()
    from kungfu.bench._worker._straggler import StragglerRank

    sys.exit(serve(StragglerRank()))
sys.exit(serve(Rank(load_adapter(library))))

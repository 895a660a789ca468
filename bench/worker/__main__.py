"""Runs one rank. It is started by its path, with the kind of worker as its argument."""

import gc
import sys
from pathlib import Path
from types import ModuleType

kind = sys.argv[1]
if kind == "mpi":
    # Its environment may lack kungfu or hold another release, so reach this very folder.
    package = sys.modules["kungfu"] = ModuleType("kungfu")
    package.__path__ = []
    bench = sys.modules["kungfu.bench"] = ModuleType("kungfu.bench")
    bench.__path__ = [str(Path(__file__).resolve().parents[1])]
elif kind.startswith(("train-", "straggler")):
    # Collecting is a good part of importing PyTorch, which every rank of four jobs does at once.
    gc.disable()

from kungfu.bench.worker._rank import BenchRank, serve  # noqa: E402

# A rank imports only the library that it measures.
if kind == "mpi":
    from kungfu.bench.worker._mpi import MpiAdapter

    rank = BenchRank(MpiAdapter())
elif kind == "gloo":
    from kungfu.bench.worker._gloo import GlooAdapter

    rank = BenchRank(GlooAdapter())
elif kind == "kungfu":
    from kungfu.bench.worker._kungfu import KungFuAdapter

    rank = BenchRank(KungFuAdapter())
elif kind == "straggler":
    from kungfu.bench.worker._straggler import StragglerRank

    rank = StragglerRank()
else:
    from kungfu.bench.worker._training import TrainingRank

    rank = TrainingRank(kind.removeprefix("train-"))
sys.exit(serve(rank))

"""Runs one rank. It is started by its path, with the kind of rank and that one's arguments."""

import gc
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

# They are named, not imported, so that a rank loads only the library that it measures.
_RANKS = {
    "kungfu": "_kungfu:KungFuRank",
    "gloo": "_torch:GlooRank",
    "nccl": "_torch:NcclRank",
    "backend": "_torch:BackendRank",
    "awaited": "_awaited:AwaitedRank",
    "mpi": "_mpi:MpiRank",
    "tcp": "_plain_tcp:PlainTcpRank",
    "train": "_training:TrainingRank",
    "pipeline": "_pipeline:PipelineRank",
    "straggler": "_straggler:StragglerRank",
    "convergence": "_convergence:ConvergenceRank",
    "elastic": "_elastic:ElasticRank",
    "weights": "_weights:WeightsRank",
}

kind, *arguments = sys.argv[1:]
if kind == "mpi":
    # Its environment may lack kungfu or hold another release, so reach this very folder.
    package = sys.modules["kungfu"] = ModuleType("kungfu")
    package.__path__ = []
    bench = sys.modules["kungfu.bench"] = ModuleType("kungfu.bench")
    bench.__path__ = [str(Path(__file__).resolve().parents[1])]
elif kind in ("train", "pipeline", "straggler", "convergence"):
    # Collecting is a good part of importing PyTorch, which every rank of four jobs does at once.
    gc.disable()
sys.exit(pkgutil.resolve_name(f"kungfu.bench.worker.{_RANKS[kind]}")(*arguments).serve())

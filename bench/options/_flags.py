"""The flags, with their defaults and help. Those that reach a cluster are kungfu-run's own."""

import importlib.util
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from kungfu.bench.errors import pip_command
from kungfu.bench.units import parse_factor, parse_parameters, parse_rate, parse_size
from kungfu.bench.workload import COLLECTIVES, DTYPES, MODELS, OPS, POINT_TO_POINT
from kungfu.cli.flags import SECTIONS, Flag, boolean, describe_flags, whole_number
from kungfu.cluster.environment import parse_duration
from kungfu.collective import STRATEGY_NAMES

MOST_RANKS = 1024
# The fields of `LaunchOptions` that say where ranks run, and those that each job just passes on.
PLACING = "hosts", "hostfile", "own_host", "interface", "port"
PASSED_ON = (
    *("network_interfaces", "family", "secret_file", "encrypt", "start_timeout", "user"),
    *("ssh_port", "identity_file", "remote_shell", "exports", "forward_all", "directory"),
    *("tuning", "affinity"),
)
# Each flag's default, as it would be typed.
DEFAULTS: dict[str, str] = {}

_PEERS = ("gloo", "mpi", "nccl", "uvloop", "zmq", "grpc")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_EXAMPLES = """\
  kungfu-bench -np 16 -hostfile hosts --strategy all --plot speed.png --tune tuning.json
  srun -N 2 -n 16 kungfu-bench --strategy all -b 8 -e 128M -f 4 --csv speed.csv
  kungfu-bench -np 2 --compare mpi,gloo --sizes 4,64K,16M --model resnet50
  kungfu-bench -np 2 --collective p2p --api kf,torch --compare mpi,gloo --json p2p.json
  kungfu-bench -np 4 --limited-links 200mbit --round-trip 100ms --sizes 4,128M
  kungfu-bench -np 2 --device cuda --api kf,torch --compare nccl,gloo
  kungfu-bench -np 1024 --ranks-per-host 8 --predict --bandwidth 100gbit"""


def _flag(names: str, value: str, parse: Callable[[str], Any], default: str, text: str) -> Flag:
    field = names.split()[0].replace("-", "_")
    if default:
        DEFAULTS[field] = default
    return Flag(
        names, field, value, parse, f"{text} (default {default})." if default else f"{text}."
    )


def _switch(name: str, text: str) -> Flag:
    return _flag(name, "", boolean, "", text)


def _one_of(known: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in known:
            raise ValueError(f"{text!r} is not one of {', '.join(known)}")
        return text

    return parse


def _names(known: Collection[str], **groups: Collection[str]) -> Callable[[str], list[str]]:
    meanings = {name.lower(): [name] for name in known} | groups | {"all": known}

    def parse(text: str) -> list[str]:
        names: list[str] = []
        for word in text.split(","):
            if (meaning := meanings.get(word.strip().lower().replace("-", "_"))) is None:
                raise ValueError(f"{word!r} is not one of {', '.join([*known, *groups])} or all")
            names += meaning
        return list(dict.fromkeys(names))

    return parse


def _peers(text: str) -> list[str]:
    peers = []
    for word in text.split(","):
        name, equals, folder = word.strip().partition("=")
        known = ("mpi",) if folder else () if equals else _PEERS
        if name.lower() not in known:
            raise ValueError(f"{word!r} is not gloo, mpi, mpi=FOLDER, nccl, uvloop, zmq or grpc")
        peers.append(f"mpi={folder}" if folder else name.lower())
    return list(dict.fromkeys(peers))


def _duration(text: str) -> float:
    if not 0 < (seconds := parse_duration(text)) <= 24 * 3600:
        raise ValueError(f"{text!r} must be above zero and at most 24h")
    return seconds


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"{text!r} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError(f"plots need Matplotlib: {pip_command('matplotlib')}")
    return _path(text)


# fmt: off
_SECTIONS = {
    "Where to run, as for kungfu-run": [
        _flag("np n", "N", whole_number(1, MOST_RANKS), "",
            "The number of ranks (default: the hosts' slots, the tasks of srun, or 2)"),
        *(flag for flags in SECTIONS.values() for flag in flags
          if flag.field in PLACING + PASSED_ON),
    ],
    "What to time": [
        _flag("collective", "LIST",
            _names(COLLECTIVES, p2p=POINT_TO_POINT, **{name: [name] for name in POINT_TO_POINT}),
            "all_reduce", f"{', '.join(COLLECTIVES)}, or all of these; "
            f"{', '.join(POINT_TO_POINT)}, or p2p for these three"),
        _flag("op o", "LIST", _names(OPS), "sum", f"Of reductions: {', '.join(OPS)}, or all"),
        _flag("sizes", "LIST", str, "4,4K,64K,1M,16M,128M",
            "Bytes of the largest buffer. 1K..1M is a range"),
        _flag("minbytes b", "SIZE", parse_size, "", "A range of sizes from here, in place of that"),
        _flag("maxbytes e", "SIZE", parse_size, "", "And up to here"),
        _flag("factor f stepfactor", "NUMBER", parse_factor, "2",
            "From each size of a range to the next"),
        _flag("model", "NAME", _one_of(MODELS), "", "resnet50: its gradients, one call for each"),
        _flag("dtype", "TYPE", _one_of(DTYPES), "float32", ", ".join(DTYPES)),
        _flag("device", "NAME", _one_of(["cpu", "cuda"]), "cpu", "cuda for torch's CUDA tensors"),
    ],
    "Contenders": [
        _flag("strategy", "LIST", _names(STRATEGY_NAMES), "",
            f"{', '.join(STRATEGY_NAMES)}, or all"),
        _flag("compare", "LIST", _peers, "",
            "Peers: gloo, mpi, or mpi=FOLDER for the MPI of another virtual environment; for p2p "
            "also uvloop and zmq; for p2p_latency also grpc; with --device cuda, gloo and nccl"),
        _flag("api", "LIST",
            _names(["kf", "torch", "router"], call=["call"], async_call=["async_call"]), "kf",
            "Also torch for torch.distributed on our backend, or the awaited router; for "
            "p2p_latency also call and async_call: router.call, by its kind of handler"),
        _flag("arrays", "LIST", _names(["plain", "shared"]), "plain", "shared is kf.empty"),
        _flag("calls", "LIST", _names(["blocking", "named", "async", "busy"]), "blocking",
            "Also named, async, or busy: async beside pure Python"),
        _flag("links", "LIST", _names(["plain", "encrypted"]), "",
            "Between hosts: plain, or encrypted"),
        _flag("compression", "LIST", _names(["none", "int8"]), "none",
            "int8, for an all-reduce between hosts"),
    ],
    "How long": [
        _flag("rounds", "N", whole_number(1, 1000), "5", "Turns for each contender"),
        _flag("budget", "DURATION", _duration, "100ms", "The time for one turn at one size"),
        _flag("timeout", "DURATION", _duration, "5m", "Give up on a start or a turn after this"),
    ],
    "Output": [
        _flag("json", "FILE", _path, "", "Also write the results as JSON"),
        _flag("csv", "FILE", _path, "", "Also write the tables' rows as CSV"),
        _flag("plot", "FILE", _plot_file, "",
            f"Draw time and bandwidth against size: {', '.join(_PLOT_SUFFIXES)}"),
        _flag("tune", "FILE", _path, "",
            "Write a file for kungfu-run -tuning: with --strategy the verdict's strategy for each "
            "size, and otherwise AUTO's thresholds"),
    ],
    "Other modes": [
        _switch("train", "Time steps under DDP on Gloo, DDP on kungfu and DistributedOptimizer"),
        _flag("pipeline", "NAME", _one_of(["GPipe", "1F1B"]), "",
            "With --train: two stages, under the schedule GPipe or 1F1B"),
        _switch("straggler", "With --train: make one rank, by default of 4, five times slower"),
        _flag("parameters", "COUNT", parse_parameters, "25M",
            "The rough size of that model, which is 1M with the last two"),
        _switch("convergence", "Train a small language model with each optimizer, on slow links"),
        _flag("steps", "N", whole_number(1, 10**6), "6000", "Of that training"),
        _switch("weights", "Time a version's way from a Publisher to 8 subscribers"),
        _switch("startup", "Time a trivial job, and count sockets"),
        _switch("elastic", "Time the pause of resizes and crashes, with a state of --sizes"),
        _switch("memory", "Measure extra peak memory"),
        _flag("limited-links", "SPEED", parse_rate, "",
            "Make each rank a network namespace with a link of, say, 1gbit. It needs root"),
        _flag("round-trip", "DURATION", _duration, "",
            "With --limited-links: delay packets, so that a round trip takes, say, 100ms"),
        _switch("predict", "Run nothing, and price the calls with a model"),
    ],
    "The cluster for --predict": [
        _flag("ranks-per-host", "N", whole_number(1, MOST_RANKS), "", "In place of -H"),
        _flag("latency", "DURATION", parse_duration, "25us", "Between hosts"),
        _flag("bandwidth", "SPEED", parse_rate, "10gbit", "Of a host's link"),
        _flag("overhead", "DURATION", parse_duration, "10us",
            "For each rank on another host that a rank talks to"),
        _flag("local-latency", "DURATION", parse_duration, "1us", "Within a host"),
        _flag("local-bandwidth", "SPEED", parse_rate, "10GB/s", "Of a rank within its host"),
    ],
}
# fmt: on
FLAGS = {flag.field: flag for flags in _SECTIONS.values() for flag in flags}


def describe_command() -> str:
    return (
        "usage: kungfu-bench [flags]\n\n"
        "Starts a job, times its collectives, checks every result, and says what is fastest.\n"
        "Flags take one dash or two, as -x VALUE or -x=VALUE.\n"
        f"{describe_flags(_SECTIONS)}\n\nExamples:\n{_EXAMPLES}"
    )

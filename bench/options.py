"""Parses the command line, and refuses all that can be refused before a job starts."""

import argparse
import importlib.util
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from kungfu.bench.errors import BenchUsageError, pip_command
from kungfu.bench.units import parse_parameters, parse_rate, parse_sizes
from kungfu.bench.workload import COLLECTIVES, DTYPES, ELEMENTWISE, MODELS, POINT_TO_POINT
from kungfu.cluster.environment import parse_duration
from kungfu.cluster.hosts import parse_hosts
from kungfu.collective import STRATEGY_NAMES

__all__ = ["parse_options"]

T = TypeVar("T")
Options = argparse.Namespace

_MOST_RANKS = 1024
_MOST_NAMESPACES = 64
_LONGEST_ROUND_TRIP = 1
_AWAITED = ("router", "uvloop", "zmq")
_PEERS = ("gloo", "mpi", "nccl", "uvloop", "zmq", "grpc")
_CALLED = ("call", "async_call", "grpc")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_EXAMPLES = """\
examples:
  kungfu-bench -np 2 --compare mpi,gloo --sizes 4,64K,16M --model resnet50
  kungfu-bench -np 4 -H 127.0.0.1:2,127.0.0.2:2 --strategy all --plot speed.png
  kungfu-bench -np 2 --collective p2p --api kf,torch --compare mpi,gloo --json p2p.json
  kungfu-bench -H 127.0.0.1,127.0.0.2 --collective p2p --api router --compare uvloop,zmq
  kungfu-bench -H 127.0.0.1,127.0.0.2 --links plain,encrypted
  kungfu-bench -np 4 --limited-links 1gbit --compression none,int8
  kungfu-bench -np 2 --device cuda --api kf,torch --compare nccl,gloo
  kungfu-bench -np 2 --train
  kungfu-bench --weights --limited-links 200mbit
  kungfu-bench -np 4 --limited-links 200mbit --round-trip 100ms --sizes 4,128M
  kungfu-bench -np 8 -H node1:4,node2:4 --tune tuning.json
  kungfu-bench -np 1024 --ranks-per-host 8 --predict --bandwidth 100gbit
"""

_CASES = ("sizes", "model", "dtype", "collective")
_CONTENDERS = ("strategy", "arrays", "calls", "links", "compression", "compare")
_NETWORK = ("ranks_per_host", "latency", "bandwidth", "local_latency", "local_bandwidth")
# The options that mean something in each mode, beside -np, -H, --json and --timeout.
_USED_BY = {
    "time": {*_CASES, *_CONTENDERS, "api", "device", "rounds", "budget", "plot"},
    "convergence": {"steps", "plot"},
    "weights": {"sizes", "dtype", "rounds"},
    "limited_links": {*_CASES, *_CONTENDERS, "rounds", "budget", "plot", "latency"},
    "elastic": {"sizes", "rounds"},
    "startup": {"strategy", "compare", "rounds"},
    "memory": {*_CASES, *_CONTENDERS},
    "straggler": {"parameters", "rounds", "budget"},
    "pipeline": {"parameters", "rounds", "budget"},
    "train": {"parameters", "rounds", "budget"},
    "tune": {"dtype", "rounds", "budget", "plot"},
    "predict": {*_CASES, *_NETWORK, "strategy", "plot"},
}
_DEFAULTS_BY_MODE: dict[str, dict[str, str]] = {
    "convergence": {"np": "4", "limited_links": "100mbit"},
    "weights": {"np": "9", "sizes": "64M", "dtype": "bfloat16"},
    "limited_links": {"sizes": "64M"},
    "elastic": {"sizes": "10M"},
    "memory": {"sizes": "1G"},
    "straggler": {"np": "4", "budget": "300ms", "parameters": "1M"},
    "pipeline": {"budget": "1s", "parameters": "1M"},
    "train": {"budget": "1s"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BenchUsageError(f"{message.rstrip('.')}. See kungfu-bench --help")


def parse_options(argv: Sequence[str]) -> Options:
    parser, of_modes = _parser(), set().union(*_USED_BY.values())
    # What the namespace already holds gets no default, which shows what the user has given.
    given = parser.parse_args(argv, Options(**dict.fromkeys(of_modes)))
    mode, *others = [mode for mode in _USED_BY if getattr(given, mode, None)] or ["time"]
    if mode in ("weights", "convergence") and (extra := set(others) - {"limited_links"}):
        raise BenchUsageError(f"--{mode} is not allowed with {_flag(min(extra))}. Leave one out")
    if (given.straggler or given.pipeline) and not given.train:
        raise BenchUsageError(f"--{'straggler' if given.straggler else 'pipeline'} needs --train")
    if given.round_trip and not (given.limited_links or given.convergence):
        raise BenchUsageError("--round-trip needs --limited-links")
    if given.round_trip and given.latency is not None:
        raise BenchUsageError("--round-trip takes the place of --latency. Leave one out")
    if given.round_trip and given.round_trip > _LONGEST_ROUND_TRIP:
        raise BenchUsageError(f"--round-trip is at most {_LONGEST_ROUND_TRIP}s. Try 100ms")
    for name in sorted(of_modes - _USED_BY[mode]):
        if getattr(given, name) is not None:
            needed = _flag(next(each for each in reversed(_USED_BY) if name in _USED_BY[each]))
            fault = f"needs {needed}" if mode == "time" else f"has no effect with {_flag(mode)}"
            raise BenchUsageError(f"{_flag(name)} {fault}. Leave it out")
    parser.set_defaults(mode=mode, argv=list(argv), **_DEFAULTS_BY_MODE.get(mode, {}))
    if given.model:
        parser.set_defaults(sizes=[])
    if given.hosts:
        parser.set_defaults(np=sum(host.slots for host in parse_hosts(given.hosts)))
    options = parser.parse_args(argv)
    options.bandwidth = options.limited_links or options.bandwidth
    outputs = [path.resolve() for path in (options.json, options.plot, options.tune) if path]
    if len(set(outputs)) < len(outputs):
        raise BenchUsageError("two of --json, --plot and --tune name the same file. Change one")
    _check_cases(options)
    _check_contenders(options)
    _check_device(options)
    _check_ranks(options)
    return options


def _check_cases(options: Options) -> None:
    if options.model and not set(options.collective) <= set(ELEMENTWISE):
        raise BenchUsageError(f"--model runs only with --collective {', '.join(ELEMENTWISE)}")
    if set(POINT_TO_POINT) & set(options.collective):
        if options.mode == "predict":
            raise BenchUsageError("--predict prices collectives, not p2p")
        if options.np != 2 or options.calls != ["blocking"]:
            raise BenchUsageError("--collective p2p needs two ranks. Use -np 2, and no --calls")
    if options.mode not in ("predict", "weights") and DTYPES[options.dtype][1] < 2 * options.np:
        raise BenchUsageError(
            f"{options.dtype} cannot hold a sum of {options.np} ranks. Use a wider one"
        )


def _check_contenders(options: Options) -> None:
    is_varied = options.arrays != ["plain"] or options.calls != ["blocking"]
    if options.api != ["kf"] and (is_varied or options.strategy or options.links):
        raise BenchUsageError("--strategy, --arrays, --calls and --links need --api kf alone")
    if options.compression != ["none"]:
        if options.api != ["kf"] or options.collective != ["all_reduce"]:
            raise BenchUsageError("--compression needs --api kf and --collective all_reduce alone")
        if "float" not in options.dtype:
            raise BenchUsageError(f"--compression needs a float --dtype, not {options.dtype}")
    timed = set(options.collective if options.mode == "time" else COLLECTIVES)
    for word in options.api + options.compare:
        if word in _CALLED and timed != {"p2p_latency"}:
            raise BenchUsageError(
                f"{word} only makes round trips. Use --collective p2p_latency, and no mode"
            )
        if word in _AWAITED and not timed <= set(POINT_TO_POINT):
            raise BenchUsageError(f"{word} only passes messages. Use --collective p2p, and no mode")
    has_mpi = any(peer.startswith("mpi") for peer in options.compare)
    if has_mpi and options.dtype in ("float16", "bfloat16"):
        raise BenchUsageError(f"MPI has no standard {options.dtype}. Compare with gloo alone")
    if has_mpi and options.limited_links:
        raise BenchUsageError("--limited-links cannot start MPI's ranks. Compare with gloo alone")


def _check_device(options: Options) -> None:
    if options.device == "cpu":
        if "nccl" in options.compare:
            raise BenchUsageError("--compare nccl needs --device cuda, and no mode")
        return
    for word in options.api + options.compare + options.arrays:
        if word not in ("kf", "torch", "nccl", "gloo", "plain"):
            raise BenchUsageError(f"{word} does not run with --device cuda. Leave one of them out")
    if "gloo" in options.compare and set(POINT_TO_POINT) & set(options.collective):
        raise BenchUsageError("Gloo cannot send CUDA tensors. Compare p2p with nccl alone")


def _check_ranks(options: Options) -> None:
    if options.np > _MOST_RANKS:
        raise BenchUsageError(f"the hosts have {options.np} slots. Give -np, at most {_MOST_RANKS}")
    if options.hosts and (options.limited_links or options.ranks_per_host):
        flag = "--limited-links" if options.limited_links else "--ranks-per-host"
        raise BenchUsageError(f"{flag} lays out hosts of its own. Leave out -H")
    if options.limited_links and not 2 <= options.np <= _MOST_NAMESPACES:
        raise BenchUsageError(f"--limited-links takes -np from 2 to {_MOST_NAMESPACES}")
    if options.pipeline and options.np != 2:
        raise BenchUsageError("--pipeline has two stages. Use -np 2")
    if options.mode in ("tune", "predict", "straggler", "elastic", "weights") and options.np < 2:
        raise BenchUsageError(f"{_flag(options.mode)} needs -np 2 or more")


# fmt: off
def _parser() -> _Parser:
    parser = _Parser(
        prog="kungfu-bench", epilog=_EXAMPLES, allow_abbrev=False,
        description="Starts a job, times its collectives and checks every result.",
        formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument_group("where").add_argument
    add("-np", "--np", "-n", type=_count(_MOST_RANKS), default=2, metavar="N",
        help="the number of ranks (default: the slots of -H, or 2)")
    add("-H", "--hosts", type=_checked(_host_list), metavar="HOST:SLOTS,...",
        help="the hosts, as for kungfu-run")

    add = (what := parser.add_argument_group("what")).add_argument
    add("--collective", default="all_reduce", metavar="LIST",
        type=_names(COLLECTIVES, p2p=POINT_TO_POINT, **{name: [name] for name in POINT_TO_POINT}),
        help=f"{', '.join(COLLECTIVES)}, or all of these; {', '.join(POINT_TO_POINT)}, "
             "or p2p for these three (default all_reduce)")
    add("--sizes", type=_checked(parse_sizes), default="4,4K,64K,1M,16M,128M", metavar="LIST",
        help="bytes of the largest buffer, as in 4,64K,1M..16M (default %(default)s)")
    add("--model", choices=MODELS, help="a model's gradients, one call for each")
    add("--dtype", choices=DTYPES, default="float32", metavar="TYPE",
        help="%(choices)s (default %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cpu",
        help="cpu (default), or cuda for torch's CUDA tensors")
    add("--parameters", type=_checked(parse_parameters), default="25M", metavar="COUNT",
        help="the rough size of the model of --train (default 25M, or 1M with the next two)")
    add = what.add_mutually_exclusive_group().add_argument
    add("--pipeline", choices=["GPipe", "1F1B"],
        help="with --train: two stages under this schedule of torch.distributed.pipelining")
    add("--straggler", action="store_true",
        help="with --train: make one rank, by default of 4, five times slower")

    add = parser.add_argument_group("contenders").add_argument
    add("--compare", type=_checked(_peers), default=[], metavar="LIST",
        help="peers: gloo, mpi, or mpi=FOLDER for the MPI of another virtual environment; "
             "for p2p also uvloop and zmq; for p2p_latency also grpc; "
             "with --device cuda, gloo and nccl")
    add("--api", default="kf", metavar="LIST",
        type=_names(["kf", "torch", "router"], call=["call"], async_call=["async_call"]),
        help="kf (default), torch for torch.distributed on our backend, or the awaited router; "
             "for p2p_latency also call and async_call: router.call, by its kind of handler")
    add("--strategy", "-strategy", type=_names(STRATEGY_NAMES), metavar="LIST",
        help=f"{', '.join(STRATEGY_NAMES)}, or all")
    add("--arrays", type=_names(["plain", "shared"]), default="plain", metavar="LIST",
        help="plain (default), or shared for those of kf.empty")
    add("--calls", type=_names(["blocking", "named", "async", "busy"]), default="blocking",
        metavar="LIST", help="blocking (default), named, async, or busy: async beside pure Python")
    add("--links", type=_names(["plain", "encrypted"]), default=[], metavar="LIST",
        help="between hosts: plain, or encrypted as by kungfu-run -encrypt")
    add("--compression", type=_names(["none", "int8"]), default="none", metavar="LIST",
        help="of an all-reduce between hosts: none (default), or int8")

    add = parser.add_argument_group("how long").add_argument
    add("--rounds", type=_count(1000), default=5, metavar="N",
        help="turns for each contender (default %(default)s)")
    add("--budget", type=_checked(_duration), default="100ms", metavar="DURATION",
        help="the time for one turn at one size (default 100ms, or 1s with --train)")
    add("--steps", type=_count(10**6), default=6000, metavar="N",
        help="of training, for each optimizer of --convergence (default %(default)s)")
    add("--timeout", type=_checked(_duration), default=300.0, metavar="DURATION",
        help="give up on a start or a turn after this long (default 5m)")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=_checked(_new_file), metavar="FILE", help="also write the results there")
    add("--plot", type=_checked(_plot_file), metavar="FILE",
        help=f"draw time and bandwidth against size: {', '.join(_PLOT_SUFFIXES)}")

    (modes := parser.add_argument_group("other modes")).add_argument(
        "--weights", action="store_true",
        help="time a version's way from a Publisher to its subscribers, also on --limited-links "
             "(default -np 9, and 64M of bfloat16)")
    modes.add_argument(
        "--convergence", action="store_true",
        help="train a small language model with each optimizer, and compare loss, time and bytes "
             "(default -np 4, and --limited-links 100mbit)")
    add = modes.add_mutually_exclusive_group().add_argument
    add("--train", action="store_true",
        help="time training steps under DDP on Gloo, DDP on kungfu and DistributedOptimizer")
    add("--startup", action="store_true", help="time a trivial job, and count sockets")
    add("--elastic", action="store_true",
        help="time the pause of resizes and crashes, with a state of --sizes (default 10M)")
    add("--memory", action="store_true", help="measure extra peak memory (default size 1G)")
    add("--tune", type=_checked(_new_file), metavar="FILE",
        help="write AUTO's thresholds, for kungfu-run -tuning FILE")
    add("--limited-links", type=_checked(parse_rate), metavar="SPEED",
        help="make each rank a network namespace with a link of, say, 1gbit (needs root)")
    modes.add_argument("--round-trip", type=_checked(_duration), metavar="DURATION",
        help="with --limited-links: delay packets, so that a round trip takes, say, 100ms")
    add("--predict", action="store_true", help="run nothing, and price the plans with a model")

    add = parser.add_argument_group("the cluster for --predict").add_argument
    add("--ranks-per-host", type=_count(_MOST_RANKS), metavar="N", help="default 1, without -H")
    add("--latency", type=_checked(parse_duration), default=25e-6, metavar="DURATION",
        help="between hosts (default 25us)")
    add("--bandwidth", type=_checked(parse_rate), default="10gbit", metavar="SPEED",
        help="of a host's link (default %(default)s)")
    add("--local-latency", type=_checked(parse_duration), default="1us", metavar="DURATION",
        help="within a host (default %(default)s)")
    add("--local-bandwidth", type=_checked(parse_rate), default="10GB/s", metavar="SPEED",
        help="of a rank within its host (default %(default)s)")
    return parser
# fmt: on


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser so that argparse shows its ValueError's message, and not a generic one."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= most:
            raise ValueError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return _checked(parse)


def _names(known: Collection[str], **groups: Collection[str]) -> Callable[[str], list[str]]:
    meanings = {name.lower(): [name] for name in known} | groups | {"all": known}

    def parse(text: str) -> list[str]:
        names: list[str] = []
        for word in text.split(","):
            if (meaning := meanings.get(word.strip().lower().replace("-", "_"))) is None:
                raise ValueError(f"{word!r} is not one of {', '.join([*known, *groups])} or all")
            names += meaning
        return list(dict.fromkeys(names))

    return _checked(parse)


def _peers(text: str) -> list[str]:
    peers = []
    for word in text.split(","):
        name, equals, folder = word.strip().partition("=")
        known = ("mpi",) if folder else () if equals else _PEERS
        if name.lower() not in known:
            raise ValueError(f"{word!r} is not gloo, mpi, mpi=FOLDER, nccl, uvloop, zmq or grpc")
        peers.append(f"mpi={folder}" if folder else name.lower())
    return list(dict.fromkeys(peers))


def _host_list(text: str) -> str:
    parse_hosts(text)
    return text


def _duration(text: str) -> float:
    if not 0 < (seconds := parse_duration(text)) <= 24 * 3600:
        raise ValueError(f"{text!r} must be above zero and at most 24h")
    return seconds


def _new_file(text: str) -> Path:
    """Parses an output path, and refuses an unwritable one before anything is measured."""
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        raise ValueError(f"{text!r} is a folder. Name a file")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{str(path.parent)!r} is not a folder that you can write to")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{text!r} is not an ordinary file")
    return path


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"{text!r} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError(f"plots need Matplotlib: {pip_command('matplotlib')}")
    return _new_file(text)

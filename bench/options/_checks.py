"""Parses the command line, and refuses what makes no sense."""

import os
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.options._flags import DEFAULTS, FLAGS, MOST_RANKS, PASSED_ON, PLACING
from kungfu.bench.units import parse_sizes
from kungfu.bench.workload import COLLECTIVES, DTYPES, ELEMENTWISE, POINT_TO_POINT, REDUCING
from kungfu.cli.flags import Flag, LaunchOptions, parse_flags
from kungfu.cluster.environment import discover_job

Options = SimpleNamespace

_MOST_NAMESPACES = 64
_LONGEST_ROUND_TRIP = 1
_AWAITED = ("router", "uvloop", "zmq")
_CALLED = ("call", "async_call", "grpc")
# These start one job after another, or make hosts of their own.
_NEEDING_ONE_COMMAND = ("convergence", "limited_links", "elastic", "startup", "memory", "predict")

_SIZES = ("sizes", "minbytes", "maxbytes", "factor")
_CASES = (*_SIZES, "model", "dtype", "collective", "op")
_CONTENDERS = ("strategy", "arrays", "calls", "links", "compression", "compare")
_NETWORK = ("ranks_per_host", "latency", "bandwidth", "local_latency", "local_bandwidth")
# The options that mean something in each mode, beside the hosts, --json, --csv and --timeout.
_USED_BY = {
    "time": {*_CASES, *_CONTENDERS, "api", "device", "rounds", "budget", "plot"},
    "convergence": {"steps", "plot"},
    "weights": {*_SIZES, "dtype", "rounds"},
    "limited_links": {*_CASES, *_CONTENDERS, "rounds", "budget", "plot", "latency", "overhead"},
    "elastic": {*_SIZES, "rounds"},
    "startup": {"strategy", "compare", "rounds"},
    "memory": {*_CASES, *_CONTENDERS},
    "straggler": {"parameters", "rounds", "budget"},
    "pipeline": {"parameters", "rounds", "budget"},
    "train": {"parameters", "rounds", "budget"},
    "tune": {"dtype", "rounds", "budget", "plot"},
    "predict": {*_CASES, *_NETWORK, "overhead", "strategy", "compression", "plot"},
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
    "predict": {"strategy": "AUTO,RING,HALVING_DOUBLING,BINARY_TREE_STAR"},
}


def parse_options(argv: Sequence[str]) -> Options:
    passed_on: list[str] = []

    def pass_on(flag: Flag, text: str) -> Any:
        passed_on.append(f"-{flag.names.split()[0]}={text}")
        return flag.parse(text)

    flags = [
        flag._replace(parse=partial(pass_on, flag)) if name in PASSED_ON else flag
        for name, flag in FLAGS.items()
    ]
    given, rest = parse_flags(flags, argv, {})
    if rest:
        raise BenchUsageError(f"{rest[0]!r} is not a flag. It takes no program. See --help")
    mode = _choose_mode(Options(**dict.fromkeys(FLAGS) | given))
    texts = DEFAULTS | _DEFAULTS_BY_MODE.get(mode, {})
    defaults = {name: FLAGS[name].parse(text) for name, text in texts.items()}
    values: dict[str, Any] = dict.fromkeys(FLAGS) | {"compare": [], "links": []} | defaults | given
    options = Options(**values, mode=mode, argv=list(argv), passed_on=passed_on)
    options.sizes = _choose_sizes(options, "sizes" in given)
    options.bandwidth = options.limited_links or options.bandwidth
    _place_ranks(options, given)
    _check_cases(options)
    _check_contenders(options)
    _check_device(options)
    _check_ranks(options)
    return options


def _choose_mode(given: Options) -> str:
    if (given.straggler or given.pipeline) and not given.train:
        raise BenchUsageError(f"--{'straggler' if given.straggler else 'pipeline'} needs --train")
    named = [mode for mode in _USED_BY if getattr(given, mode, None)]
    mode, *others = [each for each in named if each != "tune" or not given.strategy] or ["time"]
    base = "train" if mode in ("straggler", "pipeline") else "limited_links"
    if extra := set(others) - {base}:
        raise BenchUsageError(f"{_flag(mode)} is not allowed with {_flag(min(extra))}")
    if given.tune and given.strategy and (mode != "time" or len(given.strategy) < 2):
        raise BenchUsageError("--tune with --strategy needs two or more of those, and no mode")
    if given.round_trip and not (given.limited_links or given.convergence):
        raise BenchUsageError("--round-trip needs --limited-links")
    if given.round_trip and given.latency is not None:
        raise BenchUsageError("--round-trip takes the place of --latency. Leave one out")
    if given.round_trip and given.round_trip > _LONGEST_ROUND_TRIP:
        raise BenchUsageError(f"--round-trip is at most {_LONGEST_ROUND_TRIP}s. Try 100ms")
    for name in sorted(set().union(*_USED_BY.values()) - _USED_BY[mode]):
        if getattr(given, name) is not None:
            needed = _flag(next(each for each in reversed(_USED_BY) if name in _USED_BY[each]))
            fault = f"needs {needed}" if mode == "time" else f"has no effect with {_flag(mode)}"
            raise BenchUsageError(f"{_flag(name)} {fault}. Leave it out")
    return mode


def _choose_sizes(options: Options, has_list: bool) -> list[int]:
    text, first, last = options.sizes, options.minbytes, options.maxbytes
    if (first or last) and has_list:
        raise BenchUsageError("-b and -e take the place of --sizes. Leave that out")
    if first or last:
        text = f"{first or 4}..{last or max(first, 128 << 20)}"
    elif options.model and not has_list:
        return []
    try:
        return parse_sizes(text, options.factor)
    except ValueError as error:
        raise BenchUsageError(f"bad sizes: {error}") from None


def _place_ranks(options: Options, given: dict[str, Any]) -> None:
    """Sets `launch`, `np`, and `job` if another launcher has started a copy of us as each rank."""
    for_launcher = {name: given[name] for name in PLACING + PASSED_ON if name in given}
    launch = options.launch = LaunchOptions((), **for_launcher)
    options.hosts, job = launch.hosts, discover_job(os.environ)
    options.job = job if job.size > 1 and not launch.started_on_each_host else None
    if options.job:
        if for_launcher or given.get("np", job.size) != job.size:
            raise BenchUsageError(
                f"{job.launcher} has started {job.size} copies of this command, which are the "
                "ranks. Leave out -np and kungfu-run's other flags, or start one copy"
            )
        options.np = job.size
    elif options.hosts and "np" not in given:
        options.np = sum(host.slots for host in options.hosts)
    launch.size = options.np = options.np or 2
    if options.job or (launch.started_on_each_host and len(options.hosts) > 1):
        name = "limited_links" if options.limited_links else options.mode
        has_mpi = any(peer.startswith("mpi") for peer in options.compare)
        if name in _NEEDING_ONE_COMMAND or has_mpi:
            raise BenchUsageError(
                f"{'--compare mpi' if has_mpi else _flag(name)} needs a single command. Run one, "
                "with -H or -hostfile, and without -self, -nic or srun"
            )


def _check_cases(options: Options) -> None:
    if options.model and not set(options.collective) <= set(ELEMENTWISE):
        raise BenchUsageError(f"--model runs only with --collective {', '.join(ELEMENTWISE)}")
    if options.op != ["sum"] and not set(options.collective) & set(REDUCING):
        raise BenchUsageError(f"--op needs one of --collective {', '.join(REDUCING)}")
    if "avg" in options.op and (options.compare or "float" not in options.dtype):
        raise BenchUsageError("--op avg needs a float --dtype, and no peers. List the other ops")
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
        if "float" not in options.dtype or options.op != ["sum"]:
            raise BenchUsageError("--compression needs a float --dtype, and --op sum")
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
    if options.np > MOST_RANKS:
        raise BenchUsageError(f"there are {options.np} slots. Give -np, at most {MOST_RANKS}")
    if options.hosts and (options.limited_links or options.ranks_per_host):
        flag = "--limited-links" if options.limited_links else "--ranks-per-host"
        raise BenchUsageError(f"{flag} lays out hosts of its own. Leave out -H")
    if options.limited_links and not 2 <= options.np <= _MOST_NAMESPACES:
        raise BenchUsageError(f"--limited-links takes -np from 2 to {_MOST_NAMESPACES}")
    if options.pipeline and options.np != 2:
        raise BenchUsageError("--pipeline has two stages. Use -np 2")
    if options.mode in ("tune", "predict", "straggler", "elastic", "weights") and options.np < 2:
        raise BenchUsageError(f"{_flag(options.mode)} needs -np 2 or more")


def check_outputs(options: Options) -> None:
    """Refuses an unwritable file before anything is measured."""
    paths = [path for path in (options.json, options.csv, options.plot, options.tune) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise BenchUsageError("two of --json, --csv, --plot and --tune name the same file")
    for path in paths:
        if os.path.isdir(path):
            raise BenchUsageError(f"{str(path)!r} is a folder. Name a file")
        if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise BenchUsageError(f"{str(path.parent)!r} is not a folder that you can write to")
        if os.path.exists(path) and not os.path.isfile(path):
            raise BenchUsageError(f"{str(path)!r} is not an ordinary file")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

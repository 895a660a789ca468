"""Turns options into the layout, the libraries, the variants and the cases of a run."""

import itertools

import psutil

from kungfu.bench._cases import ELEMENTWISE, Case
from kungfu.bench._contenders import Variant
from kungfu.bench._errors import UsageError
from kungfu.bench._layout import Layout
from kungfu.bench._libraries import Gloo, KungFu, Library
from kungfu.bench._mpi import Mpi
from kungfu.bench._options import Options
from kungfu.bench._units import spell_size
from kungfu.cluster.hosts import Host, parse_hosts


def layout_of(options: Options) -> Layout:
    hosts = parse_hosts(options.hosts) if options.hosts else [Host("127.0.0.1", options.np)]
    return Layout.fill(options.np, hosts, options.hosts)


def libraries_of(options: Options) -> list[Library]:
    """KungFu comes first."""
    libraries: list[Library] = [KungFu()]
    for peer in options.compare:
        library = Gloo() if peer == "gloo" else Mpi(peer.partition("=")[2] or None)
        if namesakes := sum(other.name.startswith(library.name) for other in libraries):
            library.name += f" #{namesakes + 1}"
        libraries.append(library)
    return libraries


def variants_of(options: Options, library: Library) -> list[Variant]:
    if not isinstance(library, KungFu):
        return [Variant()]
    choices = itertools.product(options.strategy or [None], options.arrays, options.calls)
    return [Variant(strategy, arrays, calls) for strategy, arrays, calls in choices]


def cases_of(options: Options) -> list[Case]:
    cases = []
    for name in options.collective:
        cases += [Case.of_size(name, options.dtype, size, options.np) for size in options.sizes]
        if options.model:
            cases.append(Case.of_model(name, options.dtype, options.model))
    return list(dict.fromkeys(cases))


def require_memory(cases: list[Case], layout: Layout, sets_of_buffers: int) -> None:
    for case in cases:
        arrays = case.repeats * (1 if case.collective in ELEMENTWISE else 2)
        needed = case.nbytes * arrays * layout.ranks * sets_of_buffers
        require_free_memory(f"{case.collective} of {case.label}", needed, layout, "--sizes")


def require_free_memory(what: str, needed: int, layout: Layout, flags: str) -> None:
    """Refuses what cannot fit here, before the kernel would kill something for it."""
    available = psutil.virtual_memory().available
    if layout.outward_address is None and needed > available:
        raise UsageError(
            f"{what} needs up to {spell_size(needed)} of memory for all ranks and contenders, "
            f"but {spell_size(available)} is free. Lower {flags}"
        )

"""Operations that change a group rather than move data."""

from kungfu.collective.engine import Engine
from kungfu.collective.operations import Operation, Request
from kungfu.collective.operations._signature import Signature
from kungfu.collective.programs import Compiler, name_choice
from kungfu.collective.strategies import StrategyChoice, resolve_strategy
from kungfu.collective.strategies._tuning import Tuning


def check_tuning(tuning: Tuning | None) -> Tuning:
    if not isinstance(tuning, Tuning | None):
        raise TypeError(f"tuning is a Tuning, as from Tuning.load(path), not {tuning!r}")
    return tuning or Tuning()


def announce(call: str, detail: str, timeout: float | None) -> Operation[int]:
    """A barrier at which all must have the same `detail`. Returns a number that is its alone."""
    return (yield Request(Signature(call, detail=detail), timeout=timeout))


def switch_strategy(
    engine: Engine, choice: StrategyChoice, tuning: Tuning | None, timeout: float | None
) -> Operation[None]:
    strategy = resolve_strategy(choice, engine.layout.size)
    tuning = engine.compiler.tuning if tuning is None else check_tuning(tuning)
    yield from announce("set_strategy", name_choice(strategy, tuning), timeout)
    engine.compiler = Compiler(engine.layout, strategy, tuning)
    engine.shortcuts.clear()

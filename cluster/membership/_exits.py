"""Exit statuses, in which a negative one is a signal, and the rank to blame for a fixed job."""

import signal
from collections.abc import Collection, Mapping, Sequence

from kungfu.cluster.membership._record import Outcome


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = " (often the kernel's answer to running out of memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def blame(
    first_failed: int,
    exits: Mapping[int, int],
    lost: Mapping[int, Collection[int]],
    hosts: Sequence[str],
    states: Mapping[int, str] | None = None,
) -> Outcome:
    """Follows who lost whom from the first rank seen to fail, which is often only a victim.

    `exits` holds only the ranks that ended by themselves. What the others report may be the
    result of stopping the job, so it does not count. `hosts[rank]` is that rank's host, and
    `states` says what is known of ranks that still run, such as "stopped by a signal".
    """
    trail = [first_failed]
    for rank in trail:
        if rank in exits:
            trail += [r for r in sorted(lost.get(rank, ())) if r not in trail and r < len(hosts)]
    roots = [rank for rank in trail if rank not in exits or not lost.get(rank)]
    # One that failed is a better explanation than one that finished or fell silent.
    culprit = min(roots, key=lambda rank: not exits.get(rank), default=first_failed)
    name = f"rank {culprit} on {hosts[culprit]}"
    if exits.get(culprit):
        message = f"{name} {describe_status(exits[culprit])}"
        if culprit != first_failed:
            message += f", and rank {first_failed} failed because of that"
        return Outcome(shell_status(exits[culprit]), message)
    state = (states or {}).get(culprit, "lost")
    what = "exited with status 0 while others needed it" if culprit in exits else f"was {state}"
    victim = f"rank {first_failed} {describe_status(exits[first_failed])}"
    return Outcome(shell_status(exits[first_failed]), f"{name} {what}, so {victim}")

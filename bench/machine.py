"""Names this machine's processor. An MPI's ranks import it, so it needs nothing else."""

import platform
from pathlib import Path

__all__ = ["processor"]


def processor() -> str:
    """With its family and model, since a virtual machine may give only the brand."""
    first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    facts = {key.strip(): value.strip() for key, _, value in pairs}
    numbers = [f"{key} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts]
    return f"{facts.get('model name', platform.machine())} ({', '.join(numbers)})"

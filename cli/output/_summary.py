"""The summary of arguments, environment and interfaces at the start, with secrets hidden."""

import os
import re
import shlex

from kungfu.cli.agent import interface_addresses
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.output._console import Console


def print_summary(options: LaunchOptions, console: Console) -> None:
    if options.quiet:
        return
    lines = [f"command: {_hide_secrets(shlex.join(_without_exported_values(options)))}"]
    for name, value in sorted(os.environ.items()):
        if name.startswith(("KUNGFU_", "CUDA_", "NCCL_", "OMP_")):
            secret = re.search("SECRET|PASSWORD|TOKEN", name)
            lines.append(f"environment: {name}={'***' if secret else _hide_secrets(value)}")
    interfaces = [f"{name} {' '.join(a)}" for name, a in interface_addresses().items() if a]
    console.info("\n".join([*lines, f"interfaces: {', '.join(interfaces)}"]))


def _hide_secrets(text: str) -> str:
    """Removes the password of any URL."""
    text = re.sub(r"(?<=://)\S*@", "***@", text)
    return re.sub(r"(?<=[?&]password=)[^&\s']*", "***", text)


def _without_exported_values(options: LaunchOptions) -> list[str]:
    """The command line without the values of -x, which is how tokens get to workers."""
    words = list(options.argv)
    for name, value in options.exports:
        setting = f"{name}={value}"
        words = [w.removesuffix(value) + "..." if w.endswith(setting) else w for w in words]
    return words

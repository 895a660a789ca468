"""Where output goes: the workers' streams, the launcher's own messages, and their log files."""

import asyncio
import os
import re
import shlex
import time
from collections.abc import Callable

from kungfu.cli._errors import CommandLineError
from kungfu.cli.agent import interface_addresses
from kungfu.cli.flags import LOG_LEVELS, LaunchOptions
from kungfu.cli.output._lines import LineBuffer, LinePrefixer
from kungfu.cli.output._writer import OutputWriter

# `print` writes a line in pieces. Wait this long for the rest before showing a part.
_HOLD, _PROMPT_HOLD = 1.0, 0.02
_COLOURS = (32, 34, 33, 36, 35)


class Console:
    """The launcher's stdout, stderr and log files. `on_change` hears of congestion and errors."""

    def __init__(self, options: LaunchOptions, on_change: Callable[[], None]) -> None:
        self._options = options
        self.has_lost_output = False
        self._log = None
        self._worker_logs: dict[str, LogFile] = {}  # A restarted worker adds to its old files.
        if options.log_directory or options.log_file:
            path = os.path.join(options.log_directory or ".", options.log_file or "")
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if options.log_file:
                    open(path, "wb").close()
                    self._log = LogFile(path, self)
            except OSError as error:
                raise CommandLineError(f"cannot write logs to {path}: {error.strerror}") from error
        stdout = stderr = OutputWriter(1, on_change), LinePrefixer()
        # After `2>&1` and on a terminal they are one place, where order and line ends matter.
        if not os.path.sameopenfile(1, 2):
            stderr = OutputWriter(2, on_change), LinePrefixer()
        self._destinations = {"stdout": stdout, "stderr": stderr}
        self.writers = {stdout[0], stderr[0]}

    @property
    def congested(self) -> bool:
        return any(writer.congested for writer in self.writers)

    def debug(self, text: str) -> None:
        self._log_message("DEBUG", "stdout", text)

    def info(self, text: str) -> None:
        self._log_message("INFO", "stdout", text)

    def warn(self, text: str) -> None:
        self._log_message("WARN", "stderr", text)

    def note_lost_output(self, place: str, error: OSError) -> None:
        self.has_lost_output = True
        self.warn(f"cannot write {place}: {error.strerror}. The job goes on, but will exit with 1")

    def error(self, text: str) -> None:
        self._log_message("ERROR", "stderr", text)

    def print_summary(self) -> None:
        """Shows the arguments, environment and interfaces, with secrets hidden."""
        if self._options.quiet:
            return
        lines = [f"command: {_hide_secrets(shlex.join(_without_exported_values(self._options)))}"]
        for name, value in sorted(os.environ.items()):
            if name.startswith(("KUNGFU_", "CUDA_", "NCCL_", "OMP_")):
                secret = re.search("SECRET|PASSWORD|TOKEN", name)
                lines.append(f"environment: {name}={'***' if secret else _hide_secrets(value)}")
        interfaces = [f"{name} {' '.join(a)}" for name, a in interface_addresses().items() if a]
        self.info("\n".join([*lines, f"interfaces: {', '.join(interfaces)}"]))

    def _log_message(self, level: str, stream: str, text: str) -> None:
        if LOG_LEVELS.index(level) < LOG_LEVELS.index(self._options.log_level):
            return
        prefix, data = f"[{level[0]}] ".encode(), os.fsencode(text + "\n")
        if self._log:
            self._log.write(LinePrefixer().render(self, prefix, data))
        self.show(stream, self, prefix, data)

    def show(self, stream: str, source: object, prefix: bytes, text: bytes) -> None:
        writer, prefixer = self._destinations[stream]
        writer.write(prefixer.render(source, prefix, text))

    def finish(self, stream: str, source: object) -> None:
        writer, prefixer = self._destinations[stream]
        writer.write(prefixer.finish(source))

    def open_stream(
        self, label: str, stream: str, colour: int, log_name: str | None
    ) -> "WorkerStream":
        prefix, log = None, None
        if self._options.echo:
            coloured = os.isatty(self._destinations[stream][0].descriptor)
            coloured = coloured and not os.environ.get("NO_COLOR")
            coloured = coloured and os.environ.get("TERM") != "dumb"
            name = f"\x1b[1;{_COLOURS[colour % len(_COLOURS)]}m{label}\x1b[m" if coloured else label
            prefix = f"[{name}::{stream}] ".encode()
        if self._options.log_directory:
            path = os.path.join(self._options.log_directory, f"{log_name or label}.{stream}.log")
            log = self._worker_logs.setdefault(path, LogFile(path, self))
        return WorkerStream(self, stream, prefix, log, self._options.timestamps)

    def close(self) -> None:
        for writer in self.writers:
            writer.close()


class LogFile:
    """A log file. It is made on the first write, and not kept open: a job may have thousands."""

    def __init__(self, path: str, console: Console) -> None:
        self._path = path
        self._console = console
        self._mode: str | None = "wb"

    def write(self, data: bytes) -> None:
        if self._mode is None:
            return
        try:
            with open(self._path, self._mode) as file:
                file.write(data)
            self._mode = "ab"
        except OSError as error:
            self._mode = None
            self._console.note_lost_output(self._path, error)


class WorkerStream:
    """One worker's stdout or stderr."""

    def __init__(
        self, console: Console, name: str, prefix: bytes | None, log: LogFile | None, is_dated: bool
    ) -> None:
        self.shows_prompts = False
        self._is_dated = is_dated
        self._console = console
        self._name = name
        self._prefix = prefix
        self._log = log
        self._buffer = LineBuffer()
        self._timer: asyncio.TimerHandle | None = None

    def write(self, data: bytes) -> None:
        if self._log:
            self._log.write(data)
        if self._prefix is not None:
            self._show(self._buffer.feed(data))
            if self._buffer.held and self._timer is None:
                hold = _PROMPT_HOLD if self.shows_prompts else _HOLD
                self._timer = asyncio.get_running_loop().call_later(hold, self._show_held)

    def end_line(self) -> None:
        self._show(self._buffer.release(final=True))
        self._console.finish(self._name, self)

    def _show_held(self) -> None:
        if self._console.congested:  # The rest of the line is only waiting for us.
            self._timer = asyncio.get_running_loop().call_later(_HOLD, self._show_held)
        else:
            self._timer = None
            self._show(self._buffer.release())

    def _show(self, text: bytes) -> None:
        if text and self._prefix is not None:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            date = time.strftime("%F %T ").encode() if self._is_dated else b""
            self._console.show(self._name, self, date + self._prefix, text)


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

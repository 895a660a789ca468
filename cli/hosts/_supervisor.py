"""Starts, watches and stops processes on any hosts. It knows nothing of ranks or stores."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from kungfu.cli._errors import LaunchError
from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._host_agent import Machine, Worker
from kungfu.cli.job._blame import Verdict
from kungfu.cli.output._console import Console
from kungfu.cli.output._timeline import Timeline
from kungfu.cluster.hosts import Host

T = TypeVar("T")

NOTICE_AFTER = 10.0

# An agent needs at most 3.5 s to get to SIGKILL, and waits 5 s more for that to work.
_STOP_TIMEOUT = 9.0
# After an interrupt, output that nobody takes for this long is dropped.
_OUTPUT_PATIENCE = 1.0
# A second Ctrl-C kills at once. One this soon is only the first, passed on by a wrapper.
_ECHO = 0.1


class Supervisor:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.console = Console(options, self._on_output_change)
        self.timeline: Timeline | None = None
        self.machines: list[Machine] = []
        self.ended: list[Worker] = []
        """The workers that ended by themselves, in the order that we heard of it."""
        self.on_end: Callable[[Worker], object] = lambda worker: None
        self.on_sigterm: Callable[[], object] | None = None
        """While this is set, SIGTERM does not stop the job."""
        self.aborted: Verdict | None = None
        self._changed = asyncio.Event()
        self._paused = False
        self._interrupted_at: float | None = None
        self._worker_numbers = itertools.count()
        self._broken_outlets: set[int] = set()
        self._suspending: asyncio.Task[None] | None = None

    async def run(self, job: Callable[[], Awaitable[Verdict]]) -> int:
        """Runs `job`, leaves no process behind, and returns the exit status."""
        with self._signals_handled(), contextlib.closing(self.console):
            timer = None
            if self.options.timeout:
                reason = f"the job reached its -timeout of {self.options.timeout:g}s"
                delay = self.options.delay + self.options.timeout
                timer = asyncio.get_running_loop().call_later(delay, self._interrupt, reason)
            try:
                if self.options.timeline:
                    self.timeline = Timeline(self.options.timeline, self.console.warn)
                await self.wait_unless_aborted(lambda: False, self.options.delay)
                verdict = await job()
            except LaunchError as error:
                verdict = Verdict(error.status, str(error))
            finally:
                await self.stop()
                if self.timeline is not None:
                    self.timeline.close()
            if verdict.message:
                self.console.error(verdict.message)
            flushed = await self._flush_output()
            if timer is not None:
                timer.cancel()
            return verdict.status or int(not flushed or self.console.has_lost_output)

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def wait_unless_aborted(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> bool:
        await self.wait(lambda: self.aborted or condition(), timeout)
        if self.aborted:
            raise LaunchError(self.aborted.message, self.aborted.status)
        return bool(condition())

    async def wait_for_change(self, timeout: float) -> None:
        changed = self._changed
        await self.wait_unless_aborted(changed.is_set, timeout)

    async def wait_for_hosts(self, missing: Callable[[], list[str]], advice: str) -> None:
        """Waits until no host is missing, and says which ones are."""
        limit = self.options.start_timeout or float("inf")
        waited, step = 0.0, NOTICE_AFTER
        while not await self.wait_unless_aborted(lambda: not missing(), min(step, limit - waited)):
            waited, step = min(waited + step, limit), 60.0
            names = ", ".join(missing())
            if waited >= limit:
                raise LaunchError(
                    f"gave up after {waited:g}s (-start-timeout) waiting for {names}. {advice}"
                )
            self.console.warn(f"still waiting for {names} after {waited:g}s. {advice}")

    async def off_the_loop(self, action: Callable[[], T]) -> T:
        """For name look-ups, which can outlast the user's patience and cannot be interrupted."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        loop = asyncio.get_running_loop()

        def work() -> None:
            try:
                result.set_result(action())
            except Exception as error:
                result.set_exception(error)
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(self.notify)

        threading.Thread(target=work, name="kungfu-resolver", daemon=True).start()
        await self.wait_unless_aborted(result.done)
        return result.result()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until its caller cancels it. The job does not go on without it."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.abort(Verdict(1, "".join(traceback.format_exception(error)).strip()))

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    def abort(self, verdict: Verdict) -> None:
        self.aborted = self.aborted or verdict
        self.notify()

    async def connect(self, host: Host, remote: bool) -> Machine:
        machine = Machine(host, remote, self)
        self.machines.append(machine)
        await machine.open()
        return machine

    def start(self, machine: Machine, worker: Worker) -> int:
        """Returns the number by which the agent knows it."""
        machine.start(number := next(self._worker_numbers), worker)
        return number

    def begin_stopping(self) -> None:
        for machine in self.machines:
            machine.stop()

    async def stop(self) -> None:
        self.begin_stopping()
        await self.wait(self._all_closed, _STOP_TIMEOUT)
        for machine in self.machines:
            machine.abandon()
        await self.wait(self._all_closed, 1.0)

    def start_afresh(self) -> None:
        """After `stop`, for another start of the same job."""
        self.machines, self.ended = [], []
        self.on_end = lambda worker: None

    def _all_closed(self) -> bool:
        return all(machine.closed for machine in self.machines)

    @contextlib.contextmanager
    def _signals_handled(self) -> Iterator[None]:
        handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
                handlers[number] = self._on_stop_signal
            handlers[signal.SIGUSR1] = handlers[signal.SIGUSR2] = self._forward
            handlers[signal.SIGTSTP] = self._on_suspend_signal
            if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
                del handlers[signal.SIGHUP]
        loop = asyncio.get_running_loop()
        previous = {number: signal.getsignal(number) for number in handlers}
        for number, handler in handlers.items():
            loop.add_signal_handler(number, handler, number)
        try:
            yield
        finally:
            for number, earlier in previous.items():
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _on_stop_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGTERM and self.on_sigterm is not None:
            self.on_sigterm()
            return
        again = time.monotonic() > (self._interrupted_at or float("inf")) + _ECHO
        if again and number == signal.SIGINT:
            for machine in self.machines:
                machine.stop(at_once=True)
        self._interrupt(f"the launcher was stopped by {number.name}")

    def _interrupt(self, reason: str) -> None:
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self.abort(Verdict(1, reason))

    def _forward(self, number: signal.Signals) -> None:
        for machine in self.machines:
            machine.send("signal", name=number.name)

    def _on_suspend_signal(self, number: signal.Signals) -> None:
        if self._suspending is None or self._suspending.done():
            self._suspending = asyncio.create_task(self._suspend())

    async def _suspend(self) -> None:
        """Ctrl-Z and `fg` act on the whole job."""
        for machine in self.machines:
            machine.suspend()
        await self.wait(lambda: all(machine.suspended for machine in self.machines), 2.0)
        os.kill(os.getpid(), signal.SIGSTOP)
        for machine in self.machines:
            machine.resume()

    def _on_output_change(self) -> None:
        if self._paused != self.console.congested:
            self._paused = not self._paused
            for machine in self.machines:
                machine.send("pause", paused=self._paused)
        for outlet in self.console.outlets:
            if outlet.error is None or outlet.descriptor in self._broken_outlets:
                continue
            self._broken_outlets.add(outlet.descriptor)
            name = "stdout" if outlet.descriptor == 1 else "stderr"
            if self.options.log_directory:
                self.console.warn(f"cannot write {name}: {outlet.error.strerror}. The job goes on")
            elif isinstance(outlet.error, BrokenPipeError):
                # As in any pipeline: after `| head`, nobody wants the rest.
                self.abort(Verdict(128 + signal.SIGPIPE, f"the reader of {name} went away"))
            else:
                self.console.note_lost_output(name, outlet.error)
        self.notify()

    async def _flush_output(self) -> bool:
        """Like any program, waits for a pager for as long as the user leaves it open."""
        while waiting := [outlet for outlet in self.console.outlets if outlet.unwritten]:
            progress = max(outlet.last_progress for outlet in waiting)
            if self._interrupted_at and time.monotonic() > progress + _OUTPUT_PATIENCE:
                return False
            await self.wait(lambda: not any(outlet.unwritten for outlet in waiting), 0.25)
        return True

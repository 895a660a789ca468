"""Runs a command's event loop: its agents, output, signals and exit status."""

import asyncio
import contextlib
import math
import os
import resource
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli.agent import explain_limit
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.hosts import HostAgent, WorkerProcess
from kungfu.cli.output import Console
from kungfu.cluster.hosts import Host
from kungfu.native.timeline import Timeline
from kungfu.transport.threads import complete_on_thread

T = TypeVar("T")

_NOTICE_AFTER = 10.0
_GRACE_NOTICE_AFTER = 2.0
# By default, sshd drops logins beyond ten unfinished ones. That limit counts when all hosts are
# behind one gateway.
_LOGINS_AT_ONCE = 10
_SSH_ADVICE = "Check that it is up, and that ssh logs in to it without a prompt."
# Beyond the grace period, an agent lingers for 0.5 s, and waits 5 s for SIGKILL to work.
_KILL_TIMEOUT = 6.0
# After an interrupt, output that nobody takes for this long is dropped.
_OUTPUT_TIMEOUT = 1.0
# A second signal kills at once. One this soon is only the first, passed on by a wrapper.
_SAME_INTERRUPT = 0.1
_THREADS = 8
_WORKING_MEMORY = 32 << 20

PREEMPTED = "the launcher was stopped by SIGTERM"


def supervise(body: Callable[["Supervisor"], Awaitable[None]], options: LaunchOptions) -> int:
    """Runs `body`, which fails by raising `LaunchError`. Leaves no process. Returns a status."""

    async def run() -> int:
        return await Supervisor(options).run(body)

    _check_address_space()
    # Each host and each rank takes descriptors here, and a thousand is a common soft limit.
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return asyncio.run(run())


def _check_address_space() -> None:
    """Running out of it later would show as any error of any library."""
    limit, stack = (resource.getrlimit(r)[0] for r in (resource.RLIMIT_AS, resource.RLIMIT_STACK))
    if limit == resource.RLIM_INFINITY:
        return
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    needed = used + _THREADS * max(stack, 2 << 20) + _WORKING_MEMORY
    if limit < needed:
        raise LaunchError(
            f"ulimit -v is {limit >> 10}, and the launcher alone needs {needed >> 10}. Raise it"
        )


class Supervisor:
    """A command's agents, output and signals. Its tasks `wait` for conditions, and `notify`."""

    def __init__(self, options: LaunchOptions) -> None:
        self.options = options
        self.console = Console(options, self._on_output_change)
        self.timeline: Timeline | None = None
        self.agents: list[HostAgent] = []
        self.exited: list[WorkerProcess] = []
        """The workers that ended by themselves, in the order that we heard of it."""
        self.on_sigterm: Callable[[], None] | None = None
        """While this is set, SIGTERM does not stop the job."""
        self.aborted: LaunchError | None = None
        self.is_preempted = False
        """Whether a SIGTERM from outside ends the job, so that workers get time to save."""
        self.changed = asyncio.Event()
        """The next `notify` sets it, and puts another in its place."""
        self._loop = asyncio.get_running_loop()
        self._paused = False
        self._interrupted_at: float | None = None
        self._signalled_at = math.inf
        self._broken_writers: set[int] = set()
        self._suspending: asyncio.Task[None] | None = None

    async def run(self, body: Callable[["Supervisor"], Awaitable[None]]) -> int:
        with self._signals_handled(), contextlib.closing(self.console):
            failure = None
            if self.options.timeout:
                reason = f"the job reached its -timeout of {self.options.timeout:g}s"
                delay = self.options.delay + self.options.timeout
                self._loop.call_later(delay, self._interrupt, reason)
            try:
                if self.options.timeline:
                    self.timeline = _open_timeline(self.options.timeline, self.console)
                await self.wait_unless_aborted(lambda: False, self.options.delay)
                await body(self)
            except LaunchError as error:
                failure = error
            finally:
                await self.stop()
                if self.timeline is not None and not self.timeline.close():
                    self.console.has_lost_output = True
            if failure:
                self.console.error(str(failure))
            flushed = await self._flush_output()
            return failure.status if failure else int(not flushed or self.console.has_lost_output)

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns whether `condition` came true. Time spent suspended hardly counts."""
        left = math.inf if timeout is None else timeout
        while left > 0 and not condition():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if timeout is None else min(left, 1.0)):
                    while not condition():
                        await self.changed.wait()
                    return True
            left -= 1.0
        return bool(condition())

    async def wait_unless_aborted(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> bool:
        await self.wait(lambda: self.aborted or condition(), timeout)
        if self.aborted:
            raise self.aborted
        return bool(condition())

    async def wait_for_hosts(self, missing: Callable[[], list[str]], advice: str) -> None:
        """Waits until no host is missing, and says which ones are."""
        limit = self.options.start_timeout or float("inf")
        waited, step = 0.0, _NOTICE_AFTER
        while not await self.wait_unless_aborted(lambda: not missing(), min(step, limit - waited)):
            waited, step = min(waited + step, limit), 60.0
            names = ", ".join(missing())
            if waited >= limit:
                raise LaunchError(
                    f"gave up after {waited:g}s (-start-timeout) waiting for {names}. {advice}"
                )
            self.console.warn(f"still waiting for {names} after {waited:g}s. {advice}")

    async def run_in_thread(self, action: Callable[[], T]) -> T:
        """Runs a blocking call, such as a name look-up, which an abort does not wait for."""
        result: Future[T] = self.new_future()
        complete_on_thread(result, action, "kungfu-blocking-call")
        await self.wait_unless_aborted(result.done)
        return result.result()

    def new_future(self) -> Future[T]:
        """A future that any thread may complete, which then wakes the waiting tasks."""
        future: Future[T] = Future()
        future.add_done_callback(lambda _: self.call_from_thread(self.notify))
        return future

    def call_from_thread(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until its caller cancels it. The job does not go on without it."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                trace = "".join(traceback.format_exception(error)).strip()
                self.abort(explain_limit(error) or trace)

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    def abort(self, reason: str, status: int = 1) -> None:
        """Makes every `wait_unless_aborted` raise. The first reason stands."""
        self.aborted = self.aborted or LaunchError(reason, status)
        self.notify()

    def new_agent(self, host: Host, is_remote: bool) -> HostAgent:
        return HostAgent(host, is_remote, self.options, self.console, self.timeline, self._on_agent)

    async def open_agents(self, agents: Sequence[HostAgent]) -> None:
        """Starts them, and waits until each has described its host."""

        def logins() -> list[str]:
            names = [a.host.name for a in self.agents if not a.info and not a.closed]
            return names if len(names) >= _LOGINS_AT_ONCE else []

        self.agents = [agent for agent in self.agents if not agent.closed]
        for agent in agents:
            await self.wait_for_hosts(logins, _SSH_ADVICE)
            self.agents.append(agent)
            await agent.open()
        await self._wait_for_answers(agents, lambda agent: agent.info, _SSH_ADVICE)

    async def wait_until_ready(self, agents: Sequence[HostAgent]) -> None:
        """Waits for their answers to `prepare`."""
        advice = "Check that the working directory and the folders of PATH can be read there."
        await self._wait_for_answers(agents, lambda agent: agent.ready, advice)

    def begin_stopping(self) -> None:
        for agent in self.agents:
            agent.stop(is_preempted=self.is_preempted)

    async def stop(self) -> None:
        self.begin_stopping()
        if not await self.wait(self._all_closed, self.options.grace_period() + _KILL_TIMEOUT):
            longest = self.options.grace_period(is_preempted=self.is_preempted)
            await self.wait(self._all_closed, longest - self.options.grace_period())
        for agent in self.agents:
            agent.abandon()
        await self.wait(self._all_closed, 1.0)

    async def _wait_for_answers(
        self, agents: Sequence[HostAgent], answer: Callable[[HostAgent], object], advice: str
    ) -> None:
        def silent() -> list[str]:
            if failure := next((agent.failure for agent in agents if agent.failure), None):
                raise failure
            return [agent.host.name for agent in agents if not answer(agent)]

        await self.wait_for_hosts(silent, advice)

    def _on_agent(self, agent: HostAgent) -> None:
        self.exited += agent.exited
        agent.exited.clear()
        if agent.is_preempted and agent.is_essential:
            self.is_preempted = True
        if agent.failure and agent.is_essential:
            self.abort(str(agent.failure), agent.failure.status)
        self.notify()

    def _all_closed(self) -> bool:
        return all(agent.closed for agent in self.agents)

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
        previous = {number: signal.getsignal(number) for number in handlers}
        for number, handler in handlers.items():
            self._loop.add_signal_handler(number, handler, number)
        try:
            yield
        finally:
            for number, earlier in previous.items():
                self._loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _on_stop_signal(self, number: signal.Signals) -> None:
        is_second = time.monotonic() > self._signalled_at + _SAME_INTERRUPT
        self._signalled_at = min(self._signalled_at, time.monotonic())
        if is_second and number != signal.SIGHUP:  # systemd may send that right after SIGTERM.
            for agent in self.agents:
                agent.stop(at_once=True)
        elif number == signal.SIGTERM and self.on_sigterm is not None:
            return self.on_sigterm()
        elif number == signal.SIGTERM:
            self.is_preempted = True
            self.begin_stopping()
            self._loop.call_later(_GRACE_NOTICE_AFTER, self._say_if_waiting_for_workers)
        self._interrupt(f"the launcher was stopped by {number.name}")

    def _say_if_waiting_for_workers(self) -> None:
        if not self._all_closed():
            grace = self.options.grace_period(is_preempted=True)
            self.console.info(f"workers have {grace:g}s to end. Another signal kills them at once")

    def _interrupt(self, reason: str) -> None:
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self.abort(reason)

    def _forward(self, number: signal.Signals) -> None:
        for agent in self.agents:
            agent.send("signal", name=number.name)

    def _on_suspend_signal(self, number: signal.Signals) -> None:
        if self._suspending is None or self._suspending.done():
            self._suspending = asyncio.create_task(self._suspend())

    async def _suspend(self) -> None:
        """Stops the workers and then this process, so that Ctrl-Z and `fg` act on the whole job."""
        for agent in self.agents:
            agent.suspend()
        await self.wait(lambda: all(agent.suspended for agent in self.agents), 2.0)
        os.kill(os.getpid(), signal.SIGSTOP)
        for agent in self.agents:
            agent.resume()

    def _on_output_change(self) -> None:
        if self._paused != self.console.congested:
            self._paused = not self._paused
            for agent in self.agents:
                agent.send("pause", paused=self._paused)
        for writer in self.console.writers:
            if writer.error is None or writer.descriptor in self._broken_writers:
                continue
            self._broken_writers.add(writer.descriptor)
            name = "stdout" if writer.descriptor == 1 else "stderr"
            if self.options.log_directory:
                self.console.warn(f"cannot write {name}: {writer.error.strerror}. The job goes on")
            elif isinstance(writer.error, BrokenPipeError):
                # As in any pipeline: after `| head`, nobody wants the rest.
                self.abort(f"the reader of {name} went away", 128 + signal.SIGPIPE)
            else:
                self.console.note_lost_output(name, writer.error)
        self.notify()

    async def _flush_output(self) -> bool:
        """Waits until all output is written: for a pager, as long as the user leaves it open."""
        while waiting := [writer for writer in self.console.writers if writer.unwritten]:
            progress = max(writer.last_progress for writer in waiting)
            if self._interrupted_at and time.monotonic() > progress + _OUTPUT_TIMEOUT:
                return False
            await self.wait(lambda: not any(writer.unwritten for writer in waiting), 0.25)
        return True


def _open_timeline(path: str, console: Console) -> Timeline:
    try:
        return Timeline(path, console.warn)
    except OSError as error:
        raise CommandLineError(f"cannot write the -timeline {path}: {error.strerror}") from None

"""`-max-restarts` and `-auto-recover`: starting a fixed job again, on every host."""

from collections.abc import Iterator, Sequence

from kungfu.cli._supervisor import Supervisor
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.job._record_client import RecordClient
from kungfu.cluster.membership import Finish, JobRecord, Outcome, Restart
from kungfu.cluster.rendezvous import TrainingProgress, read_progress
from kungfu.cluster.stores import Store
from kungfu.native.formatting import count_text, name_ranks

_EPOCH_FLAGS = ("--n-epochs", "--num-epochs")
# A script that fails before it finishes one epoch will do so every time.
_MAX_RESTARTS_WITHOUT_EPOCH = 3
_KILLED = 128  # plus the signal


def _epoch_counts(arguments: Sequence[str]) -> Iterator[tuple[int, str, int]]:
    """For each number of epochs: its word's index, what comes before it there, and the number."""
    for index, word in enumerate(arguments):
        name, equals, number = word.partition("=")
        if not equals:
            index, number = index + 1, "".join(arguments[index + 1 : index + 2])
        if name in _EPOCH_FLAGS and number.isascii() and number.isdigit():
            yield index, f"{name}=" if equals else "", int(number)


def arguments_after(arguments: Sequence[str], epochs: int) -> list[str]:
    """The command line for a restart, once `epochs` of those that `arguments` ask for are done."""
    words = list(arguments)
    for index, prefix, number in _epoch_counts(arguments):
        words[index] = f"{prefix}{max(number - epochs, 0)}"
    return [*words, "--restart", "1"]


def monitored_run(options: LaunchOptions, record: JobRecord) -> str:
    """The name under which this start's ranks report their progress, if they are to."""
    is_monitored = options.auto_recover and record.policy.is_fixed
    return f"{record.token}-{record.restarts}" if is_monitored else ""


def restart_or_finish(
    options: LaunchOptions, record: JobRecord, failure: Outcome
) -> Restart | Finish:
    """For a job that reports no progress."""
    if not options.max_restarts:
        return Finish(*failure)
    if limit := _reached_limit(options, record):
        return Finish(failure.status, f"{failure.reason}. No restart: {limit}")
    count = f"{record.restarts + 1} of {options.max_restarts}"
    return Restart(record.version, f"{failure.reason}. Restarting the job ({count})", 0)


def _reached_limit(options: LaunchOptions, record: JobRecord) -> str | None:
    limits = {"-max-restarts": options.max_restarts or None, "-reset-limit": options.reset_limit}
    for flag, limit in limits.items():
        if limit is not None and record.restarts >= limit:
            return f"{flag} is {limit}"
    return None


class ProgressMonitor:
    """Reads the progress of every host's ranks. It runs in the first launcher."""

    def __init__(self, supervisor: Supervisor, record_client: RecordClient) -> None:
        self._supervisor = supervisor
        self._options = supervisor.options
        self._record_client = record_client
        self._progress: list[TrainingProgress] = []
        self._restarts_without_epoch = 0

    async def find_stuck_batch(self) -> Outcome | None:
        """Returns once a batch of this start has taken too long, or with None once a rank fails."""
        limit, size = self._options.auto_recover, self._options.size
        self._progress = [TrainingProgress()] * size
        # Polls are counted, not time, so that Ctrl-Z is not held against a batch.
        pause, ages = min(max(limit / 10, 0.01), 1.0), [0.0] * size
        while not (stuck := [rank for rank, age in enumerate(ages) if age > limit]):
            if await self._supervisor.wait(self._has_failed, pause):
                return None
            reading = self._record_client.store.submit(self._read)
            await self._supervisor.wait(lambda: reading.done() or self._has_failed())  # noqa: B023
            if reading.done() and reading.exception() is None:
                now = reading.result()
                ages = [
                    age + pause if new.in_batch and new == old else 0.0
                    for age, old, new in zip(ages, self._progress, now, strict=True)
                ]
                self._progress = now
        return Outcome(1, f"a batch of {name_ranks(stuck)} took over {limit:g}s (-auto-recover)")

    async def restart_or_finish(self, failure: Outcome) -> Restart | Finish:
        record = self._record_client.record
        progress = await self._record_client.store.attempt(self._read, 2.0) or self._progress
        epochs = min(rank.epochs for rank in progress)
        total = record.progress + epochs
        is_done = any(number <= total for *_, number in _epoch_counts(self._options.arguments))
        if all(rank.finished for rank in progress):
            reason = "training had ended"
        elif is_done and epochs and failure.status < _KILLED:
            # With no epoch to run, a restart would pass over the code that failed, and exit 0.
            reason = "no epoch is left"
        elif limit := _reached_limit(self._options, record):
            reason = limit
        elif not epochs and self._restarts_without_epoch >= _MAX_RESTARTS_WITHOUT_EPOCH:
            reason = f"{self._restarts_without_epoch} restarts in a row finished no epoch"
        else:
            self._restarts_without_epoch = 1 if epochs else self._restarts_without_epoch + 1
            reason = f"{failure.reason}. Restarting the job, with {count_text(total, 'epoch')} done"
            return Restart(record.version, reason, total)
        return Finish(failure.status, f"{failure.reason}. No restart: {reason}")

    def _has_failed(self) -> bool:
        return self._record_client.record.first_failed is not None

    def _read(self, store: Store) -> list[TrainingProgress]:
        run = monitored_run(self._options, self._record_client.record)
        return read_progress(store, run, self._options.size)

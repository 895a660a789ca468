"""A worker of `kungfu-bench --elastic`. Its job shrinks, grows, loses a rank and grows, in rounds.

A *stage* is one membership. Each rank logs when its steps ended, for the command to read.
"""

import json
import os
import signal
import statistics
import time
from collections.abc import Callable

import numpy as np

import kungfu as kf
from kungfu.bench.worker._buffers import Array
from kungfu.bench.workload import ELASTIC_ROUND
from kungfu.native.journal_file import JOURNAL_VARIABLE, JournalFile

_STEPS_PER_STAGE = 10
_TURNS_TIMED = 21
# Stands for the computing, and leaves the CPUs to joiners. No measured pause includes it.
_IDLE_SECONDS = 0.01


class ElasticRank:
    def __init__(self, rounds: str, size: str, nbytes: str, log: str) -> None:
        self._stages, self._size = int(rounds) * len(ELASTIC_ROUND), int(size)
        self._count = -(-int(nbytes) // 4)
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND)
        self._last_step: float | None = None

    def serve(self) -> None:
        # Only the first workers have these values, so the check shows that they were handed on.
        is_first = os.environ["KUNGFU_INIT_CLUSTER_VERSION"] == "0"
        weights = self._first_weights() if is_first else np.full(self._count, -1, np.float32)
        kf.elastic.run(self._train)(kf.elastic.State(stage=-1, step=0, weights=weights))

    def _first_weights(self) -> Array:
        # A copy, since `resize` gives a part of a larger array, which a State must also watch.
        return np.resize(np.arange(1009, dtype=np.float32), self._count).copy()

    def _log_event(self, kind: str, **facts: object) -> None:
        os.write(self._log, json.dumps({"kind": kind, **facts}).encode() + b"\n")

    def _train(self, state: kf.elastic.State) -> None:
        state.stage += 1
        first = state.step
        while state.stage < self._stages or state.step < first + _STEPS_PER_STAGE:
            gradient = kf.all_reduce(np.ones(1000, np.float32))[0] / kf.size()
            now = time.monotonic()
            if state.step == first:
                self._log_event("stage", stage=state.stage, before=self._last_step, after=now)
            self._last_step = now
            state.weights[state.step % state.weights.size] += gradient
            state.step += 1
            state.commit()
            time.sleep(_IDLE_SECONDS)
            if state.step == first + _STEPS_PER_STAGE and state.stage < self._stages:
                self._end_stage(state.stage)
        expected = self._first_weights()
        np.add.at(expected, np.arange(state.step) % expected.size, 1)
        self._log_event("end", stage=state.stage, is_right=np.array_equal(state.weights, expected))
        del expected
        self._time_commits(state)

    def _end_stage(self, stage: int) -> None:
        round_number, place = divmod(stage, len(ELASTIC_ROUND))
        if ELASTIC_ROUND[place] != "kill":
            if kf.rank() == 0:
                kf.elastic.propose_size(self._size - (ELASTIC_ROUND[place] == "shrink"))
        elif kf.rank() == round_number % self._size:
            self._log_event("kill", stage=stage + 1, before=time.monotonic())
            os.kill(os.getpid(), signal.SIGKILL)

    def _time_commits(self, state: kf.elastic.State) -> None:
        """Times commits, and the copies and the send that no change could do without."""
        copy, rank, last = state.weights.copy(), kf.rank(), kf.size() - 1

        def send() -> None:
            if rank == 0:
                kf.send(state.weights, last)
            if rank == last:
                kf.recv(0, out=copy)

        def roll_back() -> None:
            if rank != last:
                np.copyto(copy, state.weights)

        actions: dict[str, Callable[[], object]] = {
            "commit": state.commit,
            "copy": lambda: np.copyto(copy, state.weights),
            "rollback": roll_back,
            "send": send,
        }
        seconds: dict[str, list[float]] = {name: [] for name in actions}
        for name in [*actions] * _TURNS_TIMED:
            kf.barrier()
            start = time.perf_counter()
            actions[name]()
            if name != "commit":
                kf.barrier()
            seconds[name].append(time.perf_counter() - start)
        times = {name: statistics.median(each) for name, each in seconds.items()}
        before = _collectives_so_far()
        state.commit()
        self._log_event("commits", calls=_collectives_so_far() - before, **times)


def _collectives_so_far() -> int:
    """Reads this rank's journal, as its launcher does."""
    with open(os.environ[JOURNAL_VARIABLE].split(":", 2)[2], "rb") as file:
        tracks = JournalFile(file.fileno()).tracks()
    return sum(track.ended for track in tracks if track.is_collective)

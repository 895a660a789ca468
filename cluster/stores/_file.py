"""A store in a folder that every rank sees: one file for each key.

Readers take no lock, since a value appears by rename. Writers hold a `flock`, which the kernel
releases if they die.
"""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from kungfu.cluster._errors import StoreError
from kungfu.cluster.stores._store import Store, check_key, check_swap, check_value


class FileStore(Store):
    def connect(self, timeout: float) -> None:
        self._folder = Path(self.url.path, _file_name("job-", self.job_id))
        with self._explaining_errors():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._explaining_errors():
            # Opening the folder makes an NFS client check its memory of which files are absent.
            os.close(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY))
            return [self._read(key) for key in keys]

    def set(self, key: str, value: bytes) -> None:
        with self._locked():
            self._write(key, check_value(value))

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        check_swap(expected, value)
        with self._locked():
            if self.get(key) != expected:
                return False
            self._write(key, value)
            return True

    def delete(self, key: str) -> None:
        with self._locked():
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / _file_name("key-", check_key(key))

    def _read(self, key: str) -> bytes | None:
        for retries_left in (2, 1, 0):
            try:
                return self._path(key).read_bytes()
            except FileNotFoundError:
                break
            except OSError as error:
                # Over NFS, a file that another host has just replaced goes stale in our hands.
                if error.errno != errno.ESTALE or not retries_left:
                    raise
        return None

    def _write(self, key: str, value: bytes) -> None:
        draft = self._folder / "draft"
        draft.write_bytes(value)
        draft.replace(self._path(key))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        deadline = time.monotonic() + self.timeout
        with self._explaining_errors(), open(self._folder / "lock", "ab") as lock:
            pause = 0.0005
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"a stuck process holds {lock.name}") from None
                    time.sleep(pause)
                    pause = min(2 * pause, 0.05)
            try:
                yield
            finally:
                # Closing is not enough: a child forked meanwhile shares the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot use the rendezvous store at {self.url} ({error}). It must be a folder "
                "that every rank can write to, on a file system with flock."
            ) from error


def _file_name(prefix: str, text: str) -> str:
    name = quote(os.fsencode(text), safe="")
    if len(name) > 200:
        name = f"{name[:100]}+{hashlib.sha256(name.encode()).hexdigest()}"
    return prefix + name

"""Locks on S3, which has none of its own.

A lease is a small object that names its holder, who writes it again and again. Conditional writes let only one process
take it. It is free again when it has not been written for a while, or at once if its holder was a process of this
machine that has ended.
"""

import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread, current_thread
from typing import Self
from uuid import uuid4

import psutil
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from fipsdask.errors import BusyError
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.runtime.s3 import AccessError, S3Path

LOCK_SECONDS = 120.0  # of silence, after which a holder counts as dead
RENEWALS = 6  # in that time
POLL_SECONDS = 1.0
FOLDER_SECONDS = 3600.0  # of silence, after which a leased folder counts as that of a killed run
LEASE_FILE = "lease"


class Lease:
    """It is used as a FileLock is."""

    def __init__(self, path: S3Path, seconds: float = LOCK_SECONDS) -> None:
        self.path, self.seconds, self._token = path, seconds, uuid4().hex
        self._ended, self._renewing = Event(), Thread()

    def acquire(self, timeout: float = -1) -> Self:
        """Take it, waiting for at most `timeout` seconds, or without end if that is negative."""
        start = time.monotonic()
        while not self._take():
            if 0 <= timeout <= time.monotonic() - start:
                raise Timeout(str(self.path))
            time.sleep(POLL_SECONDS)
        self._ended = Event()
        self._renewing = Thread(target=self._renew, args=[self._ended], name="fipsdask-lease", daemon=True)
        self._renewing.start()
        return self

    def release(self) -> None:
        self._ended.set()
        if self._renewing.is_alive():
            self._renewing.join()
        with suppress(AccessError):  # then it runs out
            if self._is_ours():
                self.path.unlink()

    def check(self) -> None:
        """Raise BusyError if another process has taken it, as one may while this one is suspended or cut off."""
        if not self._is_ours():
            raise BusyError(f"The lock {self.path} was lost to another run while this one was silent. Run again.")

    def __getstate__(self) -> dict[str, object]:
        """A task gets only what `check` needs."""
        return {"path": self.path, "_token": self._token}

    def __enter__(self) -> Self:
        return self if self._renewing.is_alive() else self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _take(self) -> bool:
        version = self.path.version()
        if version is not None and is_held(self.path):
            return False
        # A write whose answer is lost is sent again and refused, though it has succeeded.
        return self.path.write_if(version, self._content()) or self._is_ours()

    def _renew(self, ended: Event) -> None:
        while not ended.wait(self.seconds / RENEWALS):
            with suppress(AccessError):  # the next try may come in time
                version = self.path.version()
                if version is None or not self._is_ours():
                    return
                self.path.write_if(version, self._content())

    def _content(self) -> bytes:
        holder = {"token": self._token, "machine": _machine(), "process": os.getpid(), "seconds": self.seconds}
        return json.dumps(holder | {"renewal": uuid4().hex}).encode()  # so that each write has a new version

    def _is_ours(self) -> bool:
        try:
            return self._token in self.path.read_text()
        except FileNotFoundError:
            return False


def is_held(path: S3Path) -> bool:
    """Return whether a lease has a holder that may be alive."""
    try:
        holder, age = json.loads(path.read_bytes()), path.age()
    except FileNotFoundError:
        return False
    has_ended = holder["machine"] == _machine() and not _is_running(holder["process"])
    return not has_ended and age <= holder["seconds"]


def _is_running(process: int) -> bool:
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _machine() -> str:
    """Return a name for the processes that can see each other by number. Containers on one host cannot."""
    marks = [socket.gethostname(), str(psutil.Process().username())]
    with suppress(OSError):  # only Linux has these
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return xxhash.xxh3_64_hexdigest(" ".join(marks).encode())


def lock_for(place: Store) -> BaseFileLock | Lease:
    """Return a lock that one process holds at a time, and that a killed one does not keep."""
    return FileLock(place, thread_local=False) if isinstance(place, Path) else Lease(place)


def confirmation_of(lock: BaseFileLock | Lease) -> Callable[[], None]:
    """Return what raises BusyError if a lock was lost, also in a task. Only a lease can be."""
    return lock.check if isinstance(lock, Lease) else lambda: None


def new_leased(place: S3Path, prefix: str) -> tuple[S3Path, Lease]:
    """Return a new folder and the lease that keeps it, having removed those of its kind that nobody holds."""
    for other in place.glob(f"{prefix}*"):
        files = other.files()  # before the lease is read, since a new folder's lease is its first object
        if files and not is_held(other / LEASE_FILE):
            other.remove(files)
    folder = place / f"{prefix}{uuid4().hex[:12]}"
    return folder, Lease(folder / LEASE_FILE, FOLDER_SECONDS).acquire()


def remove_leased(folder: S3Path, lease: Lease | None, process: int) -> None:
    """Remove a folder of that process, its lease first. A finalizer may call this, in any thread."""
    if process != os.getpid():  # a fork
        return
    if current_thread().daemon:  # it may be the thread that sends the requests, or renews the lease
        Thread(target=remove_leased, args=(folder, lease, process), daemon=False).start()
        return
    if lease is not None:
        lease.release()
    remove_tree(folder)

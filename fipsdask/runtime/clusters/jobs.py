"""dask-jobqueue's jobs, followed until their worker joins. Left alone, it waits for ever for one that has died."""

import asyncio
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distributed import Status

# Importing it sets a handler for SIGINT, which fails off the main thread and makes Ctrl-C exit with success on it.
_set_handler, signal.signal = signal.signal, lambda *_: None
try:
    from dask_jobqueue import JobQueueCluster as JobQueueCluster
    from dask_jobqueue.core import Job
    from dask_jobqueue.pbs import PBSJob
    from dask_jobqueue.slurm import SLURMJob
finally:
    signal.signal = _set_handler

ATTEMPTS = 3
FIRST_QUERY_SECONDS, LAST_QUERY_SECONDS = 2, 120
QUERY_SECONDS = 30  # that the batch system is given to answer
LOG_LINES = 8


class _Followed(Job):
    query: tuple[str, ...]  # a command that, with a job's id, prints nothing or `ended` once the job is over
    ended: re.Pattern[str]

    def __init__(self, *arguments: Any, logs: Path, has_joined: Callable[[str], bool], **options: Any) -> None:
        # TLS is among the worker's arguments already, where its paths are quoted.
        super().__init__(*arguments, **options | {"security": None, "protocol": None})
        self.logs, self.has_joined = logs, has_joined
        self.failure: str | None = None
        self._following: asyncio.Task[None] | None = None
        self._submitting = asyncio.Lock()

    async def start(self) -> None:
        await self._submit()
        self.status = Status.running
        self._following = asyncio.create_task(self._follow())

    async def close(self) -> None:
        async with self._submitting:  # or a job that is being submitted would be left in the queue
            if self._following is not None:
                self._following.cancel()
            await super().close()
            self.status = Status.closed

    async def _submit(self) -> None:
        async with self._submitting:
            try:
                await super().start()
            except (OSError, RuntimeError, ValueError) as error:
                said = str(error).rpartition("stderr:\n")[2].strip()
                self.failure = f"{self.submit_command} refused the job. Check the keys under [cluster].\n{said}"

    async def _follow(self) -> None:
        for attempt in range(ATTEMPTS):
            if attempt:
                await self._submit()
            if self.failure or await self._joins():
                return
        self.failure = f"The job {self.job_id} ended before its worker joined, as did those before it. {self._log()}"

    async def _joins(self) -> bool:
        pause = FIRST_QUERY_SECONDS
        while True:
            until = time.monotonic() + pause
            while time.monotonic() < until:
                if self.has_joined(self.name):
                    return True
                await asyncio.sleep(0.25)
            if await self._is_over():
                return False
            pause = min(2 * pause, LAST_QUERY_SECONDS)

    async def _is_over(self) -> bool:
        try:
            said = await asyncio.to_thread(
                subprocess.run, [*self.query, self.job_id], capture_output=True, errors="replace", timeout=QUERY_SECONDS
            )
        except OSError, subprocess.TimeoutExpired:
            return False
        # Any other error says nothing of the job.
        return bool(self.ended.search(said.stdout + said.stderr)) if said.returncode else not said.stdout.strip()

    def _log(self) -> str:
        path = self.logs / f"{self.job_id}.log"
        try:
            lines = path.read_text(errors="replace").splitlines()
        except OSError:
            return f"It wrote no log, so its node most likely cannot see {self.logs}. Put 'output' on a shared disk."
        return "\n    ".join([f"Its log, {path}, ends:", *lines[-LOG_LINES:]])


class _Slurm(_Followed, SLURMJob):
    query, ended = ("squeue", "--noheader", "--jobs"), re.compile("Invalid job id")


class _Pbs(_Followed, PBSJob):
    query, ended = ("qstat",), re.compile("Unknown Job Id|Job has finished")


JOBS: dict[str, type[_Followed]] = {"slurm": _Slurm, "pbs": _Pbs}

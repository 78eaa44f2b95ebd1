"""Run: a run file's stages, one after the other, with its output locked."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
from distributed import Client
from filelock import FileLock, Timeout

from fipsdask.api import BusyError, Plan, Posterior, StoreError
from fipsdask.monitor.monitor import Monitor
from fipsdask.pipeline import record, stages
from fipsdask.pipeline.job import Job, job_for, prepare
from fipsdask.pipeline.output import Output
from fipsdask.pipeline.record import Record
from fipsdask.pipeline.results import Results
from fipsdask.runtime.progress import timing
from fipsdask.store.verification import remove_damaged_parts
from fipsdask.study.settings.loading import load
from fipsdask.study.settings.schema import RunFile

logger = logging.getLogger(__name__)


class Run:
    """The stages of a run file, for use in a `with` block. Each first runs those before it, and may be retried.

    Entering locks the output folder: with `wait` it waits for another run to end, and otherwise raises BusyError.
    A stage does only what earlier runs on this output, finished or killed, have left to do. With `force`, results
    that are up to date are published again.
    """

    def __init__(self, file: str | os.PathLike[str] | RunFile, wait: bool = False, force: bool = False) -> None:
        self.settings = file if isinstance(file, RunFile) else load(Path(file))
        self.results: Results | None = None  # once this run has published
        self._wait, self._force = wait, force
        self._output = Output(self.settings.output, self.settings.inputs)
        self._path = self._output.own / record.FILE
        self.monitor = Monitor(str(self.settings.output), self._output.own)
        self._posterior: Posterior | None = None
        self._is_ingested = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._lock())
            stack.enter_context(self.monitor)
            stack.enter_context(timing())
            self._output.recover()
            shutil.rmtree(stages.scratch_of(self.settings), ignore_errors=True)  # of a run that was killed
            inputs, self._record = record.of_inputs(self.settings), Record.read(self._path)
            if self._record.inputs != inputs:
                self._record = Record(inputs=inputs)
            self.is_current = not self._force and self._record.results == record.of_results(self._output.results())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _lock(self) -> Any:
        self._output.check((), ())
        self._output.own.mkdir(parents=True, exist_ok=True)
        try:
            # The system frees this lock when its process ends, however that happens.
            return FileLock(self._output.own / "lock", thread_local=False).acquire(timeout=-1 if self._wait else 0)
        except Timeout:
            raise BusyError(
                f"Another run is writing to {self._output.folder}. Try again when it has ended, or wait with --wait."
            ) from None

    @cached_property
    def job(self) -> Job:
        """The checked run file and its plan."""
        return prepare(self.settings)

    @property
    def plan(self) -> Plan:
        """How the problem will be solved. Before the files are read, it follows from their sizes."""
        return self.job.plan

    @cached_property
    def client(self) -> Client:
        """The client of the run's cluster, which starts on first use."""
        client = self._stack.enter_context(stages.running(self.job))
        self._stack.enter_context(self.monitor.attached(client, lambda: self.job.plan))
        return client

    def ingest(self) -> None:
        """Read the files that are new or have changed into the store."""
        self._stage(self._ingest)

    def solve(self) -> None:
        self._stage(self._solve)

    def publish(self) -> None:
        """Compute the results, and replace the earlier ones."""
        self._stage(self._publish)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the published tables, by name."""
        files = [file for file in self._output.results() if file.suffix == ".csv"]
        names = dict.fromkeys(["region", "country", "sector"], str)  # a region "007" is not the number 7
        return {file.stem: pd.read_csv(file, dtype=names, keep_default_na=False, na_values=[""]) for file in files}

    def _stage[T](self, stage: Callable[[], T]) -> None:
        if self.is_current:
            return
        with self.client.as_current():
            try:
                stage()
            except StoreError:
                if self.job.source.store is None or not (count := remove_damaged_parts(self._output.problem)):
                    raise
                logger.warning("The store had damage in %d of its parts, so their files are read again.", count)
                self._is_ingested, self._posterior = False, None
                stage()

    def _ingest(self) -> None:
        if not self._is_ingested:
            self.job, self._is_ingested = stages.ingest(self.job), True
            if (method := self._record.method) not in ("auto", self.job.plan.method):
                self.job = job_for(
                    self.settings.model_copy(update={"method": method}),
                    self.job.source,
                    self.job.built,
                    self.job.plan.resources,
                )
            self._record = Record(inputs=self._record.inputs, method=self.job.plan.method)
            self._record.write(self._path)

    def _solve(self) -> Posterior:
        self._ingest()
        self._posterior = self._posterior or stages.solve(self.job)
        return self._posterior

    def _publish(self) -> None:
        posterior = self._solve()
        self.results = stages.publish(self.job, posterior)
        self._record.results = record.of_results(self._output.results())
        self._record.write(self._path)
        self.is_current = True

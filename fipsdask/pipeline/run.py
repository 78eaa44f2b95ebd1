"""Run: a run file's stages, one after the other, with its output locked."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
from distributed import Client
from filelock import Timeout

from fipsdask.errors import BusyError, InputError, StoreError
from fipsdask.monitor.monitor import Monitor
from fipsdask.pipeline import record, stages
from fipsdask.pipeline.bucket import output_for
from fipsdask.pipeline.job import Job, Prepared, prepare
from fipsdask.pipeline.outcome import Outcome
from fipsdask.pipeline.output import REPORT
from fipsdask.pipeline.products.results import Results
from fipsdask.pipeline.record import Record
from fipsdask.pipeline.scenarios import Scenarios
from fipsdask.posterior.posterior import Posterior
from fipsdask.runtime.leases import confirmation_of, lock_for
from fipsdask.runtime.places import remove_tree
from fipsdask.runtime.progress import timing
from fipsdask.runtime.s3 import AccessError
from fipsdask.runtime.sharing import Memo, sharing
from fipsdask.solvers.planning.plan import Plan
from fipsdask.store.verification import remove_damaged_parts
from fipsdask.study import objects
from fipsdask.study.settings import loading
from fipsdask.study.settings.schema import RunFile
from fipsdask.study.study import Study

logger = logging.getLogger(__name__)

OBJECTS = "objects"  # the folder in which a Study's objects are kept as files, from run to run


class Run:
    """All that ``fipsdask run`` does, from Python and a stage at a time.

    Use it in a ``with`` block, which locks the output folder. The stages are `ingest`, `solve` and `publish`. Each
    first runs those before it, does only what earlier runs on this output have left to do, and may be tried again after
    an error. For the Posterior, give "posterior.zarr" in the output folder to `open_posterior`.

    Local workers import the main module again, so a script must start its run under ``if __name__ == "__main__":``.

    Parameters
    ----------
    file : path or Study
        A run file, or a Study that has an `output`.
    wait : bool, default False
        Whether to wait for another run on the same output to end. Otherwise that is a `BusyError`.
    force : bool, default False
        Whether to publish results again that are up to date.

    Attributes
    ----------
    is_current : bool
        Whether the results are up to date. The stages then do nothing.

    Examples
    --------
    >>> cluster = {"workers": 1, "dashboard": False}
    >>> study = fd.Study({"problem": fd.examples.two_regions(), "output": "result", "cluster": cluster})
    >>> with fd.Run(study) as run:
    ...     run.publish()
    ...     print(run.tables()["total"]["posterior_mean"].round(2).tolist())
    [21.54]
    """

    def __init__(self, file: str | os.PathLike[str] | Study | RunFile, wait: bool = False, force: bool = False) -> None:
        self.settings = self._given = _settings_of(file)
        self.results: Results | None = None  # once this run has published
        self._wait, self._force = wait, force
        self._output = output_for(self.settings)
        self._path, self._held = self._output.own / record.FILE, lock_for(self._output.own / "lock")
        self.monitor = Monitor(str(self.settings.output), self._output.own)
        if isinstance(file, str | os.PathLike):
            self.monitor.note(run_file=str(Path(file).absolute()))
        self._posterior: Posterior | None = None
        self._job: Job | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._lock())
            stack.enter_context(self.monitor)
            stack.enter_context(timing())
            self._output.recover()
            self._remove_scratch()  # of a run that was killed
            stack.callback(self._remove_scratch)
            self.settings = objects.written(self._given, self._output.own / OBJECTS)
            self._memo: Memo | None = {} if self.settings.scenarios else None
            with sharing(self._memo):
                inputs, self._record = record.of_inputs(self.settings), Record.read(self._path)
                self._scenarios = Scenarios(self.settings, self._force)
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
            return self._held.acquire(timeout=-1 if self._wait else 0)
        except Timeout:
            raise BusyError(
                f"Another run is writing to {self._output.folder}. Try again when it has ended, or wait with --wait."
            ) from None

    def _remove_scratch(self) -> None:
        with suppress(BusyError, AccessError):  # then it is another run's, or left to the next
            self._confirm()
            remove_tree(stages.scratch_of(self.settings))

    @cached_property
    def _prepared(self) -> Prepared:
        with objects.named(self.settings), sharing(self._memo):
            prepared = prepare(self.settings)
            self._scenarios.prepare()
        return prepared

    @property
    def job(self) -> Job:
        """The problem and its tables. The files are read on first use."""
        if self._job is None:
            with sharing(self._memo):
                self._scenarios.read(self._prepared)
                self._job = stages.ingest(self._prepared, self._record.method)
        return self._job

    @property
    def plan(self) -> Plan:
        """The `Plan` by which the problem will be solved. Before the files are read, it follows from their sizes.

        Examples
        --------
        >>> with fd.Run(study) as run:
        ...     print(run.plan.method)
        state
        """
        return (self._job or self._prepared).plan

    @cached_property
    def client(self) -> Client:
        """The Dask client of the run's cluster, which starts on first use.

        Examples
        --------
        >>> with fd.Run(study) as run:
        ...     print(len(run.client.nthreads()))
        1
        """
        self._enter("start")
        client = self._stack.enter_context(stages.running(self._prepared))
        is_shared = self.settings.cluster.kind == "existing"
        self._stack.enter_context(self.monitor.attached(client, lambda: self.plan, is_shared))
        return client

    def ingest(self) -> None:
        """Read the files that are new or have changed into the store.

        Examples
        --------
        >>> with fd.Run(study) as run:
        ...     run.ingest()
        """
        self._stage(self._ingest)

    def solve(self) -> None:
        """Solve the problem and any scenarios, and leave the published results as they are.

        Examples
        --------
        >>> with fd.Run(study) as run:
        ...     run.solve()
        """
        self._stage(self._solve)

    def publish(self) -> None:
        """Compute the tables, the maps and the report, and replace the earlier ones with them.

        Examples
        --------
        >>> with fd.Run(study) as run:
        ...     run.publish()
        ...     print(run.is_current)
        True
        """
        self._stage(self._publish)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the published tables.

        Returns
        -------
        dict of pandas.DataFrame
            Each table by its name. Those of a scenario have names such as "scenarios/loose/total".

        Examples
        --------
        >>> with fd.Run(study) as run:
        ...     print(run.tables()["total"]["posterior_std"].round(2).tolist())
        [0.78]
        """
        names = dict.fromkeys(["region", "country", "sector", "scenario"], str)  # a region "007" is not the number 7
        read = partial(pd.read_csv, dtype=names, keep_default_na=False, na_values=[""])
        return {name.removesuffix(".csv"): table for name, table in self._output.read_tables(read).items()}

    def _stage[T](self, stage: Callable[[], T]) -> None:
        if self.is_current:
            return
        with self.client.as_current(), objects.named(self.settings), sharing(self._memo):
            try:
                stage()
            except StoreError:
                if self._prepared.source.store is None or not (count := remove_damaged_parts(self._output.problem)):
                    raise
                logger.warning("The store had damage in %d of its parts, so their files are read again.", count)
                self._job, self._posterior = None, None
                stage()

    def _confirm(self) -> None:
        confirmation_of(self._held)()

    def _enter(self, phase: str) -> None:
        self._confirm()
        self.monitor.enter_phase(phase, (self._job or self._prepared).plan.phases(len(self.settings.scenarios)))

    def _ingest(self) -> None:
        self._enter("reading")
        self._record = Record(inputs=self._record.inputs, method=self.job.plan.method)
        self._record.write(self._path)

    def _solve(self) -> tuple[Posterior, dict[str, Outcome]]:
        self._ingest()
        self._enter("solve")
        self._posterior = self._posterior or stages.solve(self.job)
        return self._posterior, self._scenarios.solve(self.job)

    def _publish(self) -> None:
        posterior, outcomes = self._solve()
        self._enter("results")
        self.results = stages.publish(self.job, posterior, outcomes, self._confirm)
        self._scenarios.clear_up()
        self._record.results = record.of_results(self._output.results())
        self._record.write(self._path)
        objects.remove_unused(self.settings, self._output.own / OBJECTS)
        self.monitor.note(report=str(self._output.folder / REPORT))
        self.is_current = True


def _settings_of(given: str | os.PathLike[str] | Study | RunFile) -> RunFile:
    if not isinstance(given, Study):
        return given if isinstance(given, RunFile) else loading.load(Path(given))
    if given.settings.output is None:
        raise InputError("A run needs a folder for its results. Give the study the key 'output'.")
    return loading.placed(loading.checked(RunFile, given.settings, folder=Path(), text=given.settings.text))

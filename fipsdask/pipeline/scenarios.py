"""A run's scenarios. Each is solved after the main problem, and only if no earlier run has left its tables."""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import cast

from fipsdask.pipeline import record, stages
from fipsdask.pipeline.bucket import output_for
from fipsdask.pipeline.forecast.plan import RunPlan
from fipsdask.pipeline.job import Job, Prepared, checkpoints_of, job_for, prepare, workdir_of
from fipsdask.pipeline.outcome import Outcome
from fipsdask.pipeline.products.network import network
from fipsdask.pipeline.products.resolution import resolution
from fipsdask.pipeline.products.results import tables_of
from fipsdask.pipeline.products.simulation import Simulated, simulate
from fipsdask.runtime.lanes import in_lanes
from fipsdask.runtime.places import Store
from fipsdask.runtime.s3 import S3Path
from fipsdask.runtime.sharing import sharing
from fipsdask.store.checkpoints import Checkpoints, read_checkpoints
from fipsdask.store.manifest import ROOT_FILE
from fipsdask.study.scenarios import FOLDER, folder_of, named, read_footprints
from fipsdask.study.settings.schema import RunFile

logger = logging.getLogger(__name__)

LANES = 3  # small scenarios that are solved at a time
SMALL_SECONDS, SMALL_BYTES = 3.0, 5e8  # of a solve, and of the run's own process


def prepare_scenario(main: RunFile, name: str) -> Prepared:
    where = {key: getattr(main, key) for key in ("output", "workdir", "cluster")}
    with named(settings := main.scenarios[name].settings.model_copy(update=where)):
        return prepare(cast(RunFile, settings))


def prepare_all(settings: RunFile) -> tuple[Prepared, dict[str, Prepared]]:
    """Check and plan the main problem and every scenario."""
    with sharing({} if settings.scenarios else None):
        return prepare(settings), {name: prepare_scenario(settings, name) for name in settings.scenarios}


class Scenarios:
    """Those of one run. Make it before anything is read, so that no change of a file is missed."""

    def __init__(self, main: RunFile, force: bool) -> None:
        self._main, self._output = main, output_for(main)
        self._inputs = record.of_scenarios(main)
        self._waiting: dict[str, Prepared] = {}
        self._done: dict[str, Outcome] = {}
        self._force = force

    def prepare(self) -> None:
        """Check and plan those that have to be solved, and see that the tables of the others can be published."""
        for name, inputs in self._inputs.items():
            if self._force or (kept := Outcome.read(self._folder(name), inputs)) is None:
                self._waiting[name] = prepare_scenario(self._main, name)
            else:
                self._output.check((), kept.to_publish(name))
                self._done[name] = kept

    def read(self, main: Prepared) -> None:
        if self._waiting:
            read_footprints((own.source for own in (main, *self._waiting.values())), self._output.problem)

    def solve(self, main: Job) -> dict[str, Outcome]:
        """Return the outcome of each. The main problem must have been solved, for them to share its statistics."""
        latest: dict[tuple[int, frozenset[str]], Store] = {}  # each lane's last checkpoints of some parts of the store
        reading = Lock()

        def solve_one(name: str, lane: int) -> None:
            with named((prepared := self._waiting[name]).settings):
                source, checkpoints = prepared.source, checkpoints_of(prepared.settings)
                # Where the main problem has a store of the user's, the output has none to add parts to.
                keep = main.source.keep and source.keep
                with reading:
                    job = job_for(prepared, (keep or source.read)(self._output.problem))
                if job.plan.method == "state":
                    _lend({checkpoints_of(self._main), latest.get((lane, job.built.parts), checkpoints)}, checkpoints)
                self._done[name] = self._solved(name, job)
                stages.finish(job)
            latest[lane, job.built.parts] = checkpoints
            del self._waiting[name]

        are_small = all(_is_small(own.plan) for own in self._waiting.values())
        in_lanes(solve_one, list(self._waiting), LANES if are_small else 1)
        return {name: self._done[name] for name in self._inputs}

    def clear_up(self) -> None:
        """Remove what was kept for scenarios that the run no longer has."""
        for folder in (self._output.own, workdir_of(self._main)):
            Checkpoints(folder / FOLDER).keep_only(self._inputs)

    def _folder(self, name: str) -> Store:
        return folder_of(name, self._output.own) / "tables"

    def _solved(self, name: str, job: Job) -> Outcome:
        if not len(job.problem.obs):
            logger.warning("In the scenario %r no observation is left, so its result is the prior.", name)
        posterior = stages.solve(job)
        simulated = Simulated() if job.settings.draws is None else simulate(job, posterior)
        tables = tables_of(job, posterior, simulated)
        tables |= dict([*network(job, posterior).tables(job.units), *resolution(job, posterior).tables()])
        return Outcome.of(job, posterior, tables).kept(self._folder(name), self._inputs[name], tables)


def _is_small(plan: RunPlan) -> bool:
    """A larger solve keeps the workers busy by itself, and has the memory and the scratch folder planned for it."""
    seconds = sum(own for stage, own in plan.stages.items() if stage not in ("start", "reading", "publishing"))
    return seconds <= SMALL_SECONDS and plan.client_bytes <= SMALL_BYTES


def _lend(lenders: Iterable[Store], borrower: Store) -> None:
    """Give a solve the statistics of others, as links. It takes those whose rows it has too, and drops the rest."""
    for lender in lenders:
        for checkpoint in read_checkpoints(lender / "statistics"):
            with suppress(FileExistsError):
                source, target = (own / "statistics" / checkpoint.name for own in (lender, borrower))
                _copy_part(source, target)


def _copy_part(source: Store, target: Store) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        shutil.copytree(source, target, copy_function=_link)
    elif isinstance(source, S3Path) and isinstance(target, S3Path) and source != target:
        description = source / ROOT_FILE  # goes last, since it makes the part count as whole
        for file in sorted(source.files(), key=description.__eq__):
            file.copy_to(target / file.key.removeprefix(f"{source.key}/"))


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without links
        shutil.copy(source, target)

"""The stages of a job: start its cluster, take in its files, solve, and publish."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from distributed import Client

from fipsdask.pipeline.job import Job, Prepared, checkpoints_of, job_for, workdir_of
from fipsdask.pipeline.outcome import Outcome
from fipsdask.pipeline.placement import client_of
from fipsdask.pipeline.products.results import Results, collect
from fipsdask.posterior import solving
from fipsdask.posterior.posterior import Posterior
from fipsdask.runtime.places import Store
from fipsdask.runtime.scratch import Scratch
from fipsdask.store import unfinished
from fipsdask.store.checkpoints import Checkpoints
from fipsdask.store.parts import remove_unused_parts
from fipsdask.study.settings.schema import RunFile

logger = logging.getLogger(__name__)


def scratch_of(settings: RunFile) -> Store:
    return workdir_of(settings) / "scratch"


@contextmanager
def running(job: Prepared) -> Iterator[Client]:
    """Give the client of the job's cluster, under which Dask's temporary folder is a scratch folder of the job's."""
    with (
        Scratch(scratch_of(job.settings)) as scratch,
        client_of(job.settings, job.plan.resources, scratch.folder) as client,
    ):
        yield client


def ingest(prepared: Prepared, resumed: str = "auto") -> Job:
    """Return the job with its problem in a store, which takes in whatever files are new."""
    source = prepared.source
    built = (source.store or source.read)(prepared.output.problem)
    if source.store is not None and not len(built.problem.obs):
        logger.warning("No observation is left, so the result is the prior.")
    return job_for(prepared, built, resumed)


def solve(job: Job) -> Posterior:
    settings = job.settings
    return solving.solve(
        job.problem,
        settings.method,
        settings.gamma,
        scratch_of(settings),
        tolerance=settings.tolerance,
        max_iterations=settings.max_iterations,
        effective_size=settings.effective_size,
        checkpoints=checkpoints_of(settings),
    )


def finish(job: Job) -> None:
    """Remove the checkpoints that serve only to resume a job, once its results are safe."""
    Checkpoints(checkpoints_of(job.settings) / unfinished.FOLDER).keep_only([])


def publish(
    job: Job,
    posterior: Posterior,
    scenarios: Mapping[str, Outcome] | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> Results:
    """Compute every result, and only then replace the earlier ones, unless `confirm` raises."""
    results = collect(job, posterior, scenarios or {})
    job.output.publish(posterior, results.files, confirm)
    finish(job)
    if job.source.store is not None:
        theirs = (outcome.parts for outcome in (scenarios or {}).values())
        remove_unused_parts(job.output.problem, job.built.parts.union(*theirs))
    return results

"""Run a job: start its cluster, solve, summarize and publish."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client

from fipsdask.api import solve
from fipsdask.pipeline.job import Job, job_for
from fipsdask.pipeline.results import Results, collect
from fipsdask.runtime.cluster import local_cluster
from fipsdask.runtime.progress import timing
from fipsdask.runtime.shelf import Shelf
from fipsdask.store.parts import remove_unused_parts

logger = logging.getLogger(__name__)


@contextmanager
def running(job: Job) -> Iterator[Client]:
    """Give the client of the job's cluster, under which Dask's temporary folder is a scratch folder of the job's."""
    with (
        Shelf(job.settings.workdir or job.settings.output) as scratch,
        local_cluster(job.plan.resources, scratch.folder, job.settings.cluster.dashboard) as client,
    ):
        yield client


def ingest(job: Job) -> Job:
    """Return the job with its problem in a store, which takes in whatever files are new."""
    if job.source.store is None:
        return job
    built = job.source.store(job.settings.output / "problem.zarr")
    if not len(built.problem.obs):
        logger.warning("No observation is left, so the result is the prior.")
    return job_for(job.settings, job.source, built, job.plan.resources)


@timing()
def execute(job: Job) -> Results:
    """Compute every result on the current client, and only then replace the earlier ones."""
    settings = job.settings
    posterior = solve(
        job.problem,
        job.plan.method,
        settings.gamma,
        tolerance=settings.tolerance,
        max_iterations=settings.max_iterations,
    )
    results = collect(job, posterior)
    job.output.publish(posterior, results.files)
    if job.source.store is not None:
        remove_unused_parts(settings.output / "problem.zarr")
    return results

"""Run a job: start its cluster, solve, summarize and publish."""

from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client

from fipsdask.api import solve
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.results import Results, collect
from fipsdask.runtime.cluster import local_cluster
from fipsdask.runtime.shelf import Shelf


@contextmanager
def running(job: Job) -> Iterator[Client]:
    """Give the client of the job's cluster, under which Dask's temporary folder is a scratch folder of the job's."""
    with (
        Shelf(job.settings.workdir or job.settings.output) as scratch,
        local_cluster(job.plan.resources, scratch.folder, job.settings.cluster.dashboard) as client,
    ):
        yield client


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
    job.output.publish(posterior, results.tables)
    return results

"""Run a job: start its cluster, solve, summarize and publish."""

from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client

from fipsdask.api import solve
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.results import Results, summarize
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
    posterior = solve(job.problem, job.plan.method, job.settings.gamma)
    results = summarize(posterior, job.aggregates, job.settings.draws)
    job.output.publish(posterior, results.tables)
    return results

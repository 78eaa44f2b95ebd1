"""Workers as the jobs of Slurm or PBS, one to a job, under a scheduler in this process."""

import logging
import math
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from distributed import Client, Security

from fipsdask.errors import ClusterError
from fipsdask.runtime.clusters.local import LOOPBACK, dashboard_options, serving_dashboard
from fipsdask.runtime.clusters.remote import security_from
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import DiskScratch
lazy from fipsdask.runtime.clusters.jobs import JOBS, JobQueueCluster  # which needs an extra

logger = logging.getLogger(__name__)

LIFETIME, STAGGER = 0.85, 0.05  # of the walltime, which also covers a worker's start and its retirement
IDLE_SECONDS = 120  # before a spare job is given up, since the next must queue again


@dataclass(frozen=True)
class Batch:
    """Jobs to ask for. `directives` and `setup` are lines of the job script, and all else is quoted in it."""

    system: str
    resources: Resources
    walltime: timedelta
    logs: Path
    min_workers: int = 1
    queue: str | None = None
    account: str | None = None
    directives: Sequence[str] = ()
    setup: Sequence[str] = ()
    python: str | None = None
    host: str | None = None
    interface: str | None = None
    tls: bool = True


@contextmanager
def temporary_tls(within: Path) -> Iterator[Security]:
    """Give a new certificate, in a folder that only this user can open and that is removed afterwards."""
    made = Security.temporary()
    with DiskScratch(within) as private:
        cert, key = (private.folder / name for name in ("cert.pem", "key.pem"))
        for path, text in ((cert, made.tls_worker_cert), (key, made.tls_worker_key)):
            path.touch(0o600)
            path.write_text(text)
        yield security_from(cert, cert, key)


def job_options(batch: Batch, security: Security | None) -> dict[str, Any]:
    """Return the arguments of a job. dask-jobqueue quotes none of them, so no path goes through its own options."""
    seconds = math.ceil(batch.walltime.total_seconds())
    arguments = ["--lifetime", f"{LIFETIME * seconds:.0f}s", "--lifetime-stagger", f"{STAGGER * seconds:.0f}s"]
    arguments += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    if batch.interface:
        arguments += ["--interface", batch.interface]
    if security is not None:
        files = security.get_tls_config_for_role("worker")
        arguments += ["--protocol", "tls", "--tls-ca-file", files["ca_file"]]
        arguments += ["--tls-cert", files["cert"], "--tls-key", files["key"]]
    job = "SLURM_JOB_ID" if batch.system == "slurm" else "PBS_JOBID%%.*"
    return {
        "job_name": "fipsdask",
        "cores": batch.resources.threads,
        "processes": 1,
        "memory": f"{batch.resources.memory:.0f}B",
        "walltime": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        "queue": batch.queue,
        "account": batch.account,
        "job_extra_directives": ["-o /dev/null", "-e /dev/null", *batch.directives],
        # Directives end at the first command, so nothing from here on can be one.
        "job_script_prologue": [f'exec >>{shlex.quote(str(batch.logs))}/"${{{job}}}.log" 2>&1', *batch.setup],
        "python": shlex.quote(batch.python or sys.executable),
        "worker_extra_args": [shlex.quote(argument) for argument in arguments],
    }


@dataclass(frozen=True)
class Submitted:
    client: Client
    failure: Callable[[], str | None]  # why no job will give a worker, once that is so
    adapt: Callable[[], object]  # to call when work starts; earlier, it would cancel the jobs that are queueing


@contextmanager
def batch_cluster(batch: Batch, shared: Path, dashboard: bool, dashboard_address: str | None) -> Iterator[Submitted]:
    """Submit the jobs, and cancel them afterwards. The keys are kept in `shared`, which the nodes must see."""
    if not all(map(find_spec, ["dask_jobqueue", *["cryptography"] * batch.tls])):
        raise ClusterError(f"Jobs on {batch.system} need an extra. In fipsdask's folder, run: pip install '.[cluster]'")
    kind: Any = JOBS[batch.system]
    if shutil.which(kind.submit_command) is None:
        raise ClusterError(
            f"There is no {kind.submit_command} here. Run this where jobs are submitted, or add --cluster local."
        )
    if not batch.tls:
        logger.warning("TLS is off, so whoever can reach the scheduler's port can run code as you.")
    shutil.rmtree(batch.logs, ignore_errors=True)
    batch.logs.mkdir(parents=True)
    scheduler = dashboard_options(dashboard, dashboard_address)
    scheduler |= {key: value for key, value in (("host", batch.host), ("interface", batch.interface)) if value}
    with ExitStack() as stack:
        security = stack.enter_context(temporary_tls(shared)) if batch.tls else None
        stack.enter_context(serving_dashboard(scheduler))
        try:
            cluster: JobQueueCluster = JobQueueCluster(
                job_cls=kind,
                security=security,
                scheduler_options=scheduler,
                silence_logs=logging.CRITICAL,
                logs=batch.logs,
                has_joined=lambda name: name in cluster.scheduler.aliases,
                **job_options(batch, security),
            )
        except RuntimeError as error:
            raise ClusterError(f"{error}. Check 'host' and 'interface' under [cluster].") from None
        stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster))
        cluster.scale(batch.resources.workers)

        def failure() -> str | None:
            failures = [job.failure for job in cluster.workers.copy().values()]
            return failures[0] if len(failures) == len(cluster.worker_spec) and failures and all(failures) else None

        limits = {"minimum": batch.min_workers, "maximum": batch.resources.workers}
        yield Submitted(
            client,
            failure,
            lambda: cluster.adapt(**limits, interval="1s", wait_count=IDLE_SECONDS, target_duration="1s"),
        )

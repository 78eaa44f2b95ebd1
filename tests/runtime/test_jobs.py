"""Whether a queued job counts as over, by what the batch system's query says."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from fipsdask.runtime.clusters.jobs import JOBS


@pytest.mark.parametrize(
    ("system", "answer", "is_over"),
    [
        ("slurm", "print('7 debug fipsdask PD')", False),
        ("slurm", "pass", True),
        ("slurm", "exit('slurm_load_jobs error: Invalid job id specified')", True),
        ("slurm", "exit('slurm_load_jobs error: Unable to contact slurm controller')", False),
        ("pbs", "exit('qstat: 7.server Job has finished')", True),
    ],
)
def test_a_job_is_over_only_if_the_queue_says_so(system, answer, is_over):
    kind = JOBS[system]
    job = SimpleNamespace(query=(sys.executable, "-c", answer), ended=kind.ended, job_id="7")
    assert asyncio.run(kind._is_over(job)) is is_over

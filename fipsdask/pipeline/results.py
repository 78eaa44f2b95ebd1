"""The tables and figures that a run reports."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from fipsdask.api import Operator, Posterior
from fipsdask.pipeline import diagnostics
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.sheets import Sheet, labels_of
from fipsdask.pipeline.simulation import simulate
from fipsdask.solvers.protocol import Estimate


@dataclass(frozen=True)
class Results:
    tables: Mapping[str, Sheet]
    dofs: Estimate
    reduced_chi2: float
    log_evidence: Estimate


def collect(job: Job, posterior: Posterior) -> Results:
    """Compute everything that the run file asks for."""
    simulated = simulate(job, posterior)
    tables = {
        name: Sheet(labels_of(W.rows), _moments(posterior, W).join(simulated.quantiles.get(name, [])))
        for name, W in job.aggregates.items()
    }
    return Results(
        tables | simulated.tables | dict(diagnostics.tables(job, posterior)),
        Estimate(posterior.dofs, posterior.dofs_error),
        posterior.reduced_chi2,
        Estimate(posterior.log_evidence, posterior.log_evidence_error),
    )


def _moments(posterior: Posterior, W: Operator) -> pd.DataFrame:
    means = {"prior_mean": (W @ posterior.problem.prior).values, "posterior_mean": (W @ posterior.mean).values}
    return pd.DataFrame(means).join(posterior.uncertainty(W).reset_index(drop=True))

"""The tables that judge the model: its Unknowns, its gamma, and how well it predicts."""

from collections.abc import Iterator

import pandas as pd
from scipy import sparse

from fipsdask.api import Operator, Posterior, Space, calibrate
from fipsdask.config.schema import Calibration, Checks, Draws
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.sheets import Sheet, labels_of


def tables(job: Job, posterior: Posterior) -> Iterator[tuple[str, Sheet]]:
    settings = job.settings
    if job.problem.parameters:
        yield "unknowns", Sheet.of(posterior.unknowns.join(posterior.best_evidence))
    if settings.gamma_sweep is not None:
        sweep = posterior.gamma_sweep(settings.gamma_sweep)
        yield "gamma_sweep", Sheet.of(sweep, f"the evidence is highest at gamma = {sweep.log_evidence.idxmax():g}")
    if settings.checks is not None and settings.draws is not None:
        yield "checks", _checks(posterior, settings.checks, settings.draws)
    if settings.cross_validation is not None:
        yield (
            "cross_validation",
            Sheet.of(posterior.cross_validate(job.held_out), "each group, predicted by the others"),
        )
    if settings.calibration is not None:
        yield "calibration", _calibration(job, settings.calibration)


def _checks(posterior: Posterior, settings: Checks, draws: Draws) -> Sheet:
    found = {
        against: posterior.check(settings.statistics, count=draws.count, seed=draws.seed, prior=against == "prior")
        for against in settings.against
    }
    return Sheet.of(pd.concat(found, names=["against"]), "a tail probability near 0 or 1 is a misfit")


def _calibration(job: Job, settings: Calibration) -> Sheet:
    """Test all the aggregates on the same simulated problems, as the rows of one operator."""
    chosen = {name: job.aggregates[name] for name in settings.aggregates or job.aggregates}
    matrix = sparse.vstack([W.matrix.whole().csr() for W in chosen.values()], format="csr")
    stacked = Operator(matrix, Space({"aggregates": pd.RangeIndex(matrix.shape[0])}), job.problem.prior.space)
    found = calibrate(job.problem, stacked, settings.runs, settings.levels, settings.seed, method=job.plan.method)
    labels = {name: labels_of(W.rows) for name, W in chosen.items()}
    if job.problem.parameters:
        labels["unknowns"] = job.problem.parameters.labels.to_frame(index=False)
    joined = pd.concat(labels, names=["table", None]).reset_index("table", allow_duplicates=True)
    return Sheet(
        joined.fillna("").reset_index(drop=True), found.reset_index(drop=True), "how often intervals hold the truth"
    )

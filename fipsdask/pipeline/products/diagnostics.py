"""The tables that judge the model: its Unknowns, its gamma, and how well it predicts."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fipsdask.model.space import BLOCK
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.extras import stacked
from fipsdask.pipeline.products.sheets import ResultTable, labels_of
from fipsdask.posterior.calibration import calibrate
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import outliers
from fipsdask.study.settings.results import Calibration, Checks, DrawSettings
from fipsdask.study.validation import HeldOut


def tables(job: Job, posterior: Posterior) -> Iterator[tuple[str, ResultTable]]:
    settings = job.settings
    if job.problem.parameters:
        best = [] if posterior.inference.log_evidence is None else posterior.best_evidence
        yield "unknowns", ResultTable.of(posterior.unknowns.join(best))
    if job.problem.obs_cov.df is not None:
        caption = f"the observations whose weight is below {outliers.LOW_WEIGHT}, the lowest first"
        yield "outliers", ResultTable.of(outliers.weighed_down(posterior), caption)
    if settings.gamma_sweep is not None:
        sweep = posterior.gamma_sweep(settings.gamma_sweep)
        yield (
            "gamma_sweep",
            ResultTable.of(sweep, f"the evidence is highest at gamma = {sweep.log_evidence.idxmax():g}"),
        )
    if settings.checks is not None and settings.draws is not None:
        yield "checks", _checks(posterior, settings.checks, settings.draws)
    if settings.cross_validation is not None:
        yield (
            "cross_validation",
            ResultTable.of(posterior.cross_validate(job.held_out), "each group, predicted by the others"),
        )
    if settings.calibration is not None:
        yield "calibration", _calibration(job, settings.calibration)
    if (held_out := job.built.held_out) is not None:
        yield from _validation(held_out, posterior, settings.draws or DrawSettings())


def _validation(held_out: HeldOut, posterior: Posterior, draws: DrawSettings) -> Iterator[tuple[str, ResultTable]]:
    series, units = (
        held_out.series(posterior, draws.count, draws.seed),
        held_out.rows.groupby("species")["units"].first(),
    )
    for name, frame, caption in (
        ("validation", series, "observations that are not fitted, with 95% predictive intervals"),
        (
            "validation_scores",
            held_out.scores(series),
            "a bias is modelled less observed",
        ),
    ):
        table = ResultTable.of(frame, caption)
        if len(units) == 1:
            yield name, replace(table, units=units.iloc[0])
        else:
            yield name, replace(table, labels=table.labels.assign(units=table.labels[BLOCK].map(units)))


def _checks(posterior: Posterior, settings: Checks, draws: DrawSettings) -> ResultTable:
    found = {
        against: posterior.check(settings.statistics, count=draws.count, seed=draws.seed, prior=against == "prior")
        for against in settings.against
    }
    return ResultTable.of(pd.concat(found, names=["against"]), "a tail probability near 0 or 1 is a misfit")


def _calibration(job: Job, settings: Calibration) -> ResultTable:
    """Test all the aggregates on the same simulated problems, as the rows of one operator."""
    chosen = {name: job.aggregates[name] for name in settings.aggregates or job.aggregates}
    found = calibrate(
        job.problem,
        stacked(job, list(chosen)),
        settings.runs,
        settings.levels,
        settings.seed,
        method=job.plan.method,
        effective_size=job.settings.effective_size,
    )
    labels = {name: labels_of(W.rows) for name, W in chosen.items()}
    if job.problem.parameters:
        labels["unknowns"] = job.problem.parameters.labels.to_frame(index=False)
    joined = pd.concat(labels, names=["table", None]).reset_index("table", allow_duplicates=True)
    return ResultTable(
        joined.fillna("").reset_index(drop=True), found.reset_index(drop=True), "how often intervals hold the truth"
    )

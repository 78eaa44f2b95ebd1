"""The report's sections on totals, maps and the fit. Each is a function that yields exhibits."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr

from fipsdask.model.labels import counted
from fipsdask.pipeline import labelling
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.pipeline.products.simulation import Simulated
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import levels, map_panels, maps, residuals, totals
from fipsdask.report.fit import Z95, ObservationFit
from fipsdask.report.page import Exhibit, PageTable
from fipsdask.study.settings.presentation import Figures

MOST_ROWS = 40  # of a table
MOST_FIGURES = 4  # of totals, and of maps


def with_units(name: str, units: str) -> str:
    return f"{name} ({units})" if units else name


def page_table(sheet: ResultTable, where: str = "") -> PageTable:
    labels, figures = sheet.head(MOST_ROWS)
    more = len(sheet.values) - len(labels)
    headings = [*map(str, labels), *(name.replace("_", " ") for name in figures)]
    note = f"… and {counted(more, 'more row')}{where}." if more else ""
    return PageTable(headings, np.hstack([labels, figures]).tolist(), labels.shape[1], note)


def of_table(job: Job, name: str, sheet: ResultTable) -> Exhibit:
    caption = sheet.caption and f"{sheet.caption[0].upper()}{sheet.caption[1:]}."
    return Exhibit(
        with_units(name, sheet.units), caption, table=page_table(sheet, f" in {job.output.table(name).name}")
    )


def of_totals(job: Job, tables: Mapping[str, ResultTable]) -> Iterator[Exhibit]:
    is_drawn = any("posterior_below" in tables[name].values for name in job.aggregates)
    kind = "lie between quantiles of draws" if is_drawn else f"reach {Z95} standard deviations to each side"
    yield Exhibit(text=f"A number after ± is one standard deviation. The 95% intervals, in the figures too, {kind}.")
    for k, (name, W) in enumerate(job.aggregates.items()):
        sheet, exhibit = tables[name], of_table(job, name, tables[name])
        if k < MOST_FIGURES and W.rows.size:
            names = {spelled: country.name for spelled, country in sheet.known.items()}
            draw = partial(totals.draw, sheet.values, W.rows, sheet.units, names)
            exhibit = replace(exhibit, draw=draw, name=f"totals-{name}")
        yield exhibit
    yield from (of_table(job, name, tables[name]) for name in job.settings.derived)


def of_maps(job: Job, posterior: Posterior, simulated: Simulated, fluxes: Path | None) -> Iterator[Exhibit]:
    asked, rows = job.settings.figures or Figures(), job.built.rows
    if fluxes is not None:
        fields = {"Total flux": _flux_fields(job, fluxes, asked.units)}
    else:
        blocks, units = (
            list(maps.gridded(posterior.space))[:MOST_FIGURES],
            labelling.state_units(job.settings, job.built),
        )
        fields = {block: maps.of_block(posterior, block, simulated.variances, units.get(block, "")) for block in blocks}
    if not fields:
        return
    sites = maps.places_in(job.problem.obs.space) if rows is None else maps.places(rows)
    style = map_panels.MapStyle(asked.extent, asked.colors, asked.limits, asked.log)
    for k, (name, own) in enumerate(fields.items()):
        text = "Means over the whole period."
        if own.reduction is not None:
            text += " The reduction is that of the standard deviation of one cell in one step"
            text += f", estimated from {simulated.variance_draws:,} draws." if simulated.variance_draws else "."
        draw = partial(map_panels.draw, replace(own, sites=sites if own.in_degrees else None), style)
        yield Exhibit(name, text, draw, name=f"maps-{k + 1}" if k else "maps")


def _flux_fields(job: Job, fluxes: Path, units: str | None) -> maps.Fields:
    assert job.built.emissions is not None
    with xr.open_dataset(fluxes, engine="netcdf4") as opened:
        fields = maps.of_fluxes(opened).emitted(job.settings.gas, units)
    if fields.countries is None and (interest := job.built.emissions.interest) is not None:
        return replace(fields, countries=np.where(interest, 0, -1).reshape(fields.prior.shape))
    return fields


def of_fit(job: Job, posterior: Posterior, fit: ObservationFit | None) -> Iterator[Exhibit]:
    if fit is None:
        yield Exhibit(text="There are no observations, so the posterior is the prior.")
        return
    units, shown, used = labelling.obs_units(job.settings, job.built), fit.space.size, len(job.problem.obs)
    text = f"This section rests on a sample of {shown:,} of the {used:,} observations. " if shown < used else ""
    prior = None if job.built.rows is None else job.built.rows["baseline"].to_numpy(float)
    baseline = None if job.settings.imi else fit.baseline(posterior, prior)  # IMI's offset is no baseline
    if baseline is not None:
        text += "The baseline is what the posterior gives without any flux. "
    check = "Residuals are observed less posterior. They are somewhat narrower than the standard normal if the errors "
    check += "are as stated."
    if fit.df is not None:
        check += " A residual with a Student-t error is shown as the standard normal value that is equally rare."
    if fit.replicated is None:
        text += "A covariance is not positive semidefinite, so there are no predictive intervals or checks."
    else:
        text += f"Intervals include the observation error, and come from {len(fit.replicated):,} draws."
        check += " Where the observed percentiles leave their band, data simulated from the posterior are unlike them."
    series = partial(residuals.series, residuals.series_of(fit, units, baseline))
    yield Exhibit("Observed and modelled", text, series, name="series")
    draw = partial(residuals.residuals, replace(fit, sample=None), units)
    yield Exhibit("Residuals and predictive check", check, draw, name="residuals")
    each = [f"{block} in {own}" for block, own in units.items()] if len(fit.space.blocks) > 1 else units.values()
    title = with_units("Errors", ", ".join(each))
    yield Exhibit(
        title, "A bias is the mean of modelled less observed.", table=page_table(ResultTable.of(fit.scores()))
    )


def of_validation(job: Job, tables: Mapping[str, ResultTable]) -> Iterator[Exhibit]:
    if (held := job.built.held_out) is None or not len(held.obs):
        return
    names = {"prior_mean": "prior", "posterior_mean": "posterior", "posterior_low": "low", "posterior_high": "high"}
    table = tables["validation"].values.rename(columns=names)[["observed", *names.values()]]
    units = held.rows.groupby("species")["units"].first()
    series = [
        residuals.Series(name, labels, table.iloc[rows], units.get(block, ""))
        for block, name, rows, labels in levels.groups(held.obs.space)
    ]
    text = f"These observations are not fitted. {job.output.table('validation').name} has every value."
    yield Exhibit("Observed and predicted", text, partial(residuals.series, series), name="validation")
    yield of_table(job, "validation_scores", tables["validation_scores"])

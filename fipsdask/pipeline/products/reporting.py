"""What a run's report says."""

import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xarray as xr

from fipsdask.model.labels import counted
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.diagnostics import dofs_of_interest, doubts, figures
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.pipeline.products.simulation import Simulated
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import maps, page, residuals, totals
from fipsdask.report.fit import Z95, ObservationFit
from fipsdask.report.page import Exhibit, Headline, Page, PageTable
from fipsdask.report.rounding import form_for
from fipsdask.runtime.progress import Stopwatch, timing
from fipsdask.runtime.scratch import Scratch

MOST_ROWS = 40  # of a table
MOST_FIGURES = 4  # of totals, and of maps
PACKAGES = ("fipsdask", "numpy", "scipy", "pandas", "xarray", "dask", "zarr", "matplotlib")


def report(
    job: Job, posterior: Posterior, tables: Mapping[str, ResultTable], simulated: Simulated, fluxes: Path | None
) -> str:
    """Return the page. Its figures are drawn on the current client."""
    results = [*job.aggregates, *job.derived]
    with timing() as stopwatch, Scratch(job.settings.workdir) as scratch:
        sections = {
            "Warnings": [Exhibit(text=doubt) for doubt in doubts(posterior, simulated.fitted)],
            "Scope": [Exhibit(items=job.built.notes)] if job.built.notes else [],
            "Totals": list(_totals(job, posterior, tables)),
            "Maps": list(_maps(posterior, simulated, fluxes)),
            "Fit to the observations": list(_fit(job, simulated.fitted)),
            "Diagnostics": [
                _diagnostics(posterior),
                *(_part(job, name, sheet) for name, sheet in tables.items() if name not in results),
            ],
            "What was left out": [_left_out(job)],
        }
        images = page.images([part for parts in sections.values() for part in parts], scratch)
    sections["How it was run"] = _provenance(job, posterior, stopwatch)
    observations, elements = job.problem.shape
    subtitle = (
        f"{counted(elements, 'state element')} estimated from {counted(observations, 'observation')}. "
        f"Written by fipsdask {_versions()['fipsdask']} on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC."
    )
    folder = job.output.folder.absolute()
    title = f"Inversion report: {folder.parent.name}/{folder.name}"
    return page.html(Page(title, subtitle, list(_headlines(job, posterior, tables)), sections), images)


def _headlines(job: Job, posterior: Posterior, tables: Mapping[str, ResultTable]) -> Iterator[Headline]:
    for name in [name for name in job.aggregates if len(tables[name].values) == 1][:2]:
        row, labels = tables[name].values.iloc[0], tables[name].head(1)[0].iloc[0]
        form, title = form_for(row.posterior_std), ", ".join(dict.fromkeys([name, *labels]))
        prior = "a flat prior" if row.prior_std == np.inf else f"prior {row.prior_mean:{form}} ± {row.prior_std:{form}}"
        value = f"{row.posterior_mean:{form}} ± {row.posterior_std:{form}}"
        yield Headline(_with_units(title, tables[name].units), value, f"mean ± std; {prior}")
    lost = sum(count for (what, _), count in job.built.left_out.items() if what.startswith("observation"))
    yield Headline("Observations used", f"{len(job.problem.obs):,}", f"{lost:,} left out")
    if posterior.inference.dofs is not None:
        if (own := dofs_of_interest(posterior, job.built.interest)) is not None:
            yield Headline("DOFS of the region of interest", f"{own:,.1f}", "without buffer, boundary and OH")
        yield Headline(
            "Degrees of freedom for signal", f"{posterior.dofs:,.1f}", f"of {posterior.space.size:,} elements"
        )
    if len(job.problem.obs):
        yield Headline("Reduced chi-squared", f"{posterior.reduced_chi2:.2f}", "near 1 if the errors are as stated")


def _with_units(name: str, units: str) -> str:
    return f"{name} ({units})" if units else name


def _table(sheet: ResultTable, where: str = "") -> PageTable:
    labels, figures = sheet.head(MOST_ROWS)
    more = len(sheet.values) - len(labels)
    headings = [*map(str, labels), *(name.replace("_", " ") for name in figures)]
    note = f"… and {counted(more, 'more row')}{where}." if more else ""
    return PageTable(headings, np.hstack([labels, figures]).tolist(), labels.shape[1], note)


def _part(job: Job, name: str, sheet: ResultTable, draw: partial | None = None) -> Exhibit:
    caption = sheet.caption and f"{sheet.caption[0].upper()}{sheet.caption[1:]}."
    return Exhibit(_with_units(name, sheet.units), caption, draw, _table(sheet, f" in {job.output.table(name).name}"))


def _totals(job: Job, posterior: Posterior, tables: Mapping[str, ResultTable]) -> Iterator[Exhibit]:
    kind = "between quantiles of draws" if posterior.is_sampled else f"of ± {Z95} standard deviations"
    yield Exhibit(text=f"Figures show means with 95% intervals {kind}. Tables show the mean ± one standard deviation.")
    for k, (name, W) in enumerate(job.aggregates.items()):
        sheet = tables[name]
        if k < MOST_FIGURES and W.rows.size:
            table = totals.with_intervals(sheet.values, posterior, W)
            yield _part(job, name, sheet, partial(totals.draw, table, W.rows, sheet.units))
        else:
            yield _part(job, name, sheet)
    yield from (_part(job, name, tables[name]) for name in job.settings.derived)


def _maps(posterior: Posterior, simulated: Simulated, fluxes: Path | None) -> Iterator[Exhibit]:
    if fluxes is not None:
        with xr.open_dataset(fluxes, engine="netcdf4") as opened:
            fields = {"Total flux": maps.of_fluxes(opened)}
    else:
        blocks = list(maps.gridded(posterior.space))[:MOST_FIGURES]
        fields = {block: maps.of_block(posterior, block, simulated.variances) for block in blocks}
    text = "Means over the whole period."
    for name, own in fields.items():
        reduction = " The reduction is that of the standard deviation of one cell in one step"
        reduction += f", estimated from {simulated.variance_draws:,} draws." if simulated.variance_draws else "."
        yield Exhibit(name, text + ("" if own.reduction is None else reduction), partial(maps.draw, own))


def _fit(job: Job, fit: ObservationFit | None) -> Iterator[Exhibit]:
    if fit is None:
        yield Exhibit(text="There are no observations, so the posterior is the prior.")
        return
    units, shown, used = job.built.obs_units, fit.space.size, len(job.problem.obs)
    text = f"This section rests on a sample of {shown:,} of the {used:,} observations. " if shown < used else ""
    check = "Residuals are somewhat narrower than the standard normal if the errors are as stated."
    if fit.replicated is None:
        text += "A covariance is not positive semidefinite, so there are no predictive intervals or checks."
    else:
        text += f"Intervals include the observation error, and come from {len(fit.replicated):,} draws."
        check += " Where the observed percentiles leave their band, data simulated from the posterior are unlike them."
    yield Exhibit("Observed and modelled", text, partial(residuals.series, replace(fit, replicated=None), units))
    yield Exhibit("Residuals and predictive check", check, partial(residuals.residuals, fit, units))
    scores = _table(ResultTable.of(fit.scores()))
    yield Exhibit(_with_units("Errors", units), "A bias is the mean of modelled less observed.", table=scores)


def _diagnostics(posterior: Posterior) -> Exhibit:
    rows = figures(posterior) | {"Gamma, which divides the observation error covariance": f"{posterior.gamma:g}"}
    return Exhibit(table=PageTable((), list(rows.items())))


def _left_out(job: Job) -> Exhibit:
    rows = [(what, reason, f"{count:,}") for (what, reason), count in job.built.left_out.items() if count]
    return Exhibit(table=PageTable(("what", "reason", "count"), rows, 2)) if rows else Exhibit(text="Nothing.")


def _provenance(job: Job, posterior: Posterior, stopwatch: Stopwatch) -> list[Exhibit]:
    times = {**stopwatch.seconds, "in all, up to this report": stopwatch.elapsed}
    settings = job.settings.model_dump(exclude_none=True, warnings=False)
    plan = PageTable((), list(posterior.plan.facts.items()), 2)
    return [
        *([Exhibit("Run file", code=job.text)] if job.text else []),
        Exhibit(
            "Settings, with their defaults",
            code=json.dumps(settings, indent=2, default=str, ensure_ascii=False),
            is_folded=True,
        ),
        Exhibit("Plan, as projected", table=plan, is_folded=True),
        Exhibit("Timings", table=PageTable(("stage", "seconds"), [(stage, f"{s:,.2f}") for stage, s in times.items()])),
        Exhibit("Versions", ", ".join(f"{name} {number}" for name, number in _versions().items())),
    ]


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES} | {"Python": platform.python_version()}

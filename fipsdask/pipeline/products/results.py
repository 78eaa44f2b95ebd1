"""The tables, datasets and report of a run."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fipsdask.pipeline.job import Job
from fipsdask.pipeline.outcome import Outcome
from fipsdask.pipeline.output import Files, basis_file
from fipsdask.pipeline.products import diagnostics, fluxie, netcdf, paris
from fipsdask.pipeline.products.comparison import Comparison
from fipsdask.pipeline.products.network import network
from fipsdask.pipeline.products.network_sections import of_network, of_resolution
from fipsdask.pipeline.products.overview import Overview, overview
from fipsdask.pipeline.products.reporting import report
from fipsdask.pipeline.products.resolution import resolution
from fipsdask.pipeline.products.sections import of_table
from fipsdask.pipeline.products.sheets import ResultTable, labels_of
from fipsdask.pipeline.products.simulation import Simulated, simulate
from fipsdask.posterior.posterior import Posterior
from fipsdask.report.totals import moments
from fipsdask.report.verdict import Level
from fipsdask.runtime.scratch import DiskScratch

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    tables: Mapping[str, ResultTable]
    files: Files  # everything to publish beside the posterior, the tables too
    overview: Overview


def tables_of(job: Job, posterior: Posterior, simulated: Simulated) -> dict[str, ResultTable]:
    """Return the tables that are shown as they are."""
    tables = {}
    for name, W in job.aggregates.items():
        values = moments(posterior, W, job.shifts.get(name, 0.0)).reset_index(drop=True)
        values = values.join(simulated.quantiles.get(name, []))
        tables[name] = ResultTable(
            labels_of(W.rows), values, units=job.units.get(name, ""), known=job.known.get(name, {})
        )
    return tables | simulated.tables | dict(diagnostics.tables(job, posterior))


def collect(job: Job, posterior: Posterior, scenarios: Mapping[str, Outcome]) -> Results:
    """Compute everything that the run file asks for."""
    tables = tables_of(job, posterior, simulated := simulate(job, posterior))
    compared = []
    if scenarios:
        comparison = Comparison.of(job, Outcome.of(job, posterior, tables), scenarios)
        tables["scenarios"] = comparison.table
        compared = [*comparison.exhibits(), of_table(job, "scenarios", comparison.table)]
    summary = overview(job, posterior, tables, simulated.fitted)
    if summary.verdict.level == Level.BAD:
        logger.warning("%s. %s", summary.verdict.title, summary.verdict.findings[0].text)
    sites, resolved = network(job, posterior), resolution(job, posterior)
    further = dict([*sites.tables(job.units), *resolved.tables()])  # too long to be shown as they are
    for note in sites.notes:
        logger.log(logging.WARNING if job.settings.worth and not sites.candidates else logging.INFO, "%s", note)
    scratch = DiskScratch(posterior.inference.scratch)  # NetCDF is written to a disk
    written = {path.name: path for path in paris.write(job, posterior, simulated.deviations, scratch.folder)}
    stds = {
        name: tables[name].values["posterior_std"]
        for name in job.aggregates
        if job.settings.resolution or "time" not in tables[name].labels
    }
    more = {
        "Scenarios": compared,
        "The network": list(of_network(sites, job.units)),
        "What the data resolve": list(of_resolution(resolved, stds)),
    }
    shown = report(job, posterior, summary, simulated, written.get(fluxie.FLUXES), more)
    sectors = job.built.emissions.recipe.sectors if job.built.emissions else []
    automatic = [sector for sector in sectors if sector.zones is not None]
    files: Files = {
        **{job.output.table(name).name: sheet.to_csv for name, sheet in (tables | further).items()},
        **{name: partial(_move, scratch, name) for name in written},
        **_for_fluxie(job),
        **({} if simulated.draws is None else {"draws.nc": partial(netcdf.write, simulated.draws)}),
        **{basis_file(own.name): partial(netcdf.write, own.basis().to_dataset()) for own in automatic},
        **{path: copy for name, own in scenarios.items() for path, copy in own.to_publish(name).items()},
        **{name: partial(Path.write_bytes, data=data) for name, data in shown.items()},
    }
    return Results(tables, files, summary)


def _for_fluxie(job: Job) -> Files:
    if (built := job.built).emissions is None:
        return {}
    rows = [own for own in (built.rows, built.held_out and built.held_out.rows) if own is not None]
    return fluxie.files(job.settings, built.emissions, job.countries, rows)


def _move(scratch: DiskScratch, name: str, path: Path) -> None:
    shutil.move(scratch.folder / name, path)

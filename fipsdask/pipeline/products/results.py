"""The tables, datasets and report of a run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xarray as xr

from fipsdask.pipeline.job import Job
from fipsdask.pipeline.output import REPORT, Files
from fipsdask.pipeline.products import diagnostics, paris
from fipsdask.pipeline.products.reporting import report
from fipsdask.pipeline.products.sheets import ResultTable, labels_of
from fipsdask.pipeline.products.simulation import simulate
from fipsdask.posterior.posterior import Posterior
from fipsdask.report.totals import moments

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    tables: Mapping[str, ResultTable]
    files: Files  # everything to publish beside the posterior, the tables too
    figures: Mapping[str, str]  # that judge the whole solve


def collect(job: Job, posterior: Posterior) -> Results:
    """Compute everything that the run file asks for."""
    simulated, tables = simulate(job, posterior), {}
    for name, W in job.aggregates.items():
        values = moments(posterior, W, job.shifts.get(name, 0.0)).reset_index(drop=True)
        values = values.join(simulated.quantiles.get(name, []))
        tables[name] = ResultTable(labels_of(W.rows), values, units=job.units.get(name, ""))
    tables |= simulated.tables | dict(diagnostics.tables(job, posterior))
    for doubt in diagnostics.doubts(posterior, simulated.fitted):
        logger.warning("%s", doubt)
    datasets = paris.datasets(job, posterior)
    netcdf = datasets | ({} if simulated.draws is None else {"draws": simulated.draws})
    page = report(job, posterior, tables, simulated, datasets.get("fluxes"))
    files: Files = {
        **{job.output.table(name).name: sheet.to_csv for name, sheet in tables.items()},
        **{f"{name}.nc": partial(_write_netcdf, data) for name, data in netcdf.items()},
        REPORT: partial(Path.write_text, data=page, encoding="utf-8"),
    }
    return Results(tables, files, diagnostics.figures(posterior, job.built.interest))


def _write_netcdf(data: xr.Dataset | xr.DataTree, path: Path) -> None:
    try:
        data.to_netcdf(path, engine="netcdf4")
    except RuntimeError as error:  # how the library reports a full disk, without saying so
        raise OSError(f"{path.name} cannot be written ({error}). Check for room and quota in the output.") from None

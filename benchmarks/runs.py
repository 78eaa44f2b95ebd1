"""Whole runs from NAME files to the report: a long record, a native grid, and how well `plan` foresees a run."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import fipsdask as fd
from benchmarks.harness import Setting, peak_bytes, report, reset_peak, seconds
from fipsdask.runtime.resources import in_bytes

PLUMES, COUNTRIES = 36, 5  # the winds that a tower sees, and the bands of the mask
SIGNAL, NOISE, FLUX = 40.0, 5.0, 1e-8  # ppb, ppb and mol m-2 s-1
GOAL_SECONDS, GOAL_RATIO = 600, 3


@dataclass(frozen=True)
class Campaign:
    """Hourly data from some towers, and the keys that its run has beside the usual ones."""

    towers: int
    months: int
    shape: tuple[int, int]
    sector: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path, rng: np.random.Generator) -> fd.Study:
        folder.mkdir(exist_ok=True)
        grid = {"lat": 11 + 0.234 * np.arange(self.shape[0]), "lon": -98 + 0.352 * np.arange(self.shape[1])}
        flux = FLUX * rng.lognormal(-0.5, 1, self.shape)
        xr.DataArray(flux, grid, name="flux", attrs={"units": "mol/m2/s"}).to_netcdf(folder / "flux.nc")
        bands = np.broadcast_to(1 + COUNTRIES * np.arange(self.shape[1]) // self.shape[1], self.shape)
        xr.DataArray(bands, grid, name="region").to_netcdf(folder / "mask.nc")
        for tower in range(self.towers):
            self._write_tower(folder, f"T{tower}", grid, flux, rng)
        settings = {
            "output": "result",
            "species": "ch4",
            "footprints": {"files": "T*.nc"},
            "observations": {"files": "T*.csv", "units": "ppb"},
            "sectors": {"all": {"files": "flux.nc", "std": "50%"} | self.sector},
            "background": {"value": "1900 ppb"},
            "errors": {"std": f"{NOISE} ppb"},
            "totals": {"countries": {"mask": "mask.nc", "frequency": "1 month"}},
            "cluster": {"workers": 2, "memory": "4GB", "dashboard": False},
        }
        return fd.Study(settings | self.keys, folder)

    def _write_tower(
        self, folder: Path, site: str, grid: dict[str, np.ndarray], flux: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Each hour's footprint is a wedge upwind of the tower, over about a tenth of the grid."""
        down, across = np.indices(self.shape) - (rng.uniform(0.3, 0.7, 2) * self.shape)[:, None, None]
        winds = np.linspace(0, 2 * np.pi, PLUMES, endpoint=False)[:, None, None]
        plumes = (np.cos(np.arctan2(down, across) - winds) > 0.95) / (1 + np.hypot(down, across))
        plumes = (plumes * 1e-9 * SIGNAL / np.tensordot(plumes, flux).mean()).astype(np.float32)
        signals, tables = 1e9 * np.tensordot(plumes, flux), []
        for month in pd.period_range("2014-01", periods=self.months, freq="M"):
            times = pd.date_range(month.start_time, month.end_time, freq="h")
            wind, mixing = rng.integers(PLUMES, size=len(times)), rng.uniform(0.5, 1.5, len(times)).astype(np.float32)
            feet = xr.DataArray(plumes[wind] * mixing[:, None, None], {"time": times, **grid}, name="fp")
            feet.assign_attrs(units="(mol/mol)/(mol/m2/s)").to_netcdf(folder / f"{site}_{month}.nc")
            values = 1900 + 1.2 * mixing * signals[wind] + rng.normal(0, NOISE, len(times))
            tables.append(pd.DataFrame({"site": site, "time": times, "value": values, "std": 1.0}))
        pd.concat(tables).to_csv(folder / f"{site}.csv", index=False)


MONTHLY = {"state": {"step": "1 month"}}
CORRELATED = {"errors": {"std": f"{NOISE} ppb", "timescale": "12h"}}
DECADE = Campaign(5, 120, (20, 20), {"timescale": "60D", "length": "100km"}, MONTHLY | CORRELATED)
NATIVE = Campaign(4, 1, (293, 391), {"length": "100km"})
UNKNOWN = {"errors": {"std": f"{NOISE} ppb", "unknown": {"prior": "lognorm", "s": 0.5}}}
DAILY = {"state": {"step": "1D"}}
CHECKED = {"draws": {"count": 4000}, "prediction": {}, "cross_validation": {"by": "site", "frequency": "7D"}}
KINDS = {
    "reading": Campaign(2, 2, (293, 391), {"coarsen": 20}, MONTHLY),
    "long record": replace(DECADE, months=24),
    "wide": replace(NATIVE, towers=2, shape=(150, 200)),
    "unknown": Campaign(4, 3, (30, 30), {}, MONTHLY | UNKNOWN),
    "lognormal": Campaign(2, 1, (20, 20), {"lognormal": True}),
    "checks": Campaign(4, 12, (20, 20), {"coarsen": 2}, MONTHLY | CHECKED),
    "maps": Campaign(1, 12, (150, 200), {"coarsen": 100}, DAILY),
}


def _after_reading(name: str, campaign: Campaign, setting: Setting) -> None:
    study = campaign.write(setting.folder, setting.rng())
    reset_peak()
    with fd.Run(study) as run:
        reading, rest = seconds(run.ingest), seconds(run.publish)
        worker = max(run.client.run(peak_bytes).values())
        figure = f"{rest:.0f} s after {reading:.0f} s; {run.plan.method}, {in_bytes(worker)} a worker"
    report(name, f"{figure}, {in_bytes(peak_bytes())} here", f"{GOAL_SECONDS} s", rest <= GOAL_SECONDS)


def decade_run(setting: Setting) -> None:
    """Ten years of hourly data from five towers, correlated errors and monthly fluxes: from reading to the report."""
    _after_reading("decade run", DECADE, setting)


def native_run(setting: Setting) -> None:
    """A month on 293 x 391 cells with a correlation length: from reading to the report."""
    _after_reading("native run", NATIVE, setting)


def plan(setting: Setting) -> None:
    """The time that `plan` projects for seven kinds of run, against the time that each takes."""
    for name, campaign in KINDS.items():
        varied = replace(campaign, shape=(setting.vary(campaign.shape[0]), setting.vary(campaign.shape[1])))
        study = varied.write(setting.folder / name, setting.rng())
        with fd.Run(study) as run:
            start, projected = time.perf_counter(), run.plan.seconds
            run.publish()
            measured = time.perf_counter() - start
        ratio = max(projected / measured, measured / projected)
        figure = f"{ratio:.1f}x off: {projected:.0f} s projected, {measured:.0f} s measured ({run.plan.method})"
        report(f"plan: {name}", figure, f"{GOAL_RATIO}x", ratio <= GOAL_RATIO)

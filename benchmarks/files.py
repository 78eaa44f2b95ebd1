"""From footprint files to a stored problem."""

import shutil
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

import fipsdask as fd
from benchmarks.harness import Setting, cluster, peak_bytes, process_pool, report, report_ratio
from fipsdask.pipeline import stages
from fipsdask.pipeline.job import prepare
from fipsdask.runtime.resources import in_bytes
from fipsdask.study.settings.loading import load

HOURS, SITES = 24, 10
RUN = """
output = "result"
species = "ch4"
footprints = {{ files = "feet/{pattern}" }}
observations = {{ files = "obs.csv", units = "ppb" }}
state = {{ step = "7D" }}
sectors.all = {{ files = "flux.nc", std = 0.5, coarsen = 2 }}
background = {{ value = "0 ppb" }}
errors = {{ std = "5 ppb" }}
"""


def write_campaign(folder: Path, count: int, side: int, rng: np.random.Generator) -> tuple[list[Path], xr.DataArray]:
    """Write compressed footprints that are 2% non-zero, their observations, and an inventory."""
    grid = {"lat": 40 + 0.1 * np.arange(side), "lon": -112 + 0.1 * np.arange(side)}
    flux = xr.DataArray(rng.lognormal(-4, 1, (side, side)), grid, name="flux", attrs={"units": "umol m-2 s-1"})
    flux.to_netcdf(folder / "flux.nc")
    times = pd.date_range("2024-01-02", periods=count // SITES, freq="h")
    obs = pd.MultiIndex.from_product([range(SITES), times], names=["site", "time"]).to_frame(index=False)
    obs.assign(value=20.0, std=1.0).to_csv(folder / "obs.csv", index=False)
    paths, plume = [], round(side * 0.02**0.5)
    for site, time in obs.itertuples(index=False):
        foot = np.zeros((HOURS, side, side), np.float32)
        for layer, (i, j) in zip(foot, rng.integers(side - plume, size=(HOURS, 2)), strict=True):
            layer[i : i + plume, j : j + plume] = 1e-3 * rng.random((plume, plume))
        paths.append(folder / f"feet/{site}/{time:%Y%m%d%H%M}_foot.nc")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        with netCDF4.Dataset(paths[-1], "w") as file:
            for name, values in {"time": time.timestamp() + 3600 * np.arange(-HOURS, 0), **grid}.items():
                file.createDimension(name, len(values))
                file.createVariable(name, "f8", name)[:] = values
            file["time"].units = "seconds since 1970-01-01 00:00:00Z"
            file.createVariable("foot", "f4", ("time", *grid), zlib=True, fill_value=-1)[:] = foot
            file["foot"].units = "ppm (umol-1 m2 s)"
    return paths, flux


def _signal(flux: np.ndarray, path: Path) -> float:
    with xr.open_dataset(path) as data:
        return 1e3 * np.vdot(data["foot"].to_numpy().sum(axis=0, dtype=float), flux)


def ingest(setting: Setting) -> None:
    """10,000 STILT files of 24 x 60 x 60 into a store, against a loop over xarray.open_dataset on both cores."""
    folder = setting.folder
    paths, flux = write_campaign(folder, setting.vary(10_000), setting.vary(60), setting.rng())

    def loop() -> np.ndarray:
        return np.array(list(pool.map(partial(_signal, flux.to_numpy()), paths, chunksize=100)))

    def run_file(pattern: str = "*/*.nc") -> np.ndarray:
        shutil.rmtree(folder / "result", ignore_errors=True)
        (folder / "run.toml").write_text(RUN.format(pattern=pattern))
        problem = stages.ingest(prepare(load(folder / "run.toml"))).problem
        return (problem.forward @ problem.prior).values

    def python() -> np.ndarray:
        forward = fd.readers.footprints(paths)
        prior = fd.Vector(np.resize(1e3 * flux.to_numpy(), len(forward.cols)), forward.cols)
        unit, obs = fd.Independent(), fd.Vector(np.zeros(len(paths)), forward.rows)
        fd.Problem(prior, unit, obs, unit, forward).to_zarr(folder / "p.zarr", overwrite=True)
        return (fd.open_problem(folder / "p.zarr").forward @ prior).to_series().sort_index().to_numpy()

    with process_pool() as pool, cluster() as client:
        run_file("0/*.nc")
        small = max(client.run(peak_bytes).values())
        run_file()
        large = max(client.run(peak_bytes).values())
        figure = f"{in_bytes(large)} against {in_bytes(small)} for a tenth of the files"
        report("ingest: worker's peak", figure, "+20%", large < 1.2 * small)
        theirs, ours, lazy = setting.race(loop, run_file, python)
    report_ratio("ingest: run file", theirs, ours, 2)
    report_ratio("ingest: Python", theirs, lazy, 2)

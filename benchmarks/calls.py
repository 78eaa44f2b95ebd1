"""The calls and commands around a solve. They have no goals, so these are plain times."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

import fipsdask as fd
from benchmarks.harness import Setting, report


def _million(setting: Setting) -> pd.Series:
    sites, hours = [f"site {k}" for k in range(setting.vary(1_000))], pd.date_range("2024", periods=1_000, freq="h")
    return pd.Series(1.0, pd.MultiIndex.from_product([sites, hours], names=["site", "time"]), name="value")


def calls(setting: Setting) -> None:
    """Matching and grouping a million labels, the readers, the import and the commands."""
    rng, folder, side = setting.rng(), setting.folder, setting.vary(1_000)
    series = _million(setting)
    shuffled, space = series.sample(frac=1, random_state=rng).swaplevel(), fd.Space({"value": series.index})
    grid = {"lat": np.linspace(-60, 60, side), "lon": np.linspace(-100, 100, 1_000)}
    xr.DataArray(rng.integers(200, size=(side, 1_000)), grid, name="region").to_netcdf(folder / "map.nc")

    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=folder)

    jobs = {
        "match shuffled labels": lambda: fd.Vector(fd.Vector.from_series(shuffled), space),
        "sum by site and day": lambda: fd.aggregate.sum(space, ["site", pd.Grouper(key="time", freq="D")]),
        "readers.flux": partial(fd.readers.flux, folder / "map.nc"),
        "readers.regions": partial(fd.readers.regions, folder / "map.nc"),
        "import fipsdask": partial(python, "-c", "import fipsdask"),
        "and its first name": partial(python, "-c", "from fipsdask import solve"),
        "fipsdask --help": partial(python, "-m", "fipsdask", "--help"),
        "fipsdask demo": partial(python, "-m", "fipsdask", "demo"),
    }
    for name, job in jobs.items():
        print(f"{name:<26}{setting.median(job):.2f} s", flush=True)


def csv(setting: Setting) -> None:
    """A CSV file of a million observations, against pandas.read_csv with dates."""
    series, path = _million(setting), setting.folder / "table.csv"
    pd.DataFrame(setting.rng().random((len(series), 2)), series.index, ["value", "std"]).round(3).to_csv(path)
    ours, theirs = map(
        setting.median, (partial(fd.readers.observations, path), partial(pd.read_csv, path, parse_dates=["time"]))
    )
    report("csv", f"{ours / theirs:.2f} of the time: {ours:.2f} s against {theirs:.2f} s", "1.5", ours <= 1.5 * theirs)

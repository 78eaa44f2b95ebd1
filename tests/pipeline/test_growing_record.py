"""A run whose period grows goes on from the sequential method's checkpoints."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pandas as pd
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline import stages
from fipsdask.solvers.gaussian.sequential import factor, schedule

GRID = {"lat": [50.0, 51.0], "lon": [0.0, 1.0]}
RUN = """
output = "{method}"
method = "{method}"
species = "ch4"
state.step = "1D"
sectors.all = {{files = "flux.nc", std = "50%", timescale = "3D", length = "100 km"}}
background = {{value = "1900 ppb", offsets = {{std = "5 ppb", step = "7D"}}}}
errors = {{std = "5 ppb", timescale = "12h"}}
footprints = [{{files = "hill-*.nc", site = "hill"}}, {{files = "town-*.nc", site = "town"}}]
observations = [{{files = "*.csv"}}]
"""


def arrive(folder, start, days):
    times, rng = pd.date_range(start, periods=2 * days, freq="12h"), np.random.default_rng(days)
    for site in ("hill", "town"):
        footprints = (("time", *GRID), rng.random((len(times), 2, 2)), {"units": "(mol/mol)/(mol/m2/s)"})
        xr.Dataset({"fp": footprints}, {"time": times, **GRID}).to_netcdf(folder / f"{site}-{start}.nc")
        table = pd.DataFrame({"site": site, "time": times, "value (ppb)": rng.normal(1925, 5, len(times))})
        table.to_csv(folder / f"{site}-{start}.csv", index=False)


def test_only_the_end_is_factored_again(tmp_path, monkeypatch):
    factored, eliminate = [], factor.eliminate
    monkeypatch.setattr(stages, "running", lambda *_: nullcontext(SimpleNamespace(as_current=nullcontext)))
    monkeypatch.setattr(schedule, "WINDOW_VARIABLES", 8)
    monkeypatch.setattr(schedule, "SPAN_BYTES", 10_000)
    monkeypatch.setattr(factor, "eliminate", lambda *given: factored.append(given[1]) or eliminate(*given))
    xr.DataArray(np.full((2, 2), 1e-8), GRID, name="flux", attrs={"units": "mol/m2/s"}).to_netcdf(tmp_path / "flux.nc")

    def mean(method):
        factored.clear()
        (tmp_path / "run.toml").write_text(RUN.format(method=method))
        with fd.Run(tmp_path / "run.toml") as run:
            return stages.solve(run.job).mean.values

    arrive(tmp_path, "2020-01-01", 60)
    before, count = mean("sequential"), len(factored)
    arrive(tmp_path, "2020-03-01", 1)
    after = mean("sequential")
    assert len(after) > len(before)
    assert 0 < len(factored) <= 2 < count / 3
    np.testing.assert_allclose(after, mean("state"), rtol=1e-9)

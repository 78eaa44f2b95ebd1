"""FLUXIE plots a run's output as it is, and reads the numbers that the run's own tables hold."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.pipeline.running import execute
from tests.towers import SITES, Campaign, gridded

PYTHON = os.environ.get("FLUXIE_PYTHON")
MORE = """
[totals.sectors]
mask = "mask.nc"
frequency = "1 month"
by_sector = true
[sectors.waste]
files = "waste.nc"
std = 1.0
coarsen = 2
[background.offsets]
std = "5 ppb"
"""


@pytest.mark.skipif(not PYTHON, reason="FLUXIE_PYTHON must name the Python of an environment with FLUXIE")
def test_fluxie_plots_the_output(tmp_path):
    campaign, result = Campaign(tmp_path).write(), tmp_path / "result"
    campaign.save(gridded("flux", np.full((4, 6), 0.01), "umol m-2 s-1"), "waste.nc")
    mask = xr.load_dataset(tmp_path / "mask.nc").assign(name=("ncountries", ["OCEAN", "SPAIN", "FRANCE"]))
    campaign.save(mask, "mask.nc")
    path = campaign.run_file(MORE, totals='frequency = "1 month"')
    path.write_text(path.read_text().replace("sectors.farms", "sectors.agriculture"))
    execute(ingest(prepare(load(path))))
    script = Path(__file__).with_name("fluxie_plots.py")
    subprocess.run(
        [PYTHON, "-P", script, result / "fluxie", tmp_path], check=True, env=os.environ | {"MPLBACKEND": "agg"}
    )

    ours, stats = xr.load_dataset(result / "mole_fractions.nc"), pd.read_csv(tmp_path / "statistics.csv")
    emitted = 1e9 * (ours["mf_agriculture_posterior"] + ours["mf_waste_posterior"]).to_numpy().reshape(2, 6)
    errors = (1e9 * ours["mf_posterior"].to_numpy() - campaign.values).reshape(2, 6)
    assert list(stats["site"]) == list(SITES)
    np.testing.assert_allclose(stats["mean_sim"], emitted.mean(axis=1))
    np.testing.assert_allclose(stats["rmse"], np.sqrt((errors**2).mean(axis=1)))

    fluxes, shown = xr.load_dataset(result / "fluxes.nc"), json.loads((tmp_path / "map.json").read_text())
    per_year = 16.0425e-3 * 1e6 * 365 * 86400  # kg km-2
    np.testing.assert_allclose(shown["posterior"], per_year * fluxes["flux_total_posterior"].mean("time"), 1e-4)
    np.testing.assert_allclose(shown["sites"], [place[:2] for place in SITES.values()])

    nations = pd.read_csv(result / "nations.csv", index_col="country")
    lines = pd.read_csv(tmp_path / "countries.csv", index_col="country").query("type == 'posterior'")
    spain, france = (nations.loc[name] for name in nations.index.unique()[1:])
    for code, own in {"ESP": spain, "FRANCE": france}.items():
        np.testing.assert_allclose(lines.loc[code, "mean_val"], own["posterior_mean"])
        np.testing.assert_allclose(lines.loc[code, "max_unc"], own["posterior_mean"] + own["posterior_std"])
    joint = fluxes["covariance_flux_total_posterior_country"][:, 1:, 1:].sum(["country", "country_2"])
    np.testing.assert_allclose(lines.loc["BOTH", "max_unc"] - lines.loc["BOTH", "mean_val"], 1e-9 * joint**0.5)

    sectors = pd.read_csv(result / "sectors.csv", index_col="country").loc[spain.index[0]]
    bars = pd.read_csv(tmp_path / "sectors.csv").query("type == 'posterior'")
    np.testing.assert_allclose(bars["mean_val"], sectors.groupby("time")["posterior_mean"].cumsum())

"""New Zealand's CO2 fluxes (Steinkamp et al. 2017, ACP 17, 47), against the answer of the authors' own code."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm

import fipsdask as fd

DATA = Path(__file__).parents[2] / "shared/data/nz_co2/nz_weekly.nc"
RUN_FILE = """
problem = "problem.zarr"
output = "result"
aggregates.elements = { by = "element" }
aggregates.land = { table = "land.csv", weights = "share" }
draws = { count = 4000, seed = 1, quantiles = [0.025, 0.5, 0.975] }
cluster = { workers = 2, memory = "2GB" }
"""


@pytest.mark.skipif(not DATA.exists(), reason=f"the New Zealand data set is not at {DATA}")
@pytest.mark.slow
def test_new_zealand_through_the_command_line(tmp_path):
    data = {name: array.values for name, array in xr.load_dataset(DATA).items()}
    state = fd.Space({"flux": pd.RangeIndex(len(data["x_prior"]), name="element")})
    obs = fd.Space({"co2": pd.RangeIndex(len(data["y"]), name="row")})
    fd.Problem(
        prior=fd.Vector(data["x_prior"], state),
        prior_cov=fd.Independent().with_std(data["x_prior_sd"]),
        obs=fd.Vector(data["y"], obs),
        obs_cov=fd.Independent().with_std(data["y_sd"]),
        forward=fd.Operator(data["H"], obs, state),
    ).to_zarr(tmp_path / "problem.zarr")
    pd.Series(data["annual_weights"][:45].sum(axis=0) / 3, state["flux"], name="share").to_csv(tmp_path / "land.csv")
    (tmp_path / "run.toml").write_text(RUN_FILE)

    subprocess.run([sys.executable, "-m", "fipsdask", "run", tmp_path / "run.toml"], check=True, timeout=600)

    elements, land = (pd.read_csv(tmp_path / f"result/{name}.csv") for name in ("elements", "land"))
    annual = fd.Operator(data["annual_weights"], fd.Space({"annual": pd.RangeIndex(75)}), state)
    for found, reference in (
        (elements.posterior_mean, data["ref_post_mean"]),
        (elements.posterior_std, data["ref_post_sd"]),
        (fd.open_posterior(tmp_path / "result/posterior.zarr").cov(annual).dense(), data["ref_annual_cov"]),
    ):
        np.testing.assert_allclose(found, reference, rtol=0, atol=1e-7 * np.abs(reference).max())
    total = land.iloc[0]
    assert (total.prior_mean, total.prior_std) == pytest.approx((-58.328, 37.906), abs=5e-4)
    assert (total.posterior_mean, total.posterior_std) == pytest.approx((-44.801, 24.063), abs=5e-4)
    for q in (0.025, 0.5, 0.975):
        error = 24.063 * np.sqrt(q * (1 - q) / 4000) / norm.pdf(norm.ppf(q))
        assert total[f"q{q}"] == pytest.approx(norm.ppf(q, -44.801, 24.063), abs=4 * error)

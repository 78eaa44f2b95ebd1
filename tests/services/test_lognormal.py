"""What takes a lognormal or bounded posterior too long for the usual tests."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import fipsdask as fd
from tests.towers import Campaign


@pytest.mark.parametrize(
    "prior", [fd.Lognormal, lambda model: fd.Bounded(model, 0.8, 2.5)], ids=["lognormal", "bounded"]
)
def test_intervals_cover_as_claimed(prior):
    rng, state = np.random.default_rng(0), fd.Space({"flux": pd.Index(np.arange(5.0), name="km")})
    rows, model = fd.Space({"y": pd.RangeIndex(8)}), fd.Exponential("km", 1.5).with_std(0.7)
    forward, errors = fd.Operator(rng.random((8, 5)) ** 3, rows, state), fd.Independent().with_std(0.4)
    problem = fd.Problem(fd.Vector(np.ones(5), state), prior(model), fd.Vector(np.ones(8), rows), errors, forward)
    found = fd.calibrate(problem, runs=60, levels=[0.8, 0.95], seed=0, effective_size=100)
    for level in (0.8, 0.95):
        low, high = np.divide(stats.binom(60, level).interval(0.999), 60)
        assert found[f"coverage_{level}"].between(low, high).all()
        assert abs(found[f"coverage_{level}"].mean() - level) < 0.08


def test_a_run_file_gives_positive_fluxes_where_a_gaussian_prior_would_not(tmp_path):
    campaign = Campaign(tmp_path)
    campaign.values = 1900 + 0.1 * campaign.signal
    campaign.write()
    least = {}
    for kind in ("false", "true"):
        sector = f'std = "80%"\ncoarsen = 2\nlognormal = {kind}'
        errors = 'std = "4 ppb"\nunknown = { prior = "lognorm", s = 0.3 }'
        file = campaign.run_file("[draws]\ncount = 200\nquantiles = 0.01", sector=sector, errors=errors)
        file.write_text("effective_size = 400\n" + file.read_text())
        done = subprocess.run([sys.executable, "-m", "fipsdask", "run", file], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        states = xr.load_dataset(tmp_path / "result/draws.nc", group="posterior")["farms"]
        least[kind] = float(states.min()), pd.read_csv(tmp_path / "result/nations.csv")["prior_std"].to_numpy()
    assert least["false"][0] < 0 < least["true"][0]
    np.testing.assert_allclose(least["true"][1], least["false"][1])  # the std is that of x in both
    assert "Largest R-hat" in done.stdout and "Divergences" in (tmp_path / "result/report.html").read_text("utf-8")

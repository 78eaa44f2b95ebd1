"""The keys `lower` and `upper`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import fipsdask as fd
from tests.study.test_matrices import VARIABLES
from tests.study.test_matrices import built as matrices
from tests.study.test_stds import study_of


@pytest.mark.parametrize(
    ("keys", "bounds"),
    [
        ({"lower": 0, "upper": "300%"}, [0, 3]),
        ({"state": "flux", "lower": "-2 nmol m-2 s-1"}, [-0.002, np.inf]),
    ],
)
def test_a_sectors_bounds_are_in_the_units_of_its_elements(campaign, keys, bounds):
    problem = study_of(campaign, **keys).problem()
    found = problem.prior_cov.bounds[:, problem.prior.space.slices["farms"]]
    np.testing.assert_allclose(np.unique(found, axis=1).ravel(), bounds)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lower": "1 umol m-2 s-1"}, "must be a factor"),
        ({"state": "flux", "upper": 3}, "must be 0 or a flux"),
        ({"lower": 2, "upper": "150%"}, "is not below upper"),
        ({"lower": 0, "lognormal": True}, "cannot have bounds"),
        ({"lower": 0, "length": "50km", "unknown": {"prior": "halfnorm"}}, "no closed form"),
    ],
)
def test_wrong_bounds(campaign, keys, message):
    with pytest.raises(fd.InputError, match=message):
        study_of(campaign, **keys).problem()


def test_matrices_take_bounds_from_a_variable(tmp_path):
    xr.Dataset(VARIABLES | {"most": ("lat", [5.0, np.inf])}).to_netcdf(tmp_path / "all.nc")
    problem = matrices(tmp_path / "all.nc", obs_std=1, prior_std=1, lower=-1, upper="most").problem
    np.testing.assert_array_equal(problem.prior_cov.bounds, [[-1] * 6, [5] * 3 + [np.inf] * 3])


@pytest.mark.slow
def test_a_run_reports_the_prior_after_the_cut(campaign):
    campaign.values = 1900 + 0.1 * campaign.signal
    sector = 'std = "200%"\ncoarsen = 2\nlower = 0'
    file = campaign.write().run_file("[draws]\ncount = 100", sector=sector)
    file.write_text("effective_size = 100\n" + file.read_text())
    study = fd.Study.from_file(file)
    with fd.Run(study) as run:
        run.ingest(), run.solve(), run.publish()
    table, W = pd.read_csv(campaign.folder / "result/nations.csv"), study.weights("nations").dense()
    cut = stats.truncnorm(-0.5, np.inf, 1, 2)
    np.testing.assert_allclose(table["prior_mean"], W.sum(axis=1) * cut.mean() + study.constant("nations").values, 1e-5)
    np.testing.assert_allclose(table["prior_std"], np.linalg.norm(W, axis=1) * cut.std(), 1e-5)
    assert xr.load_dataset(campaign.folder / "result/draws.nc", group="posterior")["farms"].min() >= 0
    assert "The bounds alone move" in (campaign.folder / "result/report.html").read_text("utf-8")

"""The [matrices] section."""

from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.study.assembled.matrices import build
from fipsdask.study.settings.assembled import Matrices

DATA = Path(__file__).parents[3] / "shared/data/nz_co2/nz_weekly.nc"
KEYS = {"forward": "H", "obs": "y", "obs_std": "y_sd", "prior": "x_prior", "prior_std": "x_prior_sd"}
rng = np.random.default_rng(1)
H, Y, X0 = rng.normal(size=(9, 2, 3)), np.append(np.nan, rng.normal(size=8)), rng.normal(size=(2, 3))
VARIABLES = {
    "H": (("lat", "n", "lon"), H.transpose(1, 0, 2)),
    "y": ("n", Y, {"units": "ppb"}),
    "c": ("n", np.arange(9.0), {"units": "nmol mol-1"}),
    "c_ppm": ("n", np.arange(9.0), {"units": "ppm"}),
    "x_prior": (("lon", "lat"), X0.T, {"units": "Gg/yr"}),
    "share": ("lat", [50.0, 30.0], {"units": "%"}),
    "H_mol": (("lat", "n", "lon"), H.transpose(1, 0, 2), {"units": "(mol/mol)/(Gg/yr)"}),
    "H_area": (("lat", "n", "lon"), H.transpose(1, 0, 2), {"units": "ppb/(mol/m2/s)"}),
    "region": ("lat", ["south", "north"]),
}


def built(path, **keys):
    return build(Matrices.model_validate({"file": path.name} | KEYS | keys, context={"folder": path.parent}))


@pytest.mark.parametrize("name", ["all.nc", "all.npz"])
def test_variables_meet_in_any_dimension_order(tmp_path, name):
    xr.Dataset(VARIABLES).to_netcdf(tmp_path / "all.nc")
    regions = np.repeat(["south", "north"], 3)
    np.savez(tmp_path / "all.npz", H=H.reshape(9, 6), y=Y, c=np.arange(9), x_prior=X0.ravel(), region=regions)
    found = built(tmp_path / name, obs_std=0.5, prior_std=2, offset="c", state_labels="region")
    K, x0 = H.reshape(9, 6)[1:], X0.ravel()
    expected = x0 + np.linalg.solve(4 * K.T @ K + np.eye(6) / 4, 4 * K.T @ (Y[1:] - np.arange(1, 9) - K @ x0))
    mean = fd.solve(found.problem).mean["flux"]
    np.testing.assert_allclose(mean, expected)
    assert list(mean.index.get_level_values("region")) == list(regions)
    assert found.left_out == {("observations", "no observed value"): 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prior": "xprior"}, "Did you mean 'x_prior'"),
        ({"prior": "y"}, r"must lie along \['lat', 'lon'\]"),
        ({"offset": "c_ppm"}, "'c_ppm' is in 'ppm' but 'y' is in 'ppb'"),
        ({"prior_std": "share"}, "'share' is in '%' but 'x_prior' is in 'Gg/yr'"),
        ({"forward": "H_mol"}, "'H_mol' times the state is in"),
        ({"forward": "H_area"}, "'H_area' times the state is in"),
        ({"prior": "region"}, "must be real numbers"),
    ],
)
def test_wrong_variables(tmp_path, keys, message):
    xr.Dataset(VARIABLES).to_netcdf(tmp_path / "all.nc")
    with pytest.raises(fd.InputError, match=message):
        built(tmp_path / "all.nc", **{"obs_std": 1, "prior_std": 1} | keys)


def test_fills_that_the_file_does_not_declare_are_no_data(tmp_path):
    xr.Dataset(VARIABLES).to_netcdf(path := tmp_path / "all.nc", encoding={k: {"_FillValue": None} for k in "Hy"})
    with netCDF4.Dataset(path, "a") as file:
        file["y"][1], file["y"][2] = np.ma.masked, -9999
    assert built(path, obs_std=1, prior_std=1).left_out == {("observations", "no observed value"): 3}
    with netCDF4.Dataset(path, "a") as file:
        file["H"][0, 5, 0] = np.ma.masked
    with pytest.raises(fd.InputError, match="holds nan"):
        fd.solve(built(path, obs_std=1, prior_std=1).problem)


def test_values_outside_the_valid_range_are_no_data(tmp_path):
    packed = {"y": ("n", np.arange(9, dtype="i2"), {"scale_factor": 0.1, "valid_range": np.array([1, 6], "i2")})}
    xr.Dataset(VARIABLES | packed).to_netcdf(path := tmp_path / "all.nc")
    assert built(path, obs_std=1, prior_std=1).left_out == {("observations", "no observed value"): 3}
    with netCDF4.Dataset(path, "a") as file:
        file["H"].valid_max = 0.0
    with pytest.raises(fd.InputError, match="holds nan"):
        fd.solve(built(path, obs_std=1, prior_std=1).problem)


@pytest.mark.skipif(not DATA.exists(), reason=f"the New Zealand data set is not at {DATA}")
def test_new_zealand():
    labels = {"state_labels": ["state_region", "state_week"], "obs_labels": ["obs_kind", "obs_site"]}
    mean = fd.solve(built(DATA, **labels).problem).mean["flux"]
    with xr.open_dataset(DATA) as data:
        reference, land = data.ref_post_mean.values, data.annual_weights.values[:45].sum(axis=0) / 3
    np.testing.assert_allclose(mean, reference, rtol=0, atol=1e-7 * np.abs(reference).max())
    assert land @ mean == pytest.approx(-44.801, abs=5e-4)
    assert mean.index[0] == (0, "Northland", 1)

"""Large results are made and written a slab at a time, and are the same as when made whole."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import linalg, sparse

import fipsdask as fd
from fipsdask.pipeline.products import netcdf, sheets, spreads
from fipsdask.report import maps

STEPS, COUNT = 5, 3


@pytest.fixture(scope="module")
def solved():
    """A posterior, its dense covariance, and sums whose sizes differ by twelve orders."""
    rng = np.random.default_rng(0)
    state, obs = fd.Space({"x": pd.RangeIndex(20)}), fd.Space({"y": pd.RangeIndex(30)})
    H = rng.normal(size=(30, 20))
    problem = fd.Problem(
        fd.Vector(1.0, state), fd.Independent(), fd.Vector(1.0, obs), fd.Independent(), fd.Operator(H, obs, state)
    )
    W = sparse.csr_array(linalg.block_diag(*(rng.random((STEPS, COUNT, 4)) * [[1e-6], [1], [1e6]])))
    return fd.solve(problem), W @ np.linalg.inv(H.T @ H + np.eye(20)) @ W.T, W


@pytest.mark.parametrize("method", ["state", "sequential"])
def test_covariances_within_steps(solved, method, monkeypatch):
    posterior, covariance, W = solved
    monkeypatch.setattr(type(posterior), "method", method)
    monkeypatch.setattr(spreads, "COVARIANCE_ROWS", 7)
    monkeypatch.setattr(spreads, "PAIR_ENTRIES", 80)
    slabs = list(spreads.Spreads(posterior).within_steps(W, covariance.diagonal(), COUNT))
    assert len(slabs) == 3
    expected = np.einsum("titj->tij", covariance.reshape(STEPS, COUNT, STEPS, COUNT))
    np.testing.assert_allclose(np.concatenate(slabs), expected, 1e-9)


def test_variances_from_draws(solved):
    posterior, covariance, W = solved
    np.testing.assert_allclose(spreads.Spreads(posterior, (4000, 0)).variances(W), covariance.diagonal(), 0.1)


def test_slabs_are_written_compressed_and_read_back_in_slabs(tmp_path, monkeypatch):
    rng, dims = np.random.default_rng(0), ("time", "latitude", "longitude")
    flux, shares = rng.random((7, 3, 4), "f4"), rng.dirichlet(np.ones(6), (3, 4)).transpose(2, 0, 1)[:5]
    days = np.datetime64("2024-01-01", "ns") + np.cumsum(np.arange(8)) * np.timedelta64(1, "D")
    axes = xr.Dataset(
        {"time_bnds": (("time", "nbnds"), np.column_stack([days[:-1], days[1:]]))},
        {"time": days[:-1], "latitude": [52.0, 51, 50], "longitude": [0.0, 1, 2, 3], "country": list("abcde")},
    )
    slabs = [
        (f"flux_total_{when}", xr.Variable(dims, part, {"units": "u"}))
        for part in np.split(flux, [2, 5])
        for when in ("prior", "posterior")
    ]
    netcdf.write(axes, tmp_path / "f.nc", [*slabs, ("country_fraction", xr.Variable(("country", *dims[1:]), shares))])
    monkeypatch.setattr(maps, "SLAB_ENTRIES", 24)
    with xr.open_dataset(tmp_path / "f.nc") as opened:
        assert opened["flux_total_prior"].encoding["zlib"]
        np.testing.assert_array_equal(opened["flux_total_prior"], flux)
        fields = maps.of_fluxes(opened)
    np.testing.assert_allclose(fields.posterior, np.average(flux, 0, np.arange(1, 8))[::-1])
    np.testing.assert_array_equal(fields.countries, np.where(shares.sum(0) >= 0.5, shares.argmax(0), -1)[::-1])


def test_a_table_is_the_same_in_slabs(tmp_path, monkeypatch):
    table = sheets.ResultTable(
        pd.DataFrame({"name": list("ab=de")}), pd.DataFrame({"mean": np.arange(5) / 3}), units="Tg"
    )
    table.to_csv(tmp_path / "whole.csv")
    monkeypatch.setattr(sheets, "SLAB_ROWS", 2)
    table.to_csv(tmp_path / "slabs.csv")
    assert (tmp_path / "slabs.csv").read_text() == (tmp_path / "whole.csv").read_text()
    assert list(pd.read_csv(tmp_path / "slabs.csv")["name"]) == ["a", "b", "'=", "d", "e"]

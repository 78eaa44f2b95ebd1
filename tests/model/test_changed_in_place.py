"""An operator whose data changes in place gives an error, never a mixture of old numbers and new."""

import os
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy import sparse

import fipsdask as fd

ROWS, STATE = fd.Space({"obs": pd.RangeIndex(70, name="obs")}), fd.Space({"flux": pd.RangeIndex(3, name="state")})
H = np.random.default_rng(0).random(ROWS.size * STATE.size).reshape(ROWS.size, -1)


def solved(forward):
    problem = fd.Problem(fd.Vector(0, STATE), fd.Independent(), fd.Vector(1, ROWS), fd.Independent(), forward)
    return fd.solve(problem, "observation")


def holding(kind, folder):
    """Return a source of H that can be written to, and the data to give to an Operator."""
    if kind in ("zarr", "dask on zarr", "zarr in memory"):
        source = zarr.create_array({} if "memory" in kind else folder / "H", data=H, chunks=(20, 2))
        return source, da.from_zarr(source) if "dask" in kind else source
    if kind == "memmap":
        np.save(folder / "H.npy", H)
        return (np.load(folder / "H.npy", mmap_mode="r+"),) * 2
    return ({"rows": np.array, "columns": np.asfortranarray, "sparse": sparse.csr_array}[kind](H),) * 2


@pytest.mark.parametrize("kind", ["rows", "columns", "sparse", "memmap", "zarr", "dask on zarr", "zarr in memory"])
def test_one_changed_entry_is_an_error_and_a_new_operator_serves(kind, tmp_path):
    source, data = holding(kind, tmp_path)
    posterior, total = solved(forward := fd.Operator(data, ROWS, STATE)), fd.aggregate.sum(STATE)
    sent = pickle.dumps(fd.Operator(data, ROWS, STATE).matrix)
    source[69, 2] = 5.0
    with pytest.raises(fd.InputError, match="has changed since"):
        posterior.uncertainty(total)
    if kind in ("zarr", "dask on zarr"):
        with pytest.raises(fd.InputError, match="The Zarr array in"):
            pickle.loads(sent).whole()
    elif kind != "zarr in memory":
        with pytest.raises(fd.InputError, match="has changed since"):
            pickle.dumps(forward.matrix)
    now = fd.Operator(data, ROWS, STATE)
    expected = np.linalg.inv(np.eye(3) + now.dense().T @ now.dense()).sum() ** 0.5
    assert solved(now).uncertainty(total)["posterior_std"].iloc[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["H.nc", "H.npz", "H.zarr"])
def test_a_file_that_is_written_again(name, tmp_path):
    def write(values):
        data = xr.Dataset({"H": (("obs", "state"), values)})
        if name == "H.zarr":
            data.to_zarr(path, mode="w", consolidated=False)
        else:
            data.to_netcdf(path) if name == "H.nc" else np.savez(path, H=values)

    path = tmp_path / name
    write(H)
    for file in tmp_path.rglob("*"):  # a file system's clock may be coarser than this test is long
        os.utime(file, (0, 0))
    forward = fd.readers.operator(path)
    write(2 * H)
    with pytest.raises(fd.InputError, match=f"{name}.* has changed since"):
        solved(forward)


def test_weights_that_change_before_lazy_draws_are_computed():
    weights = np.ones((1, 3))
    totals = fd.Operator(weights, fd.Space({"total": [0]}), STATE) @ solved(fd.Operator(H, ROWS, STATE)).draws(4)
    weights *= 2
    with pytest.raises(fd.InputError, match="has changed since"):
        totals.quantile(0.5)

"""An assembled H gives the numbers that were saved, under the right labels."""

import pickle

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import fipsdask as fd
from fipsdask.readers.matrix_files.assembled import operator

COORDS = {"obs": list("edcba"), "time": pd.date_range("2020", periods=3), "lat": [52.0, 51.0], "lon": [0.0, 1, 2, 3]}
H = xr.DataArray(np.random.default_rng(0).normal(size=(5, 3, 2, 4)), COORDS, name="H")
FLAT = H.values.reshape(5, -1)


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fipsdask.readers.matrix_files.assembled.BLOCK_BYTES", 100)
        patch.setattr("fipsdask.readers.matrix_files.npz.BLOCK_BYTES", 100)
        yield


@settings(max_examples=4)
@given(st.permutations(list(COORDS)), st.booleans(), st.tuples(*[st.integers(1, 2)] * 4))
def test_dimension_order_and_chunks_change_nothing(tmp_path_factory, order, as_zarr, chunks):
    folder = tmp_path_factory.mktemp("H")
    if as_zarr:
        saved = H.transpose(*order).assign_coords(obs=H.obs.astype(object))
        saved.to_zarr(path := folder / "H.zarr", encoding={"H": {"chunks": chunks}}, consolidated=False)
    else:
        H.transpose(*order).to_netcdf(path := folder / "H.nc", encoding={"H": {"chunksizes": chunks}})
    flux = H.isel(obs=0, drop=True) ** 2
    found = operator(path, "H") @ fd.Vector.from_xarray(flux, "flux")
    pd.testing.assert_series_equal(found["obs"], xr.dot(H, flux).to_series(), check_names=False, check_index_type=False)
    assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]


def test_the_file_is_read_when_used_and_must_not_have_changed(tmp_path):
    H.to_netcdf(tmp_path / "H.nc")
    forward = operator(tmp_path / "H.nc")
    sent = fd.Operator(pickle.loads(pickle.dumps(forward.matrix)), forward.rows, forward.cols)
    np.testing.assert_array_equal(sent.dense(), FLAT)
    (2 * H).rename("H").to_netcdf(tmp_path / "H.nc")
    with pytest.raises(fd.InputError, match=r"H\.nc has changed"):
        sent.dense()


def test_rows_are_asked_for_where_names_do_not_tell(tmp_path):
    H.rename(obs="site").to_netcdf(tmp_path / "H.nc")
    with pytest.raises(fd.InputError, match="Say which"):
        operator(tmp_path / "H.nc", "H")
    with pytest.raises(fd.InputError, match="Did you mean 'H'"):
        operator(tmp_path / "H.nc", "h")
    forward = operator(tmp_path / "H.nc", "H", rows=["time", "site"])
    assert forward.rows["obs"].names == ["site", "time"]
    np.testing.assert_array_equal(forward.dense(), H.values.reshape(15, 8))


def test_other_coordinates_or_positions_label(tmp_path):
    coords = {"site": ("n", np.array(list("aabbc"), "S")), "hour": ("n", [0, 1, 0, 1, 0])}
    xr.Dataset({"H": (("state", "n"), FLAT.T)}, coords).to_netcdf(tmp_path / "H.nc")
    forward = operator(tmp_path / "H.nc", "H")
    assert list(forward.rows["obs"][:2]) == [("a", 0), ("a", 1)]
    assert list(forward.cols["flux"]) == list(range(24))
    np.testing.assert_array_equal(forward.dense(), FLAT)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("values", [FLAT, np.asfortranarray(FLAT), FLAT.astype(">f4")], ids=["C", "F", "big-endian"])
def test_dense_npz(tmp_path, save, values):
    save(tmp_path / "H.npz", y=np.arange(3), H=values)
    np.testing.assert_array_equal(operator(tmp_path / "H.npz", "H").dense(), values)


@pytest.mark.parametrize(("form", "compressed"), [("csr", True), ("csr", False), ("csc", True), ("coo", True)])
def test_sparse_npz_stays_sparse(tmp_path, form, compressed):
    values = np.where(FLAT > 0, FLAT, 0) * np.array([0, 1, 1, 1, 0])[:, None]
    sparse.save_npz(tmp_path / "H.npz", sparse.csr_array(values).asformat(form), compressed)
    forward = operator(tmp_path / "H.npz")
    assert forward.matrix.whole().is_sparse
    np.testing.assert_array_equal(forward.dense(), values)


def test_a_square_matrix_is_not_guessed_at(tmp_path):
    xr.Dataset({"H": (("i", "j"), FLAT[:, :5])}).to_netcdf(tmp_path / "H.nc")
    with pytest.raises(fd.InputError, match="Say which"):
        operator(tmp_path / "H.nc")
    np.testing.assert_array_equal(operator(tmp_path / "H.nc", rows="j").dense(), FLAT[:, :5].T)


def test_plain_zarr(tmp_path):
    zarr.save_group(tmp_path / "group.zarr", H=FLAT, y=np.arange(5))
    np.testing.assert_array_equal(operator(tmp_path / "group.zarr", "H").dense(), FLAT)
    np.testing.assert_array_equal(operator(tmp_path / "group.zarr/H").dense(), FLAT)


@pytest.mark.parametrize(("form", "lost"), [("CLASSIC", 8), ("64BIT_OFFSET", 8), ("64BIT_DATA", 800)])
def test_a_classic_file_that_is_cut_short_gives_no_zeros(tmp_path, form, lost):
    H.to_netcdf(path := tmp_path / "H.nc", format=f"NETCDF3_{form}", engine="netcdf4")
    assert operator(path).shape == FLAT.shape
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(fd.InputError, match="cut short"):
        operator(path)


@pytest.mark.parametrize("name", ["H.nc", "H.npz", "absent.zarr"])
def test_an_unreadable_file_is_named(tmp_path, name):
    if name.startswith("H"):
        (tmp_path / name).write_text("half a download")
    with pytest.raises(fd.InputError, match=name):
        operator(tmp_path / name, "H")

"""IMI's output, against the analytical solution in IMI's own terms."""

import datetime
import gc
import pickle
import tracemalloc

import numpy as np
import psutil
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.readers.imi_problem import imi, state_vector
from tests.imi_files import ELEMENTS, ORBITS, configure, orbit_name, posterior_mean, write_imi, write_orbit


def assert_solves(problem, expected):
    np.testing.assert_allclose(fd.solve(problem).mean.values, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"boundary": False}, ["flux"]),
        ({"boundary": False, "oh": True, "form": "orbits"}, ["flux", "oh"]),
        ({"form": "npz", "save": np.savez_compressed}, ["flux", "boundary"]),
        ({"oh": True, "form": "npz"}, ["flux", "boundary", "oh"]),
        ({"oh": True, "form": "orbits"}, ["flux", "boundary", "oh"]),
    ],
)
def test_each_form_and_layout(tmp_path, options, blocks):
    run = write_imi(tmp_path, **options)
    problem = imi(tmp_path, lognormal=False)
    assert list(problem.prior.space.blocks) == blocks
    assert list(problem.prior.space["flux"]) == list(range(1, ELEMENTS + 1))
    # The prior is the mean, 1, at which the model gives the prior's simulation.
    np.testing.assert_allclose((problem.forward @ problem.prior).values + problem.offset.values, run.table[:, 1])
    np.testing.assert_allclose(problem.forward.dense(), run.K)  # boundary offsets too are in ppb
    assert_solves(problem, posterior_mean(run))


def test_the_store_outlives_the_scratch_copy(tmp_path):
    run = write_imi(tmp_path, "npz", save=np.savez_compressed)
    imi(tmp_path / "inversion", workdir=tmp_path / "scratch", lognormal=False).to_zarr(tmp_path / "problem.zarr")
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())
    assert_solves(fd.open_problem(tmp_path / "problem.zarr"), posterior_mean(run))


@pytest.mark.parametrize("extra", [-1, 2, 3, 6, 9])
def test_columns_that_fit_no_layout(tmp_path, extra):
    write_imi(tmp_path, "npz")
    np.savez(tmp_path / "inversion/full_jacobian_K.npz", K=np.zeros((240, ELEMENTS + extra)))
    with pytest.raises(fd.InputError, match=f"K has {ELEMENTS + extra} columns.*20 elements"):
        imi(tmp_path)


def test_a_global_run_has_oh_by_hemisphere(tmp_path):
    write_imi(tmp_path, "npz")
    (tmp_path / "config_imi.yml").unlink()
    grid = {"lon": np.arange(-180, 180, 5.0), "lat": [0.0]}
    xr.Dataset({"StateVector": (tuple(grid), np.arange(72)[:, None] % 22 + 1)}, grid).to_netcdf(
        tmp_path / "StateVector.nc"
    )
    assert imi(tmp_path).prior["oh"].to_dict() == {"north": 1, "south": 1}


def test_nans_cost_only_their_own_rows(tmp_path):
    run = write_imi(tmp_path, "orbits")
    table, K = run.table[:80].copy(), run.K[:80] / 1e9
    table[0, 0] = table[1, 1] = K[2, 3] = K[3, -1] = np.nan
    table[4, 3] = np.nan
    write_orbit(tmp_path / ORBITS / f"{orbit_name(1)}_GCtoSatellite.pkl", table, K)
    problem = imi(tmp_path)
    assert list(problem.left_out["xch4"].get_level_values("position")) == [0, 1, 2, 3, 4]
    assert_solves(problem, posterior_mean(run, slice(5, None)))


def test_a_fill_is_no_observation_and_a_copy_of_an_orbit_is_refused(tmp_path):
    run = write_imi(tmp_path, "orbits")
    first = min(tmp_path.rglob("*.pkl"))
    run.table[5, 0] = -9999
    write_orbit(first, run.table[:80], run.K[:80] / 1e9)
    assert_solves(imi(tmp_path), posterior_mean(run, np.r_[0:5, 6:240]))
    first.with_name(f"copy_{first.name}").write_bytes(first.read_bytes())
    with pytest.raises(fd.InputError, match="would count twice"):
        imi(tmp_path)


def test_labels_stay_when_orbits_are_added(tmp_path):
    run = write_imi(tmp_path, "orbits")
    configure(tmp_path, StartDate=20200401)
    before = imi(tmp_path).obs["xch4"]
    np.testing.assert_array_equal(before.index.to_frame()[["lon", "lat"]], run.table[:, 2:4])
    write_orbit(tmp_path / ORBITS / "20200430_GCtoSatellite.pkl", run.table[:5], run.K[:5] / 1e9)
    write_orbit(tmp_path / ORBITS / "20200429_GCtoSatellite.pkl", np.zeros((0, 5)), None)
    after = imi(tmp_path / ORBITS).obs["xch4"]
    assert len(after) == 245
    assert after[before.index].equals(before)


@pytest.mark.parametrize("form", ["npz", "orbits"])
def test_no_observations_give_the_prior(tmp_path, form):
    run = write_imi(tmp_path, form, boundary=False, count=0)
    assert_solves(imi(tmp_path, lognormal=False), run.x0)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("orbits", f"{ORBITS}/{orbit_name(2)}_GCtoSatellite.pkl"),
        ("npz", "inversion/full_jacobian_K.npz"),
        ("npz", "inversion/gc_bkgd.npz"),
        ("npz", "StateVector.nc"),
    ],
)
def test_a_truncated_file_stops_with_its_name(tmp_path, form, name):
    write_imi(tmp_path, form)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(fd.InputError, match=path.name):
        imi(tmp_path)


@pytest.mark.parametrize("stranger", [datetime.date(2020, 5, 1), np.array([None])])
def test_a_pickle_holds_only_plain_arrays(tmp_path, stranger):
    run = write_imi(tmp_path, "orbits")
    content = {"obs_GC": run.table, "K": run.K, "note": stranger}
    (tmp_path / ORBITS / "odd_GCtoSatellite.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(fd.InputError, match=r"odd_GCtoSatellite.*only plain NumPy arrays"):
        imi(tmp_path)


def test_several_variances_need_a_choice(tmp_path):
    write_imi(tmp_path, "npz")
    configure(tmp_path, ObsError=None)
    np.savez(tmp_path / "inversion/so_super.npz", **{"so_10": np.full(240, 90.0), "so_15.0": np.full(240, 200.0)})
    for obs_error in (None, 12):
        with pytest.raises(fd.InputError, match=r"'so_10', 'so_15.0'"):
            imi(tmp_path, obs_error=obs_error)
    np.testing.assert_allclose(imi(tmp_path, obs_error=15).obs_cov.variances, 200)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("gc_bkgd", {"gc_bkgd": np.full(240, 1.85e-6)}, r"units .* disagree"),
        ("full_jacobian_K", {"K": np.ones((240, 24))}, r"units .* disagree"),
        ("gc_bkgd", {"gc_bkgd": np.ones(239)}, "K has 240 rows"),
    ],
)
def test_files_that_disagree(tmp_path, name, arrays, message):
    write_imi(tmp_path, "npz")
    np.savez(tmp_path / f"inversion/{name}.npz", **arrays)
    with pytest.raises(fd.InputError, match=message):
        imi(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_k_is_neither_loaded_nor_left_open(tmp_path, monkeypatch, save):
    monkeypatch.setattr("fipsdask.model.operators.matrices.BLOCK_BYTES", 2**18)
    write_imi(tmp_path, "npz", boundary=False, count=1000)
    grid = {"lat": np.arange(50.0), "lon": np.arange(50.0)}
    cells = xr.Dataset({"StateVector": (tuple(grid), np.arange(1, 2501).reshape(50, 50))}, grid)
    cells.to_netcdf(tmp_path / "StateVector.nc")
    save(tmp_path / "inversion/full_jacobian_K.npz", K=np.full((1000, 2500), 1e-11))
    tracemalloc.start()
    problem = imi(tmp_path, workdir=tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < problem.forward.matrix.weight.nbytes / 4
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_state_vector(tmp_path):
    run = write_imi(tmp_path)
    expected = np.where(run.cells > 0, run.cells, np.nan)
    cells = state_vector(tmp_path / "StateVector.nc")
    np.testing.assert_array_equal(cells, expected)
    cells.fillna(-9999).astype(int).T.rename("StateVector").to_netcdf(tmp_path / "plain.nc")
    np.testing.assert_array_equal(state_vector(tmp_path / "plain.nc"), expected)
    cells.where(cells != 7).rename("StateVector").to_netcdf(tmp_path / "gap.nc")
    with pytest.raises(fd.InputError, match="8 stands where 7 should"):
        state_vector(tmp_path / "gap.nc")

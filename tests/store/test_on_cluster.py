"""Stores written and read by worker processes."""

import dask.array as da
import pytest

import fipsdask as fd
from tests.cases import assert_solves, labelled, line, small, stored


def test_a_persisted_operator_is_solved_stored_and_saved(client, tmp_path):
    arrays = small(40, 7)
    H = da.from_array(arrays["H"][::-1], (9, 3)).persist()
    rows = fd.Space({"obs": line("obs", 40)["obs"][::-1]})
    problem = labelled(arrays, forward=fd.Operator(H, rows, line("flux", 7)))
    assert (problem.forward.dense() == arrays["H"]).all()
    assert_solves(fd.solve(problem), arrays)
    fd.solve(stored(problem, tmp_path)).to_zarr(tmp_path / "posterior.zarr")
    assert_solves(fd.open_posterior(tmp_path / "posterior.zarr"), arrays)


def test_damage_that_a_worker_finds_reaches_the_user(client, tmp_path):
    problem = stored(labelled(small()), tmp_path)
    next(tmp_path.rglob("forward-0-values/c.0.0")).write_bytes(bytes(12 * 5 * 8))
    with pytest.raises(fd.StoreError, match=r"forward-0-values.*checksum differs"):
        fd.solve(problem)

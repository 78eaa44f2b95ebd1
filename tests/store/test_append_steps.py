"""Appends that add elements to the state."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fipsdask as fd
from tests.reference import Dense

WHITE = fd.Independent()


def state(steps, order):
    flux = pd.MultiIndex.from_product([range(steps), ["north", "south"]], names=["step", "region"])
    if order == "by region":
        flux = flux.sortlevel("region")[0]
    return fd.Space({"flux": flux} | ({} if order == "flux alone" else {"bias": ["all"]}))


def rows(step):
    return fd.Space({"ch4": pd.RangeIndex(3 * step, 3 * step + 3, name="id")})


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("order", ["flux alone", "by step", "by region"])
def test_the_stored_rows_keep_their_labels_in_a_longer_state(tmp_path, order, form):
    rng, whole = np.random.default_rng(0), state(4, order)
    H, y, std = np.zeros((9, whole.size)), rng.normal(size=9), rng.uniform(1, 2, whole.size)
    for k in range(3):
        space, own = state(k + 2, order), slice(3 * k, 3 * k + 3)
        places = space.locate(whole, "this", "the whole")
        H[own, places] = rng.random((3, space.size))
        batch = {"prior": fd.Vector(1.0, space), "prior_cov": WHITE.with_std(std[places]), "obs_cov": WHITE}
        batch |= {"obs": fd.Vector(y[own], rows(k)), "forward": fd.Operator(form(H[own, places]), rows(k), space)}
        fd.append(tmp_path / "p.zarr", **batch) if k else fd.Problem(**batch).to_zarr(tmp_path / "p.zarr")
        posterior = fd.solve(fd.open_problem(tmp_path / "p.zarr"), workdir=tmp_path / "work")
    np.testing.assert_array_equal(posterior.problem.forward.dense(), H)
    np.testing.assert_allclose(posterior.mean.values, Dense(H, np.diag(std**2), np.eye(9), np.ones(whole.size), y).mean)


@pytest.mark.parametrize(
    ("steps", "prior_cov", "message"), [(1, WHITE, "The new prior lacks 2 labels of the stored one"), (3, None, "std")]
)
def test_a_prior_that_does_not_cover_the_state_is_refused(tmp_path, steps, prior_cov, message):
    def batch(step, space):
        forward = fd.Operator(np.ones((3, space.size)), rows(step), space)
        return {"prior": fd.Vector(1.0, space), "obs": fd.Vector(1.0, rows(step)), "obs_cov": WHITE, "forward": forward}

    fd.Problem(**batch(0, state(2, "by step")), prior_cov=WHITE.with_std(np.arange(5.0))).to_zarr(tmp_path / "p.zarr")
    with pytest.raises(fd.InputError, match=message):
        fd.append(tmp_path / "p.zarr", **batch(1, state(steps, "by step")), prior_cov=prior_cov)
    assert fd.open_problem(tmp_path / "p.zarr").shape == (3, 5)

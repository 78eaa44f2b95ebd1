"""Every member of a Posterior against the dense reference, as solved and as saved."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fipsdask as fd
from tests.cases import assert_close, assert_solves, labelled, line, small, stored
from tests.reference import Dense


def assert_members(post, arrays, gamma=1):
    dense, used = Dense(**arrays, gamma=gamma), ~np.isnan(arrays["y"])
    W = np.random.default_rng(0).normal(size=(3, len(dense.mean)))
    W[2] = W[0] - W[1]
    aggregates = fd.Operator(W, line("w", 3), post.space)
    assert_solves(post, arrays, gamma)
    assert_close(post.variances.values, np.diag(dense.cov))
    assert_close(post.cov(aggregates).to_frame(), W @ dense.cov @ W.T)
    assert_close(post.averaging_kernel().dense(), dense.kernel)
    assert_close(post.averaging_kernel(aggregates).to_frame(), W @ dense.kernel @ np.linalg.pinv(W, 1e-10))
    assert_close(post.dofs, dense.dofs)
    assert_close(post.reduced_chi2, dense.reduced_chi2)
    assert_close(post.prior_modeled_obs.values, (arrays["H"] @ arrays["x0"] + arrays.get("offset", 0))[used])
    assert_close(1 - post.uncertainty_reduction, np.sqrt(np.trace(dense.cov) / np.trace(arrays["B"])))


@settings(max_examples=settings().max_examples // 2)
@given(m=st.integers(1, 25), n=st.integers(1, 12), gamma=st.floats(0.01, 100), seed=st.integers(0, 99))
def test_members_match_the_reference(m, n, gamma, seed):
    arrays = small(m, n, seed) | {"offset": np.arange(m) / 3}
    arrays["y"][1::4] = np.nan
    post = fd.solve(labelled(arrays), gamma=gamma)
    assert_members(post, arrays, gamma)
    assert_members(post.with_gamma(2), arrays, 2)


@pytest.mark.parametrize("m", [0, 4])
@pytest.mark.parametrize("errors", [fd.Independent(), fd.Exponential("k", 2) + fd.Constant(), None])
def test_without_observations_the_answer_is_the_prior(tmp_path, m, errors):
    arrays = small(m) | {"y": np.full(m, np.nan)}
    problem = labelled(arrays, **({} if errors is None else {"obs_cov": errors}))
    fd.solve(stored(problem, tmp_path)).to_zarr(tmp_path / "post")
    for post in (fd.solve(problem), fd.open_posterior(tmp_path / "post")):
        assert_members(post, arrays)
        assert list(post.mean.values) == list(arrays["x0"])


@pytest.mark.parametrize(("which", "name"), [("B", "prior_cov"), ("R", "obs_cov")])
def test_an_indefinite_covariance_solves_with_a_warning_but_gives_no_draws(tmp_path, caplog, which, name):
    arrays = small()
    arrays[which][0, 1] = arrays[which][1, 0] = 3
    post = fd.solve(labelled(arrays), gamma=2)
    assert f"({name}) is not positive semidefinite" in caplog.text
    post.to_zarr(tmp_path)
    for each in (post, fd.open_posterior(tmp_path)):
        assert_members(each, arrays, 2)
        with pytest.raises(ValueError, match=name):
            each.draws(10)


def test_a_singular_covariance_is_not_taken_for_an_indefinite_one(caplog):
    root = np.random.default_rng(0).normal(size=(5, 2)) * [[1], [0], [1e3], [1], [1e-3]]
    arrays = small() | {"B": root @ root.T}
    assert_close(fd.solve(labelled(arrays)).mean.values, Dense(**arrays).mean, 1e-6)
    assert not caplog.text


def test_a_saved_posterior_holds_an_operator_that_was_in_memory(tmp_path):
    arrays = small()
    fd.solve(labelled(arrays), gamma=3).to_zarr(tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    fd.open_posterior(tmp_path / "moved").with_gamma(5).to_zarr(tmp_path / "moved", overwrite=True)
    assert_members(fd.open_posterior(tmp_path / "moved"), arrays, 5)


def test_a_saved_posterior_finds_its_problem_store_and_needs_it_only_for_h(tmp_path):
    arrays = small()
    fd.solve(stored(labelled(arrays), tmp_path / "a")).to_zarr(tmp_path / "a/post")
    assert not list((tmp_path / "a/post").rglob("forward-*"))
    shutil.copytree(tmp_path / "a/post", tmp_path / "alone")
    assert_members(fd.open_posterior(tmp_path / "alone"), arrays)
    (tmp_path / "a").rename(tmp_path / "b")
    assert_members(fd.open_posterior(tmp_path / "b/post"), arrays)
    shutil.rmtree(tmp_path / "b/problem.zarr")
    post = fd.open_posterior(tmp_path / "b/post")
    assert_close(post.with_gamma(2).cov().dense(), Dense(**arrays, gamma=2).cov)
    with pytest.raises(fd.StoreError, match=r"problem\.zarr.*forward operator, is gone"):
        _ = post.modeled_obs


def test_a_left_out_row_does_not_shift_a_stored_operator(tmp_path):
    arrays, order = small(), np.roll(np.arange(12), 1)
    forward = stored(labelled(arrays), tmp_path).forward
    rows = fd.Space({"obs": forward.rows["obs"][order]})
    arrays |= {"H": arrays["H"][order], "y": np.r_[np.nan, arrays["y"][1:]], "R": np.eye(12)}
    problem = labelled(arrays, obs=fd.Vector(arrays["y"], rows), obs_cov=fd.Independent(), forward=forward)
    fd.solve(problem).to_zarr(tmp_path / "post")
    assert_solves(fd.open_posterior(tmp_path / "post"), arrays)

"""Chains against their dense matrices."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import fipsdask as fd
from fipsdask.linalg import sandwich
from fipsdask.linalg.covariances import structures
from fipsdask.linalg.covariances.markov import Chain
from tests.cases import assert_close, assert_solves, line
from tests.reference import Dense


@given(st.integers(1, 30), st.booleans(), st.integers(0, 999))
def test_a_chain_is_its_matrix(size, has_nugget, seed):
    """The places are in no order and some are tied, and some stds are zero."""
    rng, identity = np.random.default_rng(seed), np.eye(size)
    places, std = rng.integers(20, size=size) / 3, rng.integers(4, size=size) / 2
    chain = Chain(places, std, has_nugget * rng.uniform(0.1, 1, size))
    matrix = np.outer(std, std) * np.exp(-np.abs(np.subtract.outer(places, places))) + np.diag(chain.nugget)
    assert_close(chain.times(identity), matrix)
    assert_close((root := chain.root_times(identity)) @ root.T, matrix)
    assert_close(chain.root_times(identity, transposed=True), root.T)
    if has_nugget:
        order = np.ix_(*[np.argsort(places, kind="stable")] * 2)
        assert_close(root[order], np.linalg.cholesky(matrix[order]))
        assert_close(chain.solve(matrix), identity)
        assert_close(np.log(chain.pivots).sum(), np.linalg.slogdet(matrix)[1])


RNG = np.random.default_rng(0)
SITE, TIME, STD = np.arange(120) % 2, RNG.uniform(0, 50, 120), RNG.uniform(0.5, 2, 120)
ROWS = fd.Space({"obs": pd.MultiIndex.from_arrays([SITE, TIME, TIME // 25], names=["site", "time", "half"])})
SAME, DECAY = np.equal.outer(SITE, SITE), np.exp(-np.abs(np.subtract.outer(TIME, TIME)) / 3)
ALONG, WHITE = fd.Exponential("time", 3, within="site"), fd.Independent()
ERRORS = {
    "decay": (ALONG.with_std(STD), np.outer(STD, STD) * SAME * DECAY),
    "decay and nugget": (ALONG + WHITE.with_std(STD), SAME * DECAY + np.diag(STD**2)),
    "shared": (fd.Constant("site").with_std(STD) + WHITE, np.outer(STD, STD) * SAME + np.eye(120)),
    "no chain": (ALONG + fd.Constant(["site", "half"]), SAME * (DECAY + np.equal.outer(TIME // 25, TIME // 25))),
}


@pytest.mark.parametrize("method", ["state", "observation", "iterative"])
@pytest.mark.parametrize("errors", ERRORS)
def test_problems_with_long_chains(errors, method, monkeypatch):
    monkeypatch.setattr(structures, "LONG_CHAIN", 50)
    (model, R), state = ERRORS[errors], line("flux", 60)
    B = np.exp(-np.abs(np.subtract.outer(np.arange(60), np.arange(60))) / 4)
    arrays = {"H": RNG.normal(size=(120, 60)) / 9, "B": B, "R": R, "x0": np.zeros(60), "y": RNG.normal(size=120)}
    forward = fd.Operator(arrays["H"], ROWS, state)
    problem = fd.Problem(fd.Vector(0, state), fd.Exponential("k", 4), fd.Vector(arrays["y"], ROWS), model, forward)
    assert problem.obs_cov.matrix.dense_sizes() == [60, 60] * (errors == "no chain")
    assert_solves(posterior := fd.solve(problem, method), arrays)
    if method == "state":
        noise = problem.draws(300, seed=0).predict(fd.Operator(0 * arrays["H"], ROWS, state), model).data.compute()
        assert np.mean(noise.T * np.linalg.solve(R, noise.T)) == pytest.approx(1, abs=0.03)
        rest = np.flatnonzero(TIME >= 25)
        without = Dense(arrays["H"][rest], B, R[np.ix_(rest, rest)], arrays["x0"], arrays["y"][rest])
        found = posterior.cross_validate("half")["log_density"].iloc[0]
        assert found == pytest.approx(posterior.log_evidence - without.log_evidence)


def test_a_long_record_is_solved_and_a_long_band_is_refused_without_their_dense_matrices():
    rows, state, size = line("obs", 100_000), line("flux", 1), 100_000
    forward, prior, obs = fd.Operator(np.ones((size, 1)), rows, state), fd.Vector(0, state), fd.Vector(1, rows)
    posterior = fd.solve(fd.Problem(prior, fd.Flat(), obs, fd.Exponential("k", 5), forward))
    rho = np.exp(-1 / 5)
    assert posterior.variances.values[0] == pytest.approx((1 + rho) / (size * (1 - rho) + 2 * rho))
    band = fd.Covariance(sparse.diags_array([0.3, 1.0, 0.3], offsets=[-1, 0, 1], shape=(size, size)), rows)
    with pytest.raises(fd.PlanError, match="smaller groups"):
        fd.plan(fd.Problem(prior, WHITE, obs, band, forward), "state", workers=1, memory="4GB")


@pytest.mark.parametrize("decay", [fd.Exponential("time", 30), fd.Gaussian("time", 2)])
def test_the_observation_method_over_many_steps(decay, monkeypatch):
    monkeypatch.setattr(sandwich, "LONG_CHAIN", 50)
    steps, count = 1300, 1500
    state = fd.Space({"flux": pd.MultiIndex.from_product([np.arange(steps), [0, 1]], names=["time", "cell"])})
    lags = np.abs(np.subtract.outer(np.arange(steps), np.arange(steps)))
    along = np.exp(-lags / 30) if isinstance(decay, fd.Exponential) else np.exp(-((lags / 2) ** 2) / 2)
    back = np.linspace(0, 2 * steps, count)[:, None] - np.arange(2 * steps)
    H = RNG.random(back.shape) * ((back >= 0) & (back < 800)) / 100
    B, rows = np.kron(along, [[1, np.exp(-1)], [np.exp(-1), 1]]), line("obs", count)
    y, prior = RNG.normal(size=count), fd.Kronecker(decay, fd.Exponential("cell", 1))
    problem = fd.Problem(fd.Vector(0, state), prior, fd.Vector(y, rows), WHITE, fd.Operator(H, rows, state))
    expected = B @ (H.T @ np.linalg.solve(H @ B @ H.T + np.eye(count), y))
    assert_close(fd.solve(problem, "observation").mean.values, expected)

"""An H that is a model and its adjoint gives the dense textbook's answers, in the products that it says."""

import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.sparse.linalg import LinearOperator

import fipsdask as fd
from fipsdask.solvers.planning import products
from tests.reference import Dense
from tests.solvers.problems import PRIORS, assert_close, assert_solves, towers


class Model(LinearOperator):
    """A matrix that only multiplies vectors, and counts them."""

    def __init__(self, H, dtype=np.float64):
        super().__init__(dtype, H.shape)
        self.matrix, self.runs = H.astype(dtype), 0

    def _matvec(self, x):
        self.runs += 1
        return self.matrix @ x.astype(self.dtype)

    def _rmatvec(self, y):
        self.runs += 1
        return self.matrix.T @ y.astype(self.dtype)


def with_forward(problem, data, **changes):
    given = problem.given
    forward = data if isinstance(data, fd.Operator) else fd.Operator(data, given.obs.space, problem.prior.space)
    inputs = {"prior_cov": given.prior_cov, "obs": given.obs, "obs_cov": given.obs_cov, "offset": given.offset}
    return fd.Problem(problem.prior, forward=forward, **inputs | changes)


def plumes(m=450, n=600, noise=0.3, seed=0):
    """Return a problem in which each observation sees a smooth patch of a line, its arrays, and ten totals."""
    rng, cells = np.random.default_rng(seed), np.arange(n * 1.0)
    H = np.exp(-0.5 * ((rng.uniform(0, n, (m, 1)) - cells) / (n / 20)) ** 2) * 20 / n
    B = np.exp(-np.abs(cells[:, None] - cells) / 30)
    y = H @ (1 + np.linalg.cholesky(B) @ rng.normal(size=n)) + noise * rng.normal(size=m)
    state, rows = fd.Space({"flux": pd.Index(cells, name="km")}), fd.Space({"y": pd.RangeIndex(m, name="k")})
    errors = fd.Independent().with_std(noise)
    problem = fd.Problem(
        fd.Vector(1.0, state), fd.Exponential("km", 30.0), fd.Vector(y, rows), errors, fd.Operator(H, rows, state)
    )
    W = fd.Operator(np.repeat(np.eye(10), n // 10, axis=1), fd.Space({"total": range(10)}), state)
    return problem, {"H": H, "B": B, "R": noise**2 * np.eye(m), "x0": np.ones(n), "y": y}, W


@pytest.fixture(scope="module")
def large():
    problem, arrays, W = plumes()
    dense = Dense(**arrays)
    stds = np.sqrt(np.diag(W.dense() @ dense.cov @ W.dense().T))
    return SimpleNamespace(problem=problem, H=arrays["H"], arrays=arrays, W=W, dense=dense, stds=stds)


@pytest.mark.parametrize(
    "prior", [name if name == "sum" else pytest.param(name, marks=pytest.mark.slow) for name in PRIORS]
)
@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_matches_the_textbook_with_shuffled_labels(method, prior):
    problem, arrays = towers(prior)
    rng, rows, state = np.random.default_rng(1), problem.given.obs.space, problem.prior.space
    down, across = rng.permutation(rows.size), rng.permutation(len(state["flux"]))
    model = Model(arrays["H"][down][:, [-3, -2, -1, *across]])
    cols = fd.Space({"bias": state["bias"], "flux": state["flux"][across]})
    problem = with_forward(problem, fd.Operator(model, fd.Space({"ch4": rows["ch4"][down]}), cols))
    planned = fd.plan(problem, method).products.count
    assert model.runs == 0
    posterior = fd.solve(problem, method, gamma=0.5, tolerance=1e-10)
    for each in (posterior, posterior.with_gamma(3)):
        assert_solves(each, arrays)
    assert posterior.products == model.runs
    assert method == "iterative" or model.runs == planned == 10 + 69


@pytest.mark.parametrize("tolerance", [None, 1e-2])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_tolerance_bounds_every_error_and_the_work_is_reused(large, tolerance, dtype):
    model, bound = Model(large.H, dtype), tolerance or (1e-6 if dtype == np.float64 else 1e-5)
    posterior = fd.solve(with_forward(large.problem, model), tolerance=tolerance)
    error = posterior.mean.values - large.dense.mean
    assert error @ np.linalg.solve(large.dense.cov, error) <= bound**2
    np.testing.assert_allclose(posterior.uncertainty(large.W)["posterior_std"], large.stds, rtol=bound)
    assert (spent := posterior.products) == model.runs < 120
    posterior.uncertainty(large.W)
    assert model.runs == spent
    posterior.with_gamma(1.5).uncertainty(large.W)
    assert model.runs < 1.25 * spent


def test_h_is_formed_once_that_is_cheaper_and_a_seed_keeps_its_draws(large):
    posterior = fd.solve(with_forward(large.problem, model := Model(large.H)))
    draws = posterior.draws(5, seed=1)
    spent, first = model.runs, draws.data.compute()
    assert model.runs == spent < 250
    assert_close(posterior.variances.values, np.diag(large.dense.cov))
    assert posterior.log_evidence == pytest.approx(large.dense.log_evidence, rel=1e-9)
    assert_close(posterior.draws(5, seed=1, chunk=2).data.compute(), first, 1e-5)
    posterior.check("mean", 100, seed=0)
    assert posterior.products == model.runs == spent + 450


@pytest.mark.slow
def test_rows_and_estimates(large):
    problem, stored = with_forward(large.problem, Model(large.H)), fd.solve(large.problem)
    posterior, by = fd.solve(problem, "iterative"), np.arange(450) % 3
    assert_close(posterior.modeled_obs.values, stored.modeled_obs.values, 1e-6)
    assert_close(posterior.sample.forward.dense(), large.H[posterior.sample.rows])
    assert posterior.products < 200
    assert posterior.dofs == pytest.approx(stored.dofs, abs=4 * posterior.dofs_error)
    assert posterior.log_evidence == pytest.approx(stored.log_evidence, abs=4 * posterior.log_evidence_error + 1e-3)
    scores = (posterior.variances.values - stored.variances.values) / posterior.variances_error.values
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.6
    by = fd.Vector(by, problem.obs.space).to_series()
    for each in (posterior, fd.solve(problem)):
        assert_close(each.cross_validate()["log_density"], stored.cross_validate()["log_density"], 1e-5)
    assert_close(fd.solve(problem).worth(large.W, by), stored.worth(large.W, by).to_numpy(), 1e-5)


@pytest.mark.slow
def test_intervals_cover_as_claimed():
    problem, arrays, W = plumes(60, 80)
    rng, root, ranks = np.random.default_rng(3), np.linalg.cholesky(arrays["B"]), []
    for run in range(120):
        truth = 1 + root @ rng.normal(size=80)
        obs = fd.Vector(arrays["H"] @ truth + 0.3 * rng.normal(size=60), problem.obs.space)
        posterior = fd.solve(with_forward(problem, Model(arrays["H"]), obs=obs), "iterative", tolerance=0.01)
        errors = W.dense() @ (truth - posterior.mean.values)
        drawn = W.dense() @ (posterior.draws(39, run).data.compute() - truth).T
        ranks.append(
            [stats.norm.cdf(errors / posterior.uncertainty(W)["posterior_std"]), ((drawn < 0).sum(1) + 0.5) / 40]
        )
    for level, within in ((0.8, 0.04), (0.95, 0.025)):
        assert (np.abs(np.array(ranks) - 0.5) < level / 2).mean(axis=(0, 2)) == pytest.approx(level, abs=within)


def test_flat_blocks_and_a_full_subspace(monkeypatch):
    problem, arrays = towers()
    priors = {"flux": fd.Independent(), "bias": fd.Flat()}
    wanted = fd.solve(with_forward(problem, arrays["H"], prior_cov=priors), "state")
    for direction_bytes in (40, 1e12):
        monkeypatch.setattr(products, "DIRECTION_BYTES", direction_bytes)
        found = fd.solve(with_forward(problem, Model(arrays["H"]), prior_cov=priors), "iterative", tolerance=1e-9)
        assert_close(found.mean.values, wanted.mean.values)
        assert_close(found.variances.values, wanted.variances.values)
        assert found.log_evidence == pytest.approx(wanted.log_evidence)
    arrays["H"][:, -1] = 0
    with pytest.raises(fd.InputError, match="do not determine 1 of"):
        fd.solve(with_forward(problem, Model(arrays["H"]), prior_cov=priors), "iterative")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"obs_cov": fd.Independent().with_std(fd.Unknown("sigma", stats.lognorm(1)))},
        {"prior_cov": fd.Lognormal(fd.Independent().with_std(0.3))},
    ],
)
def test_other_posteriors_form_h(change):
    problem, arrays, _ = plumes(12, 10)
    found, wanted = (fd.solve(with_forward(problem, H, **change)) for H in (Model(arrays["H"]), arrays["H"]))
    assert found.products == 10 + 10
    assert_close(found.mean.values, wanted.mean.values, 0.05)


@pytest.mark.slow
def test_chains_run_on_the_model_where_h_is_too_large_to_form(monkeypatch):
    """The bound lies so far off that the Gaussian posterior is the answer."""
    monkeypatch.setattr(products, "CHAIN_PRODUCTS", 0)
    problem, arrays, _ = plumes(6, 10)
    bounded, model = fd.Bounded(fd.Independent(), lower=-50), Model(arrays["H"])
    found = fd.solve(with_forward(problem, model, prior_cov=bounded), effective_size=100)
    dense = Dense(**arrays | {"B": np.eye(10)})
    assert found.products == model.runs > 1000
    assert_close(found.mode.values, dense.mean, 1e-4)
    assert (np.abs(found.mean.values - dense.mean) < 0.4 * np.sqrt(np.diag(dense.cov))).all()


def test_algebra_keeps_a_model_matrix_free():
    problem, arrays = towers("independent")
    rows, state, H = problem.given.obs.space, problem.prior.space, arrays["H"]
    flux = state.only("flux")
    doubled = fd.Operator(2 * sparse.eye_array(flux.size), flux, flux)
    part = fd.Operator(model := Model(H[:, :-3] / 2), rows, flux) @ doubled
    forward = fd.Operator.from_blocks({("ch4", "flux"): part, ("ch4", "bias"): H[:, -3:]}, rows, state)
    assert_close((forward @ problem.prior).values, H @ arrays["x0"])
    assert model.runs == 1
    posterior = fd.solve(with_forward(problem, forward), "iterative")
    assert_close(posterior.mean.values, Dense(**arrays).mean, 1e-6)
    assert posterior.products == model.runs - 1
    assert_close(forward.dense(), H)
    draws = problem.draws(3, seed=0)
    assert_close(draws.predict(forward, offset=0, noise=False).data.compute(), draws.data.compute() @ H.T)


def test_no_convergence_is_an_error(large):
    with pytest.raises(fd.SolveError, match=r"did not converge.*after 3 iterations"):
        fd.solve(with_forward(large.problem, Model(large.H)), max_iterations=3)


def test_float32_serves_precise_observations_until_its_rounding_nears_their_errors():
    problem, arrays, W = plumes(60, 80, noise=1e-3)
    wanted, found = fd.solve(problem), fd.solve(with_forward(problem, Model(arrays["H"], np.float32)), "iterative")
    stds = wanted.uncertainty(W)["posterior_std"]
    np.testing.assert_allclose(found.uncertainty(W)["posterior_std"], stds, rtol=1e-4)
    assert (np.abs((W @ found.mean).values - (W @ wanted.mean).values) < 0.01 * stds).all()
    with pytest.raises(fd.SolveError, match="too inexact"):
        found.with_gamma(1e6)


def test_no_observations_give_the_prior():
    problem, arrays = towers(m=0)
    for method in ("auto", "iterative"):
        assert_close(fd.solve(with_forward(problem, Model(arrays["H"])), method).variances.values, np.diag(arrays["B"]))


def test_it_cannot_be_stored_and_nothing_is_lost(tmp_path):
    stored, arrays, _ = plumes(12, 10)
    stored.to_zarr(path := tmp_path / "problem.zarr")
    problem, files = with_forward(stored, Model(arrays["H"])), sorted(tmp_path.rglob("*"))
    later = fd.Space({"y": pd.RangeIndex(12, 24, name="k")})
    forward = fd.Operator(Model(arrays["H"]), later, stored.prior.space)
    for write in (
        lambda: problem.to_zarr(path, overwrite=True),
        lambda: fd.solve(problem).to_zarr(tmp_path / "posterior.zarr"),
        lambda: fd.append(path, fd.Vector(1.0, later), fd.Independent(), forward),
    ):
        with pytest.raises(fd.StoreError, match="LinearOperator cannot be stored"):
            write()
        assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.slow
def test_products_run_on_the_workers(client, large):
    H, work, lock = large.H, np.empty((450, 600)), threading.Lock()

    def model(x):
        return np.multiply(H, x, out=work).sum(axis=1)

    posterior = fd.solve(with_forward(large.problem, LinearOperator(H.shape, model, H.T.dot, dtype=float)))
    np.testing.assert_allclose(posterior.uncertainty(large.W)["posterior_std"], large.stds, rtol=1e-6)
    draws = posterior.draws(4, seed=0)
    spent = posterior.products
    assert_close(draws.predict(noise=False).data.compute(), draws.data.compute() @ H.T)
    assert posterior.products == spent + 4
    assert_close(posterior.variances.values, np.diag(large.dense.cov))
    with pytest.raises(fd.InputError, match="cannot be sent to the workers"):
        fd.solve(with_forward(large.problem, LinearOperator(H.shape, lambda x: lock and H @ x, H.T.dot, dtype=float)))

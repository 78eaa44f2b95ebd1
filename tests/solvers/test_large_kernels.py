"""Every method under kernels that are too large to keep: by the Fourier transform on grids, and in panels elsewhere."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import fipsdask as fd
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances import structures
from fipsdask.linalg.sandwich import terms_of
from tests.linalg.test_grids import dense_kernel
from tests.reference import Dense
from tests.solvers.problems import assert_close, assert_solves, shrink

LAYOUTS = {
    "grid": (50 + np.arange(7.0), 0.7 * np.arange(9)),
    "coarsened": (50 + np.arange(7.0), np.r_[0.7 * np.arange(8), 5.4]),
    "scattered": (50 + np.arange(7.0), np.arange(9) ** 1.2),
}


@pytest.fixture
def small_kernels_count(monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(structures, "LARGE_KERNEL", 50)
    monkeypatch.setattr(structures, "STRIP_WIDTH", 20)


def masked_problem(layout, steps, is_sparse, length=120.0):
    rng, m = np.random.default_rng(steps), 30
    index = pd.MultiIndex.from_product([range(steps), *LAYOUTS[layout]], names=["t", "lat", "lon"])
    index = index[rng.permutation(len(index))[5:]]
    t, std = index.get_level_values("t").to_numpy(), rng.uniform(0.5, 2, len(index))
    correlation = np.exp(-np.abs(t[:, None] - t) / 2) * dense_kernel(
        index.droplevel("t"), "great_circle", 120.0, "exponential"
    )
    back = rng.integers(steps, size=(m, 1)) - t
    H = rng.random(back.shape) * (back >= 0) * (back < 2) * (rng.random(back.shape) < (0.05 if is_sparse else 0.9))
    state, rows = fd.Space({"flux": index}), fd.Space({"ch4": range(m)})
    model = fd.Kronecker(fd.Exponential("t", 2.0), fd.Exponential(["lat", "lon"], length, metric="great_circle"))
    x0, y = rng.normal(size=len(index)), rng.normal(size=m)
    forward = fd.Operator(sparse.csr_array(H) if is_sparse else H, rows, state)
    problem = fd.Problem(fd.Vector(x0, state), model.with_std(std), fd.Vector(y, rows), fd.Independent(), forward)
    return problem, {"H": H, "B": std[:, None] * correlation * std, "R": np.eye(m), "x0": x0, "y": y, "offset": 0 * y}


@pytest.mark.usefixtures("small_kernels_count")
@pytest.mark.parametrize(("steps", "is_sparse"), [(1, True), (3, True), (3, False)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["state", "observation"])
def test_matches_the_textbook(method, layout, steps, is_sparse):
    problem, arrays = masked_problem(layout, steps, is_sparse)
    posterior = fd.solve(problem, method)
    assert len(posterior.plan.sizes.grids) == (layout != "scattered")
    assert_solves(posterior, arrays)


@pytest.mark.usefixtures("small_kernels_count")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_iterative_method_matches_the_textbook(layout):
    problem, arrays = masked_problem(layout, 1, True)
    assert_solves(fd.solve(problem, "iterative"), arrays)


@pytest.mark.usefixtures("small_kernels_count")
def test_draws_have_the_posterior_covariance():
    problem, arrays = masked_problem("coarsened", 2, True)
    dense, count = Dense(**arrays), 4000
    draws = fd.solve(problem, "observation").draws(count, 1, chunk=500).data.compute()
    white = np.linalg.solve(np.linalg.cholesky(dense.cov), (draws - dense.mean).T)
    singular = np.linalg.svd(white / np.sqrt(count), compute_uv=False)
    assert np.abs(singular - 1).max() < 1.15 * np.sqrt(len(white) / count)


@pytest.mark.usefixtures("small_kernels_count")
def test_prior_draws_under_an_unknown_length_have_the_prior_stds():
    problem, arrays = masked_problem("grid", 1, True, fd.Unknown("length", stats.uniform(60, 100)))
    white = (problem.draws(60, 0).data.compute() - arrays["x0"]) / np.sqrt(np.diag(arrays["B"]))
    assert white.std() == pytest.approx(1, abs=0.1)


def test_the_state_method_keeps_its_square_root_and_its_draws(monkeypatch):
    before = fd.solve(masked_problem("grid", 2, True)[0], "state").draws(5, 1).data.compute()
    monkeypatch.setattr(structures, "LARGE_KERNEL", 50)
    assert_close(fd.solve(masked_problem("grid", 2, True)[0], "state").draws(5, 1).data.compute(), before)


@pytest.mark.usefixtures("small_kernels_count")
def test_a_dense_root_that_does_not_fit_is_refused(monkeypatch):
    posterior = fd.solve(masked_problem("grid", 1, True, length=1e5)[0], "observation")
    full = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(fd.PlanError, match=r"grid of 58 cells .* a workdir with"):
        posterior.draws(2, 0)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("space", [fd.Exponential(["y", "x"], 3.0), fd.Gaussian("cell", 3.0)])
def test_a_dense_kernel_in_space_never_plays_time(space, steps):
    t, y, x = np.indices((steps, 30, 30)).reshape(3, -1)
    levels = {"t": t, "cell": 30 * y + x} if space.levels == "cell" else {"t": t, "y": y, "x": x}
    state = fd.Space({"flux": pd.MultiIndex.from_frame(pd.DataFrame(levels))})
    prior = fd.Kronecker(fd.Independent("t"), space).build(state).matrix
    (term,) = terms_of(prior, Block.of(np.ones((3, 1)) * (y > 2)))
    assert term.steps.size <= steps
    assert steps > 1 or isinstance(term.cells, structures.Kernel)


def test_the_plan_for_a_native_grid_holds_no_kernel():
    index = pd.MultiIndex.from_product(
        [10.729 + 0.234 * np.arange(293), np.float32(-97.9 + 0.352 * np.arange(391))], names=["lat", "lon"]
    )
    state, rows = fd.Space({"flux": index}), fd.Space({"ch4": range(100)})
    problem = fd.Problem(
        fd.Vector(1, state),
        fd.Exponential(["lat", "lon"], 200, metric="great_circle"),
        fd.Vector(1, rows),
        fd.Independent(),
        fd.Operator(sparse.eye_array(100, len(index), format="csr"), rows, state),
    )
    plan = fd.plan(problem, workers=2, memory="4GB")
    assert plan.method == "observation"
    assert plan.disk_bytes < 2e9
    assert plan.seconds < 10

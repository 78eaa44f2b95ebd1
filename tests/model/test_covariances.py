"""Every covariance, as B and as R, in any order of labels and through a store, against its dense form."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special
from scipy.linalg import block_diag

import fipsdask as fd
from tests.cases import assert_close, assert_solves, blocks_of, labelled, line, small, stored

TIMES = pd.Timestamp("2020-01-25") + pd.to_timedelta([0, 1, 3, 6.5, 7, 12, 13, 20, 21, 30, 45], "D")
GRID = pd.MultiIndex.from_product([TIMES, [-10.0, 35.0, 80.0], [-179.0, 20.0, 178.0]], names=["time", "lat", "lon"])
ZONES = pd.Series(["south", "north", "north"], pd.Index([-10.0, 80.0, 35.0], name="lat"), name="zone")
BY_LAT = pd.Series([3.0, 1.0, 2.0], pd.Index([80.0, -10.0, 35.0], name="lat"))
MONTH, SPHERE = pd.Grouper(key="time", freq="MS"), ["lat", "lon"]


def gap(values):
    return np.abs(np.subtract.outer(np.asarray(values, float), np.asarray(values, float)))


def same(values):
    return gap(pd.factorize(values)[0]) == 0


def days(f):
    return gap((f.time - TIMES[0]) / pd.Timedelta("1D"))


def chord(f):
    lat, lon = np.radians(f.lat.to_numpy()), np.radians(f.lon.to_numpy())
    return (
        2 * 6371 * np.sqrt(np.sin(gap(lat) / 2) ** 2 + np.outer(np.cos(lat), np.cos(lat)) * np.sin(gap(lon) / 2) ** 2)
    )


def arc(f):
    return 2 * 6371 * np.arcsin(chord(f) / (2 * 6371))


def matern(d, nu):
    x = np.sqrt(2 * nu) * np.where(d > 0, d, 1)
    return np.where(d > 0, 2 ** (1 - nu) / special.gamma(nu) * x**nu * special.kv(nu, x), 1)


def in_time(f):
    return np.exp(-days(f) / 5)


def at_sites(f):
    return in_time(f) * same(f.lat) * same(f.lon)


TIME = fd.Exponential("time", "5D")
MODELS = {
    "independent": (fd.Independent(), lambda f: np.eye(len(f))),
    "constant": (fd.Constant(), lambda f: np.ones((len(f), len(f)))),
    "constant in zones": (fd.Constant(within=ZONES), lambda f: same(f.lat > 0)),
    "constant in weeks": (
        fd.Constant(within=["lon", pd.Grouper(freq="168h", origin=pd.Timestamp("2020-01-01"), offset="12h")]),
        lambda f: same(f.lon) & same((f.time - pd.Timestamp("2020-01-01 12:00")) // pd.Timedelta("7D")),
    ),
    "constant in intervals": (
        fd.Constant(within=pd.IntervalIndex.from_breaks([-180, 0, 180], name="lon")),
        lambda f: same(f.lon > 0),
    ),
    "exponential at sites": (fd.Exponential("time", np.timedelta64(5, "D"), within=SPHERE), at_sites),
    "gaussian in months": (
        fd.Gaussian("time", "9D 0.5s", within=MONTH, across=SPHERE),
        lambda f: np.exp(-0.5 * (days(f) / (9 + 0.5 / 86400)) ** 2) * same(f.time.dt.month),
    ),
    "matern": (
        fd.Matern("time", "5D", nu=2.5, within="lat", across="lon"),
        lambda f: matern(days(f) / 5, 2.5) * same(f.lat),
    ),
    "matern on the sphere": (
        fd.Matern(SPHERE, 4e3, nu=0.8, metric="great_circle", across="time"),
        lambda f: matern(chord(f) / 4e3, 0.8),
    ),
    "great circle": (
        fd.Exponential(["lon", "lat"], 4000, metric="great_circle", across="time"),
        lambda f: np.exp(-arc(f) / 4000),
    ),
    "euclidean": (
        fd.Exponential(SPHERE, 90, metric="euclidean", within="time"),
        lambda f: np.exp(-np.hypot(gap(f.lat), gap(f.lon)) / 90) * same(f.time),
    ),
    "kronecker": (
        fd.Kronecker(TIME, fd.Gaussian(SPHERE, 5000, metric="chord")),
        lambda f: in_time(f) * np.exp(-0.5 * (chord(f) / 5000) ** 2),
    ),
    "kronecker, independent": (fd.Kronecker(fd.Independent(), TIME), at_sites),
    "kronecker, across": (
        fd.Kronecker(fd.Exponential("time", "5D", across="lon"), fd.Independent()),
        lambda f: in_time(f) * same(f.lat),
    ),
    "kronecker, constant": (
        fd.Kronecker(TIME, fd.Constant(within=ZONES), fd.Independent()),
        lambda f: in_time(f) * same(f.lat > 0) * same(f.lon),
    ),
    "sum": (
        fd.Constant(within="lat").with_std(2) + fd.Constant(within=MONTH) + fd.Independent(),
        lambda f: 4 * same(f.lat) + same(f.time.dt.month) + np.eye(len(f)),
    ),
    "explicit": (np.asarray, lambda f: in_time(f) * np.exp(-arc(f) / 4000)),
    "explicit sparse": (sparse.coo_array, at_sites),
}


def with_std(model, kind, space, frame, rng):
    std = rng.uniform(0.5, 2, len(frame)) * (rng.random(len(frame)) > (0.3 if kind == "zeros" else 0))
    if kind in ("series", "xarray"):
        return model.with_std(BY_LAT if kind == "series" else xr.DataArray(BY_LAT)), frame.lat.map(BY_LAT).to_numpy()
    if kind == "vector":
        return model.with_std(fd.Vector.from_series(pd.Series(std, space.index).iloc[::-1])), std
    return (model.with_std(1.5), np.full(len(frame), 1.5)) if kind == "scalar" else (model.with_std(std), std)


def build(name, seed, size, kind):
    """Return `size` labels of the grid in a random order, a model, and its matrix on them."""
    rng, (model, formula) = np.random.default_rng(seed), MODELS[name]
    index = GRID[rng.permutation(len(GRID))[:size]] if seed else GRID[:size]
    frame = index.to_frame(index=False)
    space = fd.Space({"b": index.reorder_levels(rng.permutation(3))})
    if name.startswith("explicit"):
        model = fd.Covariance(model(formula(frame[::-1])), fd.Space({"b": index[::-1]}))
    model, std = with_std(model, kind, space, frame, rng)
    return space, model, formula(frame) * np.outer(std, std)


SEEDS, SIZES = st.integers(0, 1000), st.sampled_from([len(GRID), 70, 20, 1])
STDS = st.sampled_from(["scalar", "array", "vector", "series", "xarray", "zeros"])
FEW = settings(max_examples=settings().max_examples // 5)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=settings().max_examples // 2)
@given(seed=SEEDS, size=SIZES, kind=STDS)
def test_entries_variances_and_aggregates(name, seed, size, kind):
    space, model, B = build(name, seed, size, kind)
    covariance, W = model.build(space), np.random.default_rng(seed).normal(size=(3, size))
    assert_close(covariance.dense(), B)
    assert_close(covariance.variances.values, np.diag(B))
    backwards = fd.Operator(W[:, ::-1], line("w", 3), fd.Space({"b": space["b"][::-1]}))
    assert_close(covariance.aggregate(backwards).dense(), W @ B @ W.T)


@pytest.mark.parametrize("name", MODELS)
@FEW
@given(seed=SEEDS, size=SIZES, kind=STDS, store=st.booleans())
def test_as_the_prior(tmp_path_factory, name, seed, size, kind, store):
    space, model, B = build(name, seed, size, kind)
    arrays = small(12, size, seed) | {"B": B}
    forward = fd.Operator(arrays["H"], line("obs", 12), space)
    problem = labelled(arrays, prior=fd.Vector(arrays["x0"], space), prior_cov=model, forward=forward)
    assert_solves(fd.solve(stored(problem, tmp_path_factory.mktemp("b")) if store else problem), arrays)


@pytest.mark.parametrize("name", MODELS)
@FEW
@given(seed=SEEDS, size=SIZES, kind=STDS, store=st.booleans(), form=st.sampled_from([np.asarray, sparse.csr_array]))
def test_as_the_observation_error(tmp_path_factory, name, seed, size, kind, store, form):
    space, model, R = build(name, seed, size, kind)
    arrays = small(size, 5, seed) | {"R": R + 0.25 * np.eye(size)}
    arrays["y"][3 :: 5 if seed % 2 else 200] = np.nan
    forward = fd.Operator(form(arrays["H"]), space, line("flux", 5))
    errors = model + fd.Independent().with_std(0.5)
    with blocks_of(1500):
        problem = labelled(arrays, obs=fd.Vector(arrays["y"], space), obs_cov=errors, forward=forward)
        assert_solves(fd.solve(stored(problem, tmp_path_factory.mktemp("r")) if store else problem), arrays)


def test_one_model_per_block_as_both_covariances(tmp_path):
    space = fd.Space({"bias": pd.Index(["x", "y"], name="site"), "b": GRID[:20]})
    std = pd.Series(np.arange(1.0, 23), space.index)
    models = {"b": fd.Kronecker(TIME, fd.Independent()).with_std(std), "bias": fd.Independent().with_std([3, 4])}
    B = block_diag(np.diag([9, 16]), at_sites(GRID[:20].to_frame()) * np.outer(std[2:], std[2:]))
    arrays = small(22, 22) | {"B": B, "R": B}
    arrays["y"][[0, 7]] = np.nan
    prior, obs = fd.Vector(arrays["x0"], space), fd.Vector(arrays["y"], space)
    problem = fd.Problem(prior, models, obs, models, fd.Operator(arrays["H"], space, space))
    assert_solves(fd.solve(stored(problem, tmp_path)), arrays)
    again = fd.Problem(prior, problem.prior_cov, problem.obs, problem.obs_cov, problem.forward)
    assert_solves(fd.solve(stored(again, tmp_path / "again")), arrays)


def test_later_changes_to_the_arguments_reach_neither_problem_nor_store(tmp_path):
    arrays, groups = small(), pd.Series(np.arange(12) % 3, line("obs", 12)["obs"])
    arrays |= {"R": same(groups) + np.eye(12), "offset": np.ones(12)}
    copies, std = {name: array.copy() for name, array in arrays.items()}, np.ones(12)
    problem = labelled(copies, obs_cov=fd.Constant(within=groups) + fd.Independent().with_std(std))
    groups.iloc[:] = 0
    for array in (std, copies["B"], copies["x0"], copies["y"], copies["offset"]):
        array *= 3
    assert_solves(fd.solve(problem), arrays)
    assert_solves(fd.solve(stored(problem, tmp_path)), arrays)


def test_aggregating_a_million_elements_forms_no_square_matrix():
    space = fd.Space({"flux": pd.MultiIndex.from_product([range(1000), range(1000)], names=["t", "x"])})
    model = fd.Kronecker(fd.Exponential("t", 3), fd.Exponential("x", 3))
    total = model.build(space).aggregate(fd.aggregate.sum(space)).dense()
    assert_close(total, [[np.exp(-gap(range(1000)) / 3).sum() ** 2]])


@pytest.mark.parametrize("decay", [fd.Exponential, fd.Gaussian, fd.Matern])
def test_a_level_that_tells_labels_apart_must_be_named(decay):
    def space(*rows):
        return fd.Space({"b": pd.MultiIndex.from_tuples(rows, names=["hour", "site", "height"])})

    two = space((0, "a", 10), (0, "b", 50))
    with pytest.raises(fd.InputError, match=r"differ only in \['site', 'height'\].*\n.*within=.*across="):
        decay("hour", 2).build(two)
    np.testing.assert_allclose(decay("hour", 2, within="site").build(two).dense(), np.eye(2))
    np.testing.assert_allclose(decay("hour", 2, across="site").build(two).dense(), 1)
    assert 0 < decay("hour", 2).build(space((0, "a", 10), (1, "a", 10))).dense()[0, 1] < 1

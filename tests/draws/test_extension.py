"""extend against the dense formulas of Gaussian conditioning."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd
from tests.draws.helpers import assert_gaussian, problem_on

GRID = pd.MultiIndex.from_product([[0.0, 1.0, 3.0], range(4)], names=["site", "year"])
SITE, YEAR = (GRID.get_level_values(name) for name in GRID.names)
SPLITS = {"year": YEAR == 3, "site": SITE == 1, "both": (YEAR == 3) | (SITE == 1), "gaps": np.arange(12) % 5 == 0}
KRONECKER = fd.Kronecker(fd.Exponential("site", 2.0), fd.Gaussian("year", 1.5))
BY_SITE = pd.Series([1.0, 2.0, 3.0], GRID.levels[0])
MODELS = {
    "independent": fd.Independent().with_std(2),
    "kronecker": KRONECKER.with_std(BY_SITE),
    "singular": fd.Constant(within="site") + fd.Constant(within="year").with_std(2),
    "shared": fd.Constant().with_std(BY_SITE),
    "nested": fd.Exponential("year", 2.0, within="site") + fd.Independent().with_std(0.5),
    "fixed cells": KRONECKER.with_std(pd.Series([1.0, 0.0, 2.0, 1.0], GRID.levels[1])),
}


def labelled(index, values=0.0):
    return fd.Vector(values, fd.Space({"x": index}))


def assert_conditional(draws, old, joint):
    """Check the last elements of `draws`, whose prior mean is 5, given the first, whose prior mean is `old`."""
    values, n = draws.data.compute(), len(old)
    gain = joint[..., n:, :n] @ np.linalg.pinv(joint[..., :n, :n], 1e-10, hermitian=True)
    expected = 5 + (gain @ (values[:, :n] - old)[..., None])[..., 0]
    assert_gaussian(values[:, n:] - expected, joint[..., n:, n:] - gain @ joint[..., :n, n:])


@pytest.mark.parametrize("is_new", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_new_labels_follow_the_conditional_prior(model, is_new):
    problem = problem_on(fd.Space({"x": GRID[~is_new]}), model)
    draws = fd.solve(problem).draws(2000, seed=1)
    wider = draws.extend(labelled(GRID[is_new].swaplevel(), 5))
    assert wider.space["x"].equals(GRID[~is_new].append(GRID[is_new]))
    np.testing.assert_array_equal(wider.data[:, : draws.space.size], draws.data)
    assert_conditional(wider, problem.prior.values, model.build(wider.space).dense())


@pytest.mark.parametrize(
    "make",
    [
        lambda value: KRONECKER.with_std(value),
        lambda value: fd.Constant(within="site").with_std(value) + fd.Independent(),
        lambda value: fd.Kronecker(fd.Exponential("year", value), fd.Independent()),
    ],
    ids=["std", "share", "scale"],
)
def test_each_draw_is_conditioned_on_its_own_unknowns(make):
    problem = problem_on(fd.Space({"x": GRID[YEAR < 3]}), make(fd.Unknown("u", stats.lognorm(1))))
    wider = problem.draws(400, seed=1).extend(labelled(GRID[YEAR == 3], 5))
    joint = np.array([make(float(value)).build(wider.space).dense() for value in wider["u"].values])
    assert_conditional(wider, problem.prior.values, joint)


def test_extensions_chain_and_continue_the_stds():
    problem = problem_on(fd.Space({"x": [0, 1]}), fd.Exponential("label", 3.0).with_std([1, 2]))
    wider = problem.draws(3000, seed=1).extend(labelled([3], 5), std=3).extend(labelled([2, 9], 5), std=[4, 5])
    joint = fd.Exponential("label", 3.0).with_std([1, 2, 3, 4, 5]).build(wider.space).dense()
    assert_conditional(wider, problem.prior.values, joint)


def test_blocks_are_extended_in_place_and_independently(tmp_path):
    space = fd.Space({"x": [0, 1], "flat": [0], "z": [0, 1]})
    model = {"x": fd.Independent().with_std([1, 2]), "flat": fd.Flat(), "z": fd.Independent().with_std(3)}
    problem_on(space, model).to_zarr(tmp_path / "problem.zarr")
    draws = fd.solve(fd.open_problem(tmp_path / "problem.zarr")).draws(2000, seed=1)
    wider = draws.extend(fd.Vector([10, 20], fd.Space({"z": [2], "x": [2]})), std={"x": 4})
    values = wider.data.compute()
    np.testing.assert_array_equal(values[:, [0, 1, 3, 4, 5]], draws.data)
    np.testing.assert_allclose(wider.predict().data, draws.predict().data)
    assert_gaussian(values[:, [2, 6]] - [20, 10], np.diag([16.0, 9.0]))


def test_a_large_grid_gains_a_time_step_factor_by_factor():
    grid = pd.MultiIndex.from_product([range(40), range(40), range(9)], names=["i", "j", "t"])
    model = fd.Kronecker(fd.Exponential("i", 1.0), fd.Exponential("j", 1.0), fd.Exponential("t", 2.0))
    is_new = grid.get_level_values("t") == 8
    problem = problem_on(fd.Space({"x": grid[~is_new]}), model)
    field = problem.draws(20, seed=1).extend(labelled(grid[is_new]))["x"].compute()
    surprise = field.sel(t=8) - np.exp(-0.5) * (field.sel(t=7) - problem.prior.to_xarray().sel(t=7))
    assert surprise.var() == pytest.approx(1 - np.exp(-1), rel=0.05)


@pytest.mark.parametrize(
    ("prior_cov", "label", "std", "message"),
    [
        (fd.Flat(), 2, None, "Block 'x' has a flat prior"),
        (fd.Covariance(np.eye(2), fd.Space({"x": [0, 1]})), 2, None, "block 'x' is an explicit matrix"),
        (fd.Independent(), 1, None, r"already have 1 label.*\('x', 1\)"),
        (fd.Independent().with_std([1, 2]), 2, None, r"(?s)block 'x' vary by label.*std="),
        (fd.Independent().with_std([1, 2]), 2, -1, "not negative"),
        (fd.Independent().with_std([1, 2]) + fd.Constant().with_std([2, 1]), 2, 1, "there are 2"),
    ],
)
def test_what_cannot_be_extended_is_refused(prior_cov, label, std, message):
    draws = fd.solve(problem_on(fd.Space({"x": [0, 1]}), prior_cov)).draws(5)
    with pytest.raises(fd.InputError, match=message):
        draws.extend(labelled([label]), std=std)


def test_only_correlated_labels_are_limited():
    new, space = labelled(np.arange(2, 5000)), fd.Space({"x": [0, 1]})
    assert problem_on(space, fd.Independent()).draws(5).extend(new).data.compute().shape == (5, 5000)
    with pytest.raises(fd.PlanError, match=r"Block 'x'.*5,000 old and new.*limit is 3,000"):
        problem_on(space, fd.Exponential("label", 2.0)).draws(5).extend(new)


def test_new_labels_meet_the_old_places_that_they_match():
    def day(number, lon):
        return labelled(pd.MultiIndex.from_product([[number], lon], names=["day", "lon"]))

    lon = np.array([-111.9, -111.8])
    draws = problem_on(day(0, lon).space, fd.Exponential("day", 30, within="lon")).draws(8, seed=0)
    expected = draws.extend(day(1, lon))
    for spelled in (lon.astype("f4"), lon % 360):
        found = draws.extend(day(1, spelled))
        assert found.space == expected.space
        np.testing.assert_array_equal(found.data, expected.data)

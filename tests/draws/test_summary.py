"""summarize against NumPy, and its Monte Carlo errors against repeated runs."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter

import fipsdask as fd

LEVELS = [0, 0.1, 0.5, 0.975]


@pytest.fixture
def array():
    values = np.random.default_rng(0).normal(size=(3, 50, 4))
    values[1, 7, 2] = np.nan
    coords = {"site": list("abc"), "draw": range(50), "height": ("site", [1, 2, 3]), "weight": ("draw", np.ones(50))}
    return xr.DataArray(values, coords, ("site", "draw", "day"))


def prior_draws(space, count=40):
    identity = fd.Operator(np.eye(space.size), space, space)
    ones = fd.Vector(1, space)
    return fd.Problem(ones, fd.Independent(), ones, fd.Independent(), identity).draws(count, seed=1, chunk=10)


@pytest.mark.parametrize("chunks", [None, {"draw": 7}, {"draw": (20, 0, 30), "site": 2, "day": 3}])
@pytest.mark.parametrize("function", [np.exp, lambda x: x > 0.5])
def test_summaries_equal_numpys(array, chunks, function):
    found = fd.summarize(function(array if chunks is None else array.chunk(chunks)), LEVELS)
    values = function(array).astype(float)
    xr.testing.assert_allclose(found["mean"], values.mean("draw", skipna=False))
    xr.testing.assert_allclose(found["std"], values.std("draw", skipna=False, ddof=1))
    xr.testing.assert_allclose(found["mcse"], found["std"] / np.sqrt(50))
    np.testing.assert_allclose(found["quantiles"], np.quantile(values, LEVELS, axis=1))


def test_the_input_is_left_as_it_was():
    array = xr.DataArray(np.arange(9.0)[::-1].copy(), dims="draw")
    assert fd.summarize(array, 0.5)["quantiles"].item() == 4
    assert array.values.tolist() == list(range(8, -1, -1))


def test_errors_match_the_scatter_between_runs():
    runs = xr.DataArray(np.random.default_rng(1).gamma(3, size=(1000, 1500)), dims=("draw", "run"))
    found = fd.summarize(runs, [0.025, 0.5, 0.9])
    for name, error in {"mean": "mcse", "std": "std_mcse", "quantiles": "quantiles_mcse"}.items():
        np.testing.assert_allclose(found[error].mean("run"), found[name].std("run"), rtol=0.08)


def test_errors_of_a_chain_allow_for_its_correlation():
    chains = lfilter([1], [1, -0.6], np.random.default_rng(2).normal(size=(1500, 1000)))
    found = fd.summarize(xr.DataArray(chains, dims=("run", "draw")), [0.025, 0.5, 0.9])
    assert found["mcse"].mean() == pytest.approx(found["mean"].std().item(), rel=0.08)
    for name in ("std", "quantiles"):
        ratio = found[f"{name}_mcse"].mean("run") / found[name].std("run")
        assert ((ratio > 1) & (ratio < 1.6)).all()


def test_several_summaries_share_one_generation():
    draws, calls = prior_draws(fd.Space({"a": range(2), "b": range(3)})), []
    watched = draws.data.map_blocks(lambda chunk: calls.append(1) or chunk, meta=draws.data._meta)
    draws = fd.Draws(watched, draws.space, draws.origin)
    wanted = {"a": draws["a"], "largest": draws["b"].max("label"), "all": draws}
    assert not calls
    found = fd.summarize(wanted)
    assert len(calls) == 4
    assert found["all"].indexes["element"].equals(draws.space.index)
    np.testing.assert_allclose(found["all"]["mean"][:2], found["a"]["mean"])
    held = draws.persist()
    assert fd.summarize(held["a"]).identical(found["a"])
    assert len(calls) == 8


def test_single_numbers_divide_whatever_their_labels():
    draws = prior_draws(fd.Space({"a": ["intercept"], "b": ["slope"]}))
    values = draws.data.compute()
    assert fd.summarize(draws["a"] / draws["b"])["mean"] == pytest.approx(np.mean(values[:, 0] / values[:, 1]))


def test_an_array_aligned_to_nothing_is_refused():
    draws = prior_draws(fd.Space({name: pd.Index([name], name="term") for name in "ab"}))
    with pytest.raises(fd.InputError, match=r"empty along \['term'\].*squeeze"):
        fd.summarize(draws["a"] / draws["b"])
    assert fd.summarize(draws["a"].squeeze() / draws["b"].squeeze())["mean"].shape == ()


def test_bad_input_is_refused(array):
    with pytest.raises(fd.InputError, match="no 'draw'"):
        fd.summarize(array.mean("draw"))
    with pytest.raises(fd.InputError, match="complex"):
        fd.summarize(array * 1j)
    with pytest.raises(fd.InputError, match="97"):
        fd.summarize(array, [97.5])
    with pytest.raises(TypeError, match="ndarray"):
        fd.summarize(array.values)

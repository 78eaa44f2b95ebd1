"""Predictive checks against tail probabilities that are known in closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd
from tests.cases import labelled, small
from tests.reference import Dense
from tests.solvers.problems import towers

COUNT = 4000


def assert_gaussian(row, observed, mean, variance, level=0.95):
    exact, close = stats.norm(mean, variance**0.5), 0.15 * variance**0.5
    assert row["observed"] == pytest.approx(observed)
    assert row[["mean", "lower", "upper"]].tolist() == pytest.approx([mean, *exact.interval(level)], abs=close)
    assert row["tail_probability"] == pytest.approx(exact.sf(observed), abs=4 * row["tail_error"])


@pytest.mark.parametrize("prior", [False, True])
def test_a_mean_by_site_has_its_gaussian_tail(prior):
    problem, arrays = towers()
    dense, used = Dense(**arrays, gamma=0.1), ~np.isnan(arrays["y"])
    mean, cov = (arrays["x0"], arrays["B"]) if prior else (dense.mean, dense.cov)
    H, site = arrays["H"], problem.given.obs.space.index.get_level_values("site")
    statistic = {"level": lambda y: y.mean("hour")}
    found = fd.solve(problem, gamma=0.1).check(statistic, COUNT, seed=1, prior=prior, level=0.8)
    assert found.index.tolist() == [("ch4", "level[0]"), ("ch4", "level[1]"), ("ch4", "level[2]")]
    for k in range(3):
        w = (used & (site == k)) / (used & (site == k)).sum()
        variance = w @ (H @ cov @ H.T + arrays["R"] / 0.1) @ w
        assert_gaussian(found.iloc[k], w @ np.nan_to_num(arrays["y"]), w @ (H @ mean + arrays["offset"]), variance, 0.8)


def test_several_statistics_are_those_of_the_same_draws():
    arrays = small()
    replicated = labelled(arrays).draws(300, seed=2).predict()
    found, drawn = fd.check(replicated, ["mean", "std", "min", "max"]).loc["obs"], replicated.data.compute()
    for name, row in found.iterrows():
        values, observed = getattr(drawn, name)(axis=1), getattr(arrays["y"], name)()
        tail = np.mean(values > observed)
        expected = [observed, values.mean(), values.std(ddof=1), *np.quantile(values, [0.025, 0.975]), tail]
        np.testing.assert_allclose(row.iloc[:6], expected)
        assert row["tail_error"] == pytest.approx(np.sqrt(tail * (1 - tail) / 300), abs=0.003)


def test_an_outlier_fails_the_maximum_and_ties_count_half():
    arrays = small()
    arrays["y"][0] = 30

    def finite(y):
        return np.isfinite(y).all("k")

    found = fd.solve(labelled(arrays)).check(["max", finite, lambda y: y.max("k") * np.nan], 200, seed=0).loc["obs"]
    assert found.index.tolist() == ["max", "finite", "statistic"]
    np.testing.assert_array_equal(found["tail_probability"], [0, 0.5, np.nan])
    assert found.loc["max", "tail_error"] > 0


def test_other_observations_meet_the_draws_by_label():
    problem = labelled(small())
    other = fd.Vector.from_series(pd.Series(np.arange(12.0), pd.Index(range(11, -1, -1), name="k")), block="obs")
    found = fd.check(problem.draws(10, seed=0).predict(), lambda y: y.sel(k=0), other)
    assert found["observed"].tolist() == [11]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"statistic": "median"}, "must be one of .* not 'median'"),
        ({"statistic": []}, "no statistic"),
        ({"statistic": lambda y: y.mean()}, r"a value for each draw.*Reduce over \['k'\] only"),
        ({"statistic": "mean", "level": 95}, "between 0 and 1.*not 95"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fd.InputError, match=message):
        fd.solve(labelled(small())).check(count=10, **arguments)


def test_draws_of_the_state_and_improper_priors_are_refused():
    with pytest.raises(fd.InputError, match=r"Check draws\.predict\(\)"):
        fd.check(labelled(small()).draws(10), "mean")
    with pytest.raises(fd.InputError, match="flux"):
        fd.solve(labelled(small(), prior_cov=fd.Flat())).check("mean", prior=True)

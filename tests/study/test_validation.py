"""Sites and files that are modelled but not fitted, against dense formulas."""

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.errors import InputError
from tests.study.towers_of_name import textbook

HELD, FITTED = slice(96, 144), slice(96)
LAST = {"validation": {"sites": "ccc"}}
OFFSETS = np.repeat(np.eye(3), 48, axis=0)


def expected(towers, H, prior_variances, background=1900, factor=1):
    """Return the posterior's predictions for the last site and their stds, when the others are fitted."""
    table, before = towers.table, background + towers.H().sum(axis=1)
    variances = factor**2 * (4**2 + table["std"].to_numpy() ** 2)
    change, covariance = textbook(H[FITTED], (table["value"] - before)[FITTED], variances[FITTED], prior_variances)
    return (before + H @ change)[HELD], np.sqrt(np.diag(H @ covariance @ H.T) + variances)[HELD]


def series_of(study, **options):
    return study.held_out().series(fd.solve(study.problem()), **options)


def test_series_and_scores_with_an_offset_that_keeps_its_prior(towers):
    background = {"value": "1900 ppb", "offsets": {"std": "3 ppb"}}
    study, alone = (towers.study(background=background, **keys) for keys in (LAST, {"sites": ["AAA", "BBB"]}))
    H, prior_variances = np.hstack([towers.H(), OFFSETS]), np.repeat([0.25, 9], [8, 3])
    series, (mean, std) = series_of(study), expected(towers, H, prior_variances)
    np.testing.assert_allclose(series[["posterior_mean", "posterior_std"]].T, [mean, std])
    np.testing.assert_allclose(series["posterior_high"], mean + 1.959964 * std)
    np.testing.assert_allclose(series["prior_mean"], 1900 + towers.H().sum(axis=1)[HELD])
    np.testing.assert_allclose(series["prior_std"] ** 2, (H**2 @ prior_variances + 16 + towers.table["std"] ** 2)[HELD])
    observed, scores = towers.table["value"][HELD], study.held_out().scores(series).loc["ch4", "CCC"]
    errors = mean - observed
    wanted = [48, errors.mean(), np.std([errors, -errors]), np.corrcoef(mean, observed)[0, 1]]
    np.testing.assert_allclose(scores[["count", "posterior_bias", "posterior_rmse", "posterior_correlation"]], wanted)
    assert scores["posterior_coverage"] == (errors.abs() < 1.96 * std).mean()
    one, other = (fd.solve(own.problem()) for own in (study, alone))
    np.testing.assert_allclose(one.mean.values[:10], other.mean.values)
    assert (one.dofs, one.log_evidence) == pytest.approx((other.dofs, other.log_evidence))
    assert study.left_out == {(what, "held out for validation"): 48 for what in ("observations", "footprints")}


def test_flat_offsets_are_borrowed_from_the_fitted_sites(towers):
    study = towers.study(background={"offsets": {}}, **LAST)
    H = np.hstack([towers.H(), OFFSETS @ [[1, 0], [0, 1], [0.5, 0.5]]])
    series = series_of(study)
    wanted = expected(towers, H, np.repeat([0.25, np.inf], [8, 2]), background=0)
    np.testing.assert_allclose(series[["posterior_mean", "posterior_std"]].T, wanted)
    assert series["prior_std"].isna().all() and abs(series["prior_mean"] - series["observed"]).max() < 40
    assert np.isnan(study.held_out().scores(series)["prior_coverage"]).all()
    assert any("mean of the fitted sites' offsets" in note for note in study.notes)


def test_a_step_without_a_fitted_flat_offset_is_counted(towers):
    files = towers.observations((towers.table["site"] == "CCC") | (towers.table["time"] < "2024-07-02"))
    study = towers.study({"files": files, "average": "6h"}, background={"offsets": {"step": "1D"}}, **LAST)
    assert study.left_out["observations", "held out, and no offset is fitted then"] == 24
    np.testing.assert_allclose(
        study.held_out().forward.dense()[:, :8], towers.H()[96:120].reshape(4, 6, 8).mean(axis=1)
    )


def test_flasks_are_held_out_beside_the_fitted_instrument(towers):
    flasks = towers.observations(slice(0, 140, 7)).assign(value=lambda table: table["value"] + 1)
    keys = towers.keys()
    keys["observations"] = [keys["observations"], {"files": flasks, "units": "ppb", "validation": True}]
    study = fd.Study(keys, towers.folder)
    posterior = fd.solve(study.problem())
    np.testing.assert_array_equal(posterior.problem.obs.values, towers.study().problem().obs.values)
    series = study.held_out().series(posterior)
    np.testing.assert_allclose(series["observed"], flasks["value"])
    np.testing.assert_allclose(series["posterior_mean"], posterior.modeled_obs.values[flasks.index])
    assert study.left_out == {("observations", "held out for validation"): len(flasks)}
    keys["observations"][1]["files"] = towers.observations(HELD)
    with pytest.raises(InputError, match="both fitted and held out"):
        fd.Study(keys, towers.folder).problem()


@pytest.mark.slow
def test_an_unknown_of_a_held_out_site_keeps_its_prior(towers):
    errors = {"std": "4 ppb", "unknown": {"prior": "uniform", "loc": 1.99, "scale": 0.02, "by": "site"}}
    series = series_of(towers.study(errors=errors, **LAST), count=2000)
    mean, std = expected(towers, towers.H(), 0.25, factor=2)
    np.testing.assert_allclose(series["posterior_mean"], mean, atol=0.05)
    np.testing.assert_allclose(series["posterior_std"], std, rtol=0.07)
    np.testing.assert_allclose(series["posterior_low"], mean - 1.96 * std, atol=2.5)


@pytest.mark.slow
def test_a_lognormal_prior_gives_skewed_intervals(towers):
    study, H = towers.study(sector={"lognormal": True}, **LAST), towers.H()[HELD]
    posterior, errors = fd.solve(study.problem(), effective_size=100), 16 + towers.table["std"][HELD] ** 2
    series = study.held_out().series(posterior, count=2000)
    np.testing.assert_allclose(series["posterior_mean"], 1900 + H @ posterior.mean.values)
    for stage, covariance in (("prior", 0.25 * np.eye(8)), ("posterior", posterior.cov().dense())):
        np.testing.assert_allclose(series[f"{stage}_std"], np.sqrt(np.diag(H @ covariance @ H.T) + errors), rtol=0.1)
    assert (series["prior_high"] + series["prior_low"] - 2 * series["prior_mean"]).mean() > 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"validation": {"sites": "CCD"}}, r"In \[validation\].*Did you mean 'CCC'"),
        ({"validation": {"sites": ["AAA", "BBB", "CCC"]}}, "held out for validation: 144"),
        (LAST | {"errors": {"std": "1 ppb", "unknown": {"prior": "flat", "by": "site"}}}, r"obs_std\[CCC\]"),
        ({}, "holds out no observation"),
    ],
)
def test_faults(towers, keys, words):
    with pytest.raises(InputError, match=words):
        towers.study(**keys).held_out()

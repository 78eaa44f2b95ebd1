"""The verdict's words, for fits whose quality is known because they are simulated."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.report.fit import fit
from fipsdask.report.verdict import Level, Remedies, expected_chi2, of_misfit
from fipsdask.study.settings.loading import load
from fipsdask.terminal.summary import show_results
from tests.pipeline.running import execute

TIMES = pd.date_range("2024-07-01", periods=100, freq="h")
ROWS = fd.Space({"y": pd.MultiIndex.from_product([["A", "B", "C"], TIMES], names=["site", "time"])})
STATE = fd.Space({"flux": pd.RangeIndex(8, name="cell")})
H = np.random.default_rng(0).random((300, 8))
REMEDIES = Remedies("larger", "smaller", "wider", "positive")


def problem(truth=None, noise=1.0, forward=H, seed=1, prior_cov=None, obs_cov=None, **units):
    """The prior is 1 ± 0.3 and the stated error is 1."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(1, 0.3, 8) if truth is None else np.full(8, truth)
    observed = fd.Vector(forward @ truth + noise * rng.normal(size=300), ROWS)
    spreads = prior_cov or fd.Independent().with_std(0.3), obs_cov or fd.Independent()
    return fd.Problem(
        fd.Vector(1.0, STATE), spreads[0], observed, spreads[1], fd.Operator(forward, ROWS, STATE), **units
    )


def findings(given):
    posterior = fd.solve(given)
    return list(of_misfit(posterior, fit(posterior, 0), REMEDIES))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Return what the terminal shows, and the page."""
    monkeypatch.setattr("fipsdask.report.canvas.svg", lambda draw: b"")

    def run(given, keys=""):
        given.to_zarr(tmp_path / "problem.zarr", overwrite=True)
        (tmp_path / "run.toml").write_text(f'problem = "problem.zarr"\noutput = "result"\n{keys}')
        job = ingest(prepare(load(tmp_path / "run.toml")))
        show_results(job, execute(job))
        return capsys.readouterr().out.lstrip(), (tmp_path / "result/report.html").read_text("utf-8")

    return run


@pytest.mark.parametrize(
    ("noise", "level", "words", "advice"),
    [
        (1.0, Level.GOOD, "agrees with the stated errors", ""),
        (0.5, Level.DOUBTFUL, "too small", "smaller"),
        (1.5, Level.DOUBTFUL, "too large", "larger"),
        (3.3, Level.BAD, "too large", "larger"),
        (100, Level.BAD, "is observed, and the prior gives", "Check the units"),
    ],
)
def test_the_misfit_is_judged_by_its_size(noise, level, words, advice):
    first = findings(problem(noise=noise))[0]
    assert first.level == level and words in first.text and first.advice.startswith(advice)


def test_errors_that_match_the_misfit_widen_the_intervals_as_is_said():
    given = problem(noise=3.3)
    factor = fd.solve(given).reduced_chi2 ** 0.5
    wider = {"prior_cov": fd.Independent().with_std(0.3 * factor), "obs_cov": fd.Independent().with_std(factor)}
    matched = fd.solve(problem(noise=3.3, **wider))
    assert matched.reduced_chi2 == pytest.approx(1)
    ratio = np.sqrt(matched.variances.values / fd.solve(given).variances.values)
    assert f"{ratio.mean():.1f} times as wide" in findings(given)[0].text


def test_only_the_poor_site_is_named():
    _, sites = findings(problem(noise=np.repeat([1, 2.5, 1], 100)))
    assert "in 1 of the 3 series: B (2." in sites.text


def test_a_prior_that_is_too_narrow_gets_the_blame():
    first = findings(problem(truth=4, forward=10 * H))[0]
    assert "further than its prior allows" in first.text and first.advice.startswith("wider")


def test_flat_elements_take_up_observations():
    expected = stats.chi2.ppf([0.005, 0.995], 292) / 300
    assert expected_chi2(fd.solve(problem(prior_cov=fd.Flat()))) == pytest.approx(expected)


@pytest.mark.slow
def test_right_models_are_seldom_doubted():
    doubted = [any(own.level for own in findings(problem(seed=seed))) for seed in range(60)]
    assert sum(doubted) <= 3


@pytest.mark.parametrize(
    ("given", "title", "words"),
    [
        ({}, "the checks find nothing wrong", "No total lies far from its prior"),
        ({"truth": 2}, "use these results with care", "far outside its prior: it moved from 8.00 to 15."),
        ({"truth": -0.2, "forward": 10 * H}, "use these results with care", "opposite sign to its prior: -1.6"),
        ({"forward": H / 200}, "use these results with care", "hardly constrain the total"),
        ({"forward": H / 1e6}, "do not trust these results", "next to nothing"),
        ({"noise": 3.3}, "do not trust these results", "too large for the stated errors"),
    ],
)
def test_the_terminal_and_the_page_open_with_the_verdict(run, given, title, words):
    shown, page = run(problem(**given))
    assert shown.startswith(f"Verdict: {title}\n") and words in shown
    assert page.index(title) < page.index(words) < page.index("<main>")


def test_stored_units_label_results_and_the_run_file_overrides_them(run, tmp_path):
    small = problem(noise=1e-9, forward=1e-9 * H, obs_cov=fd.Independent().with_std(1e-9), state_units="kg/s")
    shown, page = run(small, '[units]\nobservations = "mol/mol"')
    assert "total (kg/s)" in shown and "Errors (mol/mol)" in page
    assert "e-10<" in page and ">0.000<" not in page
    assert fd.open_posterior(tmp_path / "result/posterior.zarr").problem.state_units == {"flux": "kg/s"}
    assert "total (t/yr)" in run(small, '[units]\nstate = {flux = "t/yr"}')[0]
    with pytest.raises(fd.InputError, match="no block 'flx'"):
        run(small, '[units]\nstate = {flx = "t/yr"}')


def test_the_background_has_its_own_degrees_of_freedom(run):
    state = fd.Space({"flux": pd.RangeIndex(5, name="cell"), "offset": pd.RangeIndex(3, name="edge")})
    unit, observed = fd.Independent(), fd.Vector(H.sum(axis=1), ROWS)
    shown, _ = run(fd.Problem(fd.Vector(1.0, state), unit, observed, unit, fd.Operator(H, ROWS, state)))
    kernel = np.linalg.solve(H.T @ H + np.eye(8), H.T @ H)
    assert f"DOFS of the fluxes: {np.trace(kernel[:5, :5]):.2f} of 5" in shown


def test_the_report_names_the_site_that_a_total_rests_on(run):
    forward = H * np.repeat([0.1, 1, 0.1], 100)[:, None]
    others = np.delete(forward, slice(100, 200), axis=0)
    now, without = (np.linalg.inv(own.T @ own + np.eye(8) / 0.09).sum() ** 0.5 for own in (forward, others))
    _, page = run(problem(forward=forward), '[worth]\nby = "site"')
    assert f"rests most on B: without it, the std would rise by {without / now - 1:.0%}" in page


def test_an_append_keeps_the_units(tmp_path):
    problem(obs_units="ppb").to_zarr(store := tmp_path / "problem.zarr")
    later = fd.Space({"y": pd.MultiIndex.from_product([["D"], TIMES[:1]], names=["site", "time"])})
    fd.append(store, fd.Vector(1.0, later), fd.Independent(), fd.Operator(H[:1], later, STATE))
    assert fd.open_problem(store).obs_units == {"y": "ppb"}


def test_figures_are_saved_at_their_width_and_removed_when_no_longer_wanted(run, tmp_path):
    from matplotlib.image import imread

    run(problem(), '[figures]\nformat = ["png", "pdf"]\nwidth = "10.16 cm"\ndpi = 50')
    assert imread(tmp_path / "result/figure-series.png").shape[1] == 200
    assert (tmp_path / "result/figure-totals-total.pdf").read_bytes().startswith(b"%PDF")
    run(problem())
    assert not list(tmp_path.glob("result/figure-*"))

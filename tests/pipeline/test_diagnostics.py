import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fipsdask as fd


def test_flat_blocks_and_unknowns(run, table, vague, capsys):
    run("", vague)
    post = fd.solve(vague)
    assert list(table("total").prior_std) == [pytest.approx(np.sqrt(6)), np.inf]
    expected = post.unknowns.join(post.best_evidence).reset_index()
    pd.testing.assert_frame_equal(table("unknowns"), expected)
    shown = capsys.readouterr().out
    assert re.search(r"bias.* flat ", shown)
    assert re.search(rf"sigma +{expected['mean'][0]:.2f} ± .* {expected.best_evidence[0]:.2f}", shown)


@pytest.mark.slow
def test_sampled_unknowns_come_with_their_diagnostics(run, table, by_site):
    run("derived.noisiest.maximum = 'sigma'\ndraws.count = 100", by_site)
    found = table("unknowns")
    assert sorted(found.unknown) == ["sigma[@R]", "sigma[P]", "sigma[Q]"]
    assert (found.r_hat < 1.02).all() and (found.effective_size > 100).all()
    assert table("noisiest")["mean"][0] > found["mean"].max()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[aggregates.Unknowns]", "Both [aggregates.Unknowns] and the problem's Unknowns"),
        ("[aggregates.sigma]\n[derived.d]\nshare = 'sigma'", "names both a table and an Unknown"),
        ("[calibration]", "'bias'"),
        ("[checks]\nagainst = 'prior'", "'bias'"),
    ],
)
def test_what_a_vague_problem_refuses_before_the_run(job, vague, text, message):
    with pytest.raises(fd.InputError, match=re.escape(message)):
        job(text, vague)


def test_a_run_that_does_not_converge_publishes_nothing(run, tmp_path):
    with pytest.raises(fd.SolveError, match="after 1 iterations, above 1e-14"):
        run("method = 'iterative'\ntolerance = 1e-14\nmax_iterations = 1")
    assert [path.name for path in (tmp_path / "result").glob("[!.]*")] == []


def test_estimates_are_shown_with_their_errors(run, capsys):
    space, rng = fd.Space({"x": pd.RangeIndex(300)}), np.random.default_rng(0)
    forward, unit = fd.Operator(rng.normal(size=(300, 300)) / 30, space, space), fd.Independent()
    large = fd.Problem(fd.Vector(0, space), unit, fd.Vector(1, space), unit, forward)
    run("method = 'iterative'", large)
    shown, exact = re.findall(r"(\S+) ± (\S+) \(Monte Carlo error\)", capsys.readouterr().out), fd.solve(large)
    for (value, error), expected in zip(shown, (exact.dofs, exact.log_evidence), strict=True):
        assert float(value) == pytest.approx(expected, abs=4 * float(error))


def test_gamma_sweep_and_cross_validation(run, table, problem, tmp_path, capsys):
    (tmp_path / "t.csv").write_text("site,network\nP,[red]old\nQ,[red]old\n@R,=new\n")
    run("gamma = 2\ngamma_sweep = [0.5, 2]\ncross_validation = { table = 't.csv', by = 'network' }")
    post = fd.solve(problem, gamma=2)
    pd.testing.assert_frame_equal(table("gamma_sweep"), post.gamma_sweep([0.5, 2]).reset_index())
    found = table("cross_validation")
    assert (list(found.network), list(found["count"])) == (["'=new", "[red]old"], [3, 6])
    assert found.log_density[0] == pytest.approx(post.cross_validate("site").log_density["y", "@R"])
    shown = capsys.readouterr().out
    assert "[red]old" in shown
    assert f"Log evidence: {post.log_evidence:.2f}\n" in shown


def test_prediction_with_and_without_noise(run, table, problem):
    run("[prediction]\n[draws]\ncount = 4000\nquantiles = 0.9")
    found, post = table("prediction"), fd.solve(problem)
    assert list(found.observed) == pytest.approx(problem.obs.values)
    variances = post.cov(problem.forward).dense().diagonal()
    for kind, std in (("fitted", np.sqrt(variances)), ("predicted", np.sqrt(variances + 1))):
        assert list(found[f"{kind}_std"]) == pytest.approx(std, rel=0.05)
        assert list(found[f"{kind}_q0.9"]) == pytest.approx(stats.norm.ppf(0.9, post.modeled_obs.values, std), abs=0.12)
    run("prediction.noise = false\ndraws.quantiles = 0.5")
    assert " ".join(table("prediction")) == "block site time observed fitted_mean fitted_std fitted_q0.5"


def test_checks(run, table, problem):
    run("checks = { statistics = ['max', 'Mean'], against = ['posterior', 'prior'] }\ndraws.count = 200")
    found = table("checks").set_index(["against", "statistic"])
    assert len(found) == 4
    assert found.observed["prior", "max"] == pytest.approx(problem.obs.values.max())
    width = found.upper - found.lower
    assert width["prior", "mean"] > 1.5 * width["posterior", "mean"]
    assert 0.2 < found.tail_probability["posterior", "mean"] < 0.8


def test_calibration(run, table):
    run(
        "aggregates = { a.by = 'cell', b = {}, c = {} }\n"
        "calibration = { aggregates = ['a', 'b'], runs = 400, levels = 0.8 }"
    )
    found = table("calibration")
    assert list(found.table) == ["a", "a", "b", "b"]
    assert list(found.cell[:2]) == ["'=1+1", "a"]
    assert list(found["coverage_0.8"]) == pytest.approx([0.8] * 4, abs=0.06)


def test_calibration_covers_the_unknowns(run, table, uncertain):
    run("calibration.runs = 2", uncertain)
    found = table("calibration").fillna("")
    assert list(zip(found.table, found.block, found.unknown, strict=True)) == [
        ("total", "flux", ""),
        ("total", "bias", ""),
        ("unknowns", "", "sigma"),
    ]
    assert found["coverage_0.95"].isin([0, 0.5, 1]).all()

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.report import canvas, fit, inference

GRID = pd.MultiIndex.from_product([[0, 1], [52.0, 51.0], [1.0, 2.0, 3.0]], names=["step", "lat", "lon"])
STATE, ROWS = fd.Space({"flux": GRID}), fd.Space({"<b>y</b>": pd.RangeIndex(30, name="$x^$")})
H = np.random.default_rng(0).random((30, 12))
COV = np.linalg.inv(np.eye(12) + 4 * H.T @ H)


def solved(observed):
    unit, forward = fd.Independent(), fd.Operator(H, ROWS, STATE)
    problem = fd.Problem(fd.Vector(np.arange(12), STATE), unit, fd.Vector(observed, ROWS), unit, forward, 100)
    return fd.solve(problem, gamma=4)


@pytest.fixture(scope="module")
def posterior():
    return solved(100 + H @ np.arange(1, 13))


def test_a_thinned_fit_has_the_offset_and_gamma(posterior, monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS", 10)
    found = fit.fit(posterior, 0)
    rows = H[found.space["<b>y</b>"]]
    assert len(rows) == 10
    assert found.table.posterior.values == pytest.approx(100 + rows @ posterior.mean.values)
    assert found.table.predictive_std.values == pytest.approx(np.sqrt(np.diag(rows @ COV @ rows.T) + 0.25), rel=0.2)


def test_maps_average_over_steps_with_north_up(posterior):
    prior, _, _, reduction = (axes.images[0].get_array().data for axes in fd.figures.maps(posterior).axes[:4])
    assert prior.tolist() == [[6, 7, 8], [3, 4, 5]]
    assert reduction == pytest.approx(100 * (1 - np.sqrt(np.diag(COV).reshape(2, 2, 3).mean(0)))[::-1])


def test_a_regression_is_drawn_along_its_level(posterior):
    assert b">$x^$<" in canvas.svg(lambda: fd.figures.series(posterior))


def test_no_observations():
    empty = solved(np.nan)
    assert set(fd.to_arviz(empty, count=5).children) == {"posterior", "prior"}
    with pytest.raises(fd.InputError, match="no observations"):
        fd.figures.residuals(empty)


def test_draws_say_what_they_leave_out(posterior, monkeypatch):
    monkeypatch.setattr(inference, "MOST_VALUES", 100)
    tree = fd.to_arviz(posterior, {"total": fd.aggregate.sum(STATE)}, 20, seed=1)
    assert tree.attrs["left_out"] == "'flux', with 12 rows"
    assert tree["posterior/total"].values.ravel() == pytest.approx(posterior.draws(20, 1).data.sum(1).compute())


def test_notebook_reprs_escape_text(posterior):
    problem = posterior.problem
    for one in (ROWS, problem.obs, problem.forward, problem, posterior, posterior.draws(2).predict()):
        assert "&lt;b&gt;y" in one._repr_html_()
        assert "<b>" not in one._repr_html_()
    assert "peak memory" in posterior.plan._repr_html_()

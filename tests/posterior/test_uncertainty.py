"""The table of stds, and its rules for zero and negative variances."""

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from tests.cases import assert_close, labelled, line, small
from tests.reference import Dense


def rows_of(weights, post):
    return fd.Operator(np.array(weights, float), line("w", len(weights)), post.space)


def test_totals_and_their_difference_have_the_figures_that_fips_documents():
    cols = fd.Space({"flux": pd.MultiIndex.from_product([[1, 2], ["a", "b"]], names=["month", "cell"])})
    rows, H = line("ch4", 6), np.random.default_rng(0).random((6, 4))
    unit = fd.Independent()
    post = fd.solve(
        fd.Problem(fd.Vector(1, cols), unit.with_std(0.5), fd.Vector(0, rows), unit, fd.Operator(H, rows, cols))
    )
    totals = fd.aggregate.sum(cols, "month")
    assert post.uncertainty(totals).round(3).to_dict("split") == {
        "index": [("flux", 1), ("flux", 2)],
        "columns": ["prior_std", "posterior_std", "reduction"],
        "data": [[0.707, 0.528, 0.253], [0.707, 0.586, 0.171]],
    }
    difference = fd.Operator([[-1, 1]], line("difference", 1), totals.rows) @ totals
    assert post.uncertainty(difference).round(3).to_numpy().tolist() == [[1.0, 0.921, 0.079]]


def test_by_default_each_element_has_a_row():
    arrays = small()
    post = fd.solve(labelled(arrays))
    before, after = np.sqrt(np.diag(arrays["B"])), np.sqrt(np.diag(Dense(**arrays).cov))
    assert post.uncertainty().index.equals(post.space.index)
    assert_close(post.uncertainty(), np.column_stack([before, after, 1 - after / before]))


def test_a_zero_prior_std_has_no_reduction(caplog):
    post = fd.solve(labelled(small(), prior_cov=fd.Constant().with_std([0, 0.1, 0.2, 0.3, 1e-9])))
    table = post.uncertainty(rows_of([[1, 0, 0, 0, 0], [0, 1, 1, -1, 0], [0] * 5, [0, 0, 0, 0, 1]], post))
    assert_close(table[:3], [[0, 0, np.nan]] * 3)
    assert 0 < table.reduction.iloc[3] < 1
    assert list(post.uncertainty().reduction.isna()) == [True, False, False, False, False]
    assert not caplog.text


def test_a_negative_prior_variance_is_nan_with_a_warning(caplog):
    arrays = small(1, 2) | {"B": np.array([[1.0, 2], [2, 1]]), "H": np.ones((1, 2))}
    post = fd.solve(labelled(arrays))
    table = post.uncertainty(rows_of([[1, 1], [1, -1]], post))
    assert table.isna().to_numpy().tolist() == [[False] * 3, [True] * 3]
    assert "prior variance is negative for 1 row: ('w', 1)" in caplog.text


@pytest.mark.parametrize("prior_variance", [1, 1e12])
def test_a_negative_posterior_variance_is_nan_however_wide_the_prior(caplog, prior_variance):
    R = np.array([[1.0, 1.5], [1.5, 1]])
    post = fd.solve(labelled(small(2, 1) | {"B": [[prior_variance]], "R": R, "H": np.array([[1.0], [-1]])}))
    for W in (None, rows_of([[1]], post)):
        assert_close(post.uncertainty(W), [[prior_variance**0.5, np.nan, np.nan]])
    assert "posterior variance is negative" in caplog.text


@pytest.mark.parametrize("member", ["uncertainty", "cov", "averaging_kernel"])
def test_w_must_be_a_finite_operator_on_the_state(member):
    post = fd.solve(labelled(small()))
    with pytest.raises(TypeError, match="W must be an Operator, not ndarray"):
        getattr(post, member)(np.ones((1, 5)))
    for size in (4, 6):
        with pytest.raises(ValueError, match=rf"columns of W.*\('flux', {max(size, 5) - 1}\)"):
            getattr(post, member)(fd.aggregate.sum(line("flux", size)))
    with pytest.raises(ValueError, match=r"W holds nan at the row \('w', 0\), column \('flux', 1\)"):
        getattr(post, member)(rows_of([[0, np.nan, 0, 0, 0]], post))

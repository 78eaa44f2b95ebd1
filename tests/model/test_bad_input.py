"""Each bad input gets an error that names the input and the place."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import fipsdask as fd
from tests.cases import assert_solves, blocks_of, labelled, line, small

ROWS, COLS, ARRAYS, UNIT = line("obs", 12), line("flux", 5), small(), fd.Independent()
PLACES = fd.Space({"flux": pd.MultiIndex.from_product([[0.0, 95.0], [1.0, 2.0], ["a"]], names=["lat", "lon", "kind"])})


def ones(size, value, at=3):
    return np.where(np.arange(size) == at, value, 1.0)


def problem(**changes):
    return labelled(ARRAYS, **changes)


def forward(rows=ROWS, cols=COLS):
    return problem(forward=fd.Operator(np.ones((len(rows), len(cols))), rows, cols))


BAD = {
    r"'flux' has 1 repeated label: \('flux', 2\)": lambda: fd.Space({"flux": [1, 2, 2]}),
    r"1 repeated label: \('b', 1, 'a'\)": lambda: fd.Space({"b": pd.MultiIndex.from_tuples([(1, "a"), (1, "a")])}),
    r"missing value: \('flux', nan\)": lambda: fd.Space({"flux": [1.0, np.nan]}),
    "none may be 'block'": lambda: fd.Space({"flux": pd.Index([1], name="block")}),
    "only level is 'block'": lambda: fd.Vector.from_series(pd.Series(1.0, pd.Index(["a"], name="block"))),
    "Name the block": lambda: fd.Vector.from_series(pd.Series([1.0])),
    r"no coordinate for \['x'\]": lambda: fd.Vector.from_xarray(xr.DataArray([1.0], dims="x"), "flux"),
    r"vector has shape \(5, 1\)": lambda: fd.Vector(np.ones((5, 1)), COLS),
    "real numbers: their type is complex": lambda: fd.Vector(np.ones(5) * 1j, COLS),
    "real numbers: their type is datetime": lambda: fd.Vector(pd.date_range("2020", periods=5).to_numpy(), COLS),
    "std must be real numbers: got None": lambda: UNIT.with_std(None),
    r"shape \(5, 12\).*Transpose": lambda: fd.Operator(np.ones((5, 12)), ROWS, COLS),
    "two dimensions": lambda: fd.Operator(np.ones(5), ROWS, COLS),
    r"columns of the forward operator but not in the prior: \('flux', 5\)": lambda: forward(cols=line("flux", 6)),
    r"observations but not in the rows of the forward operator: \('obs', 11\)": lambda: forward(line("obs", 11)),
    r"not in the prior: \('co2', 0\)": lambda: forward(cols=line("co2", 5)),
    r"forward operator are \['label'\] but those of the prior": lambda: forward(cols=fd.Space({"flux": range(5)})),
    r"prior must be finite, but is nan at \('flux', 3\)": lambda: problem(prior=fd.Vector(ones(5, np.nan), COLS)),
    r"observation must be .* inf at \('obs', 3\)": lambda: problem(obs=fd.Vector(ones(12, np.inf), ROWS)),
    r"offset must be finite, but is nan at \('obs', 3\)": lambda: problem(offset=ones(12, np.nan)),
    r"offset has shape \(11,\)": lambda: problem(offset=np.ones(11)),
    r"observation error must be above zero.* at \('obs', 3\)": lambda: problem(obs_cov=UNIT.with_std(ones(12, 0))),
    r"observation error must .* -2.0 at \('obs', 3\)": lambda: problem(obs_cov=UNIT.with_std(ones(12, -2))),
    r"prior covariance must .* nan at \('flux', 3\)": lambda: problem(prior_cov=UNIT.with_std(ones(5, np.nan))),
    r"prior covariance must be below .* at \('flux', 3\)": lambda: problem(prior_cov=UNIT.with_std(ones(5, 1e200))),
    r"std of the prior covariance has shape \(4,\)": lambda: problem(prior_cov=UNIT.with_std(np.ones(4))),
    r"blocks \['bias'\] in the prior covariance": lambda: problem(prior_cov={"bias": UNIT}),
    "In the observation error: There is no level 'time'": lambda: problem(obs_cov=fd.Exponential("time", "1D")),
    "'k' holds numbers, so the scale must be a number": lambda: problem(prior_cov=fd.Gaussian("k", "1D")),
    r"singular: the error of \('obs', 1\)": lambda: fd.solve(problem(obs_cov=fd.Constant())),
    r"covariance matrix: .*shape \(4, 4\)": lambda: fd.Covariance(np.eye(4), COLS),
    r"not symmetric: between \('flux', 0\) and \('flux', 1\)": lambda: fd.Covariance(np.tri(5), COLS),
    r"covariance matrix holds inf at the row \('flux', 3\)": lambda: fd.Covariance(np.diag(ones(5, np.inf)), COLS),
    "scale must be .* not -1": lambda: fd.Exponential("k", -1),
    "scale must be .* not '30'": lambda: fd.Exponential("k", "30"),
    "Name the levels": lambda: fd.Exponential([], 1),
    "nu must be above 0": lambda: fd.Matern("k", 1, nu=0),
    "metric must be one of": lambda: fd.Exponential("k", 1, metric="sphere"),
    "State how to measure distance": lambda: fd.Exponential(["lat", "lon"], 100).build(PLACES),
    "'lat' goes beyond 90": lambda: fd.Exponential(["lat", "lon"], 100, metric="chord").build(PLACES),
    "numbers or times, but the level 'kind'": lambda: fd.Exponential("kind", 1).build(PLACES),
    "needs finite labels": lambda: fd.Exponential("label", 1).build(fd.Space({"b": [0, np.inf]})),
    r"covers the levels \['lat', 'lon'\]": lambda: fd.Kronecker(fd.Independent("kind")).build(PLACES),
    "gamma .* not 0": lambda: fd.solve(problem(), gamma=0),
}
WRONG_TYPES = {
    "prior must be of type Vector, not ndarray": lambda: problem(prior=np.ones(5)),
    "forward must be of type Operator": lambda: problem(forward=ARRAYS["H"]),
    "obs_cov must be a covariance, not ndarray": lambda: problem(obs_cov=np.eye(12)),
    "Covariance's labels must be a Space": lambda: fd.Covariance(np.eye(5), COLS.index),
    "takes a pandas Series, not DataFrame": lambda: fd.Vector.from_series(pd.DataFrame({"a": [1]})),
    "takes a DataArray, not Dataset": lambda: fd.Vector.from_xarray(xr.Dataset()),
    "coordinates would be ignored": lambda: fd.Operator(xr.DataArray(ARRAYS["H"]), ROWS, COLS),
    "Kronecker takes correlation models": lambda: fd.Kronecker(UNIT.with_std(2)),
    "Cannot group by int": lambda: fd.Constant(within=3),
}


@pytest.mark.parametrize("message", BAD | WRONG_TYPES)
def test_the_error_says_what_and_where(message):
    with pytest.raises(fd.InputError if message in BAD else TypeError, match=message):
        (BAD | WRONG_TYPES)[message]()


@pytest.mark.parametrize("form", [np.asarray, np.ma.masked_invalid, sparse.csr_array, lambda H: da.from_array(H, 4)])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_hole_in_the_forward_operator_is_named_by_its_labels(tmp_path, form, value):
    H = ARRAYS["H"].copy()
    H[7, 1] = value
    backwards = fd.Space({"obs": ROWS["obs"][::-1]}), fd.Space({"flux": COLS["flux"][::-1]})
    holed = fd.Operator(form(H[::-1, ::-1]), *backwards)
    for use in (fd.solve, lambda p: p.to_zarr(tmp_path / "p")):
        with blocks_of(200), pytest.raises(fd.InputError, match=r"forward .* row \('obs', 7\), column \('flux', 1\)"):
            use(problem(forward=holed, obs=fd.Vector(ones(12, np.nan), ROWS)))
    assert not (tmp_path / "p").exists()


def test_nothing_about_a_left_out_observation_needs_to_be_finite():
    hole = ones(12, np.nan)
    arrays = ARRAYS | {"y": ARRAYS["y"] * hole, "H": ARRAYS["H"] * hole[:, None], "offset": hole, "R": np.eye(12)}
    holed = labelled(arrays, obs_cov=UNIT.with_std(hole))
    assert list(holed.left_out.index) == [("obs", 3)]
    assert "1 observation left out" in repr(holed)
    assert_solves(fd.solve(holed), arrays)

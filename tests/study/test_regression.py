"""The [regression] section, against least squares."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.study.assembled.regression import build
from fipsdask.study.settings.assembled import Regression

PIPELINES = Path(__file__).parents[2] / "pipelines"
TABLE = pd.read_csv(PIPELINES / "chambers.csv")
KEYS = {"table": "chambers.csv", "response": "flux", "predictors": ["temperature", "water_level"]}
X, Y = np.insert(TABLE.dropna()[KEYS["predictors"]].to_numpy(), 0, 1, axis=1), TABLE.dropna().flux.to_numpy()
FIT, (SQUARES,), *_ = np.linalg.lstsq(X, Y)


def built(folder=PIPELINES, **keys):
    return build(Regression.model_validate(KEYS | keys, context={"folder": folder}))


def test_the_example_gives_least_squares():
    found = built(**tomllib.loads((PIPELINES / "regression.toml").read_text("utf-8"))["regression"])
    mean = fd.solve(found.problem).mean["coefficient"]
    np.testing.assert_allclose(mean[["intercept", "temperature", "water_level"]], FIT)
    assert found.left_out == {("rows", "no value in 'water_level'"): 1}


def test_a_flat_noise_std_gives_students_variances():
    variances = SQUARES / (len(Y) - 3 - 3) * np.diag(np.linalg.inv(X.T @ X))
    np.testing.assert_allclose(fd.solve(built().problem).variances.values, variances, rtol=1e-4)


def test_a_prior_std_gives_ridge_regression():
    problem = built(intercept=False, prior_std=0.1, noise_std=6).problem
    expected = np.linalg.lstsq(np.vstack([X[:, 1:] / 6, np.eye(2) / 0.1]), np.append(Y / 6, [0, 0]))[0]
    np.testing.assert_allclose(fd.solve(problem).mean.values, expected)


def test_a_noise_std_for_each_group():
    problem = built(noise_std_factor={"prior": "flat", "by": "chamber"}).problem
    assert list(problem.parameters.labels) == ["noise_std[bog]", "noise_std[fen]", "noise_std[marsh]"]


def test_a_spreadsheet_with_gaps_in_other_columns(tmp_path):
    text = TABLE.assign(remark=None).rename(columns=str.title).to_csv(sep=";", decimal=",", na_rep="NA", index=False)
    (tmp_path / "chambers.csv").write_text(f"Chambers\n\n{text}", "utf-8-sig")
    np.testing.assert_allclose(fd.solve(built(tmp_path, noise_std=1).problem).mean.values, FIT)


def test_a_row_of_totals_is_no_observation(tmp_path):
    pd.concat([TABLE, TABLE.sum().to_frame().T.assign(chamber="Total")]).to_csv(tmp_path / "chambers.csv")
    with pytest.raises(fd.InputError, match=r"line 38: .* totals of the rows above"):
        built(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"predictors": "temprature"}, "Did you mean 'temperature'"),
        ({"predictors": "chamber"}, "line 2: 'fen' in column 'chamber' is not a number"),
        ({"predictors": "Flux"}, "name a column twice"),
    ],
)
def test_wrong_columns(keys, message):
    with pytest.raises(fd.InputError, match=message):
        built(**keys)

"""Unknown correlation lengths and timescales, as a run file gives them."""

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.study import Errors, Sector
from tests.pipeline.changes import RUNS, write_files
from tests.pipeline.test_every_key import opened, settings_of

FACTOR = {"prior": "uniform", "loc": 0.5, "scale": 2}
STATED = {"sectors.NAME.length": "50000 m", "sectors.NAME.timescale": "3D", "errors.timescale": "12h"}
UNKNOWN = dict.fromkeys(
    ["sectors.NAME.unknown_length", "sectors.NAME.unknown_timescale", "errors.unknown_timescale"], FACTOR
)
RUN = RUNS["footprints"] | {"state.step": "2D"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


def problem_of(folder, keys, output):
    output.mkdir()
    return opened(settings_of(folder, RUN | keys), output).store(output / "problem.zarr").problem


@pytest.mark.slow
def test_each_is_the_stated_scale_times_its_factor_in_the_unit_of_its_name(folder, tmp_path):
    problem = problem_of(folder, STATED | UNKNOWN, tmp_path / "unknown")
    assert list(problem.parameters.labels) == ["NAME_length_km", "NAME_timescale_days", "obs_timescale_days"]
    np.testing.assert_allclose(problem.parameters.bounds, np.outer([0.5, 2.5], [50, 3, 0.5]))
    fixed = problem_of(folder, dict(zip(STATED, ["80km", "2D", "1D"], strict=True)), tmp_path / "fixed")
    given = problem.at(np.array([80.0, 2, 1]))
    np.testing.assert_allclose(given.prior_cov.dense(), fixed.prior_cov.dense())
    np.testing.assert_allclose(given.obs_cov.dense(), fixed.obs_cov.dense())


@pytest.mark.slow
def test_a_run_lists_them_in_its_table_and_its_report(folder):
    keys = RUN | STATED | {"sectors.NAME.unknown_length": FACTOR}
    with fd.Run(fd.Study(settings_of(folder, keys), folder)) as run:
        run.publish()
    table = pd.read_csv(folder / "result" / "unknowns.csv", index_col="unknown")
    assert 25 < table.loc["NAME_length_km", "q0.025"] < table.loc["NAME_length_km", "q0.975"] < 125
    assert "NAME_length_km" in (folder / "result" / "report.html").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"unknown_length": FACTOR}, "needs a 'length' to multiply"),
        ({"length": "9km", "unknown_length": {"prior": "Flat"}}, "cannot be flat"),
        ({"length": "9km", "unknown_length": FACTOR | {"by": "time"}}, "is one number"),
        ({"timescale": "9D", "unknown_timescale": FACTOR, "lower": 0}, "has bounds"),
    ],
)
def test_what_cannot_be_inferred_is_refused(keys, message):
    with pytest.raises(fd.InputError, match=message):
        Sector(files="farms.nc", std="50%", **keys)


def test_errors_need_the_timescale_that_the_factor_multiplies():
    with pytest.raises(fd.InputError, match="needs a 'timescale' to multiply"):
        Errors(std="5 ppb", unknown_timescale=FACTOR)

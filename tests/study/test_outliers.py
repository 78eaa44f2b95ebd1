"""Student-t errors from a run file's keys to its tables."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from fipsdask.terminal.summary import show_results
from tests.pipeline.running import execute

RUN = """
output = "result"
effective_size = 200
draws.count = 100
cross_validation.by = "day"
checks.statistics = ["max"]
aggregates.total = {}

[matrices]
file = "problem.nc"
forward = "H"
obs = "y"
obs_std = 0.5
prior = 1
prior_std = 1
obs_labels = ["site", "day"]
student_df = 4
"""


@pytest.mark.slow
@pytest.mark.parametrize("plume", [0, 30])
def test_a_run_lists_what_it_weighed_down(tmp_path, capsys, plume):
    rng = np.random.default_rng(0)
    H, labels = rng.random((90, 2)), {"site": ("obs", np.repeat(list("ABC"), 30)), "day": ("obs", np.arange(90) % 30)}
    y = H.sum(axis=1) + rng.normal(0, 0.5, 90) + plume * np.isin(np.arange(90), [41, 42])
    xr.Dataset({"H": (("obs", "cell"), H), "y": ("obs", y), **labels}).to_netcdf(tmp_path / "problem.nc")
    (tmp_path / "run.toml").write_text(RUN, "utf-8")
    job = ingest(prepare(load(tmp_path / "run.toml")))
    show_results(job, execute(job))
    table, scores = (pd.read_csv(tmp_path / f"result/{name}.csv") for name in ("outliers", "cross_validation"))
    assert sorted(zip(table.site, table.day, strict=True)) == ([("B", 11), ("B", 12)] if plume else [])
    assert table.scales_off.tolist() == pytest.approx([60] * len(table), abs=5)
    assert scores.day[scores.log_density < -15].tolist() == ([11, 12] if plume else [])
    shown, page = " ".join(capsys.readouterr().out.split()), (tmp_path / "result/report.html").read_text("utf-8")
    for text in (f"weighed down {len(table)} of the 90 observations", "observations whose weight is below 0.25"):
        assert text in shown and text in page


def test_the_errors_of_towers_become_scales(towers):
    plain, robust = (towers.study(errors={"std": "4 ppb", **keys}).problem() for keys in ({}, {"student_df": 3}))
    assert (robust.obs_cov.df == 3).all()
    assert np.array_equal(robust.obs_cov.variances.values, plain.obs_cov.variances.values)


@pytest.mark.parametrize(
    ("keys", "text"), [({"student_df": 0.5}, "student_df"), ({"student_df": 4, "timescale": "6h"}, "are independent")]
)
def test_keys_that_cannot_hold_are_refused(towers, keys, text):
    with pytest.raises(fd.InputError, match=text):
        towers.study(errors={"std": "4 ppb", **keys})

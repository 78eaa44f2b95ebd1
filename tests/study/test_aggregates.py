"""[aggregates] cover the period, as totals do, and not the earlier steps that footprints see."""

import numpy as np
import pandas as pd
import pytest

from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.towers import Campaign, gridded

DAILY = 'step = "1D"\nstart = 2024-01-31\nend = 2024-02-02T06:00:00'
ONE_ELEMENT = 'std = "50%"\ncoarsen = 10'


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """Its inventory is constant, so that a total over its prior is the mean scale factor."""
    campaign = Campaign(tmp_path_factory.mktemp("campaign")).write()
    campaign.save(gridded("flux", np.full((4, 6), 1e-8), "mol/m2/s"), "farms.nc")
    return campaign


def job_of(campaign, aggregate, state=DAILY, **keys):
    file = campaign.run_file(f"[aggregates.a]\n{aggregate}", state=state, sector=ONE_ELEMENT, **keys)
    return ingest(prepare(load(file)))


def dense(W):
    return W.matrix.whole().dense()


@pytest.mark.parametrize("frequency", [None, "MS", "2MS", "YS", "1D", "7D", "5h"])
@pytest.mark.parametrize("state", [DAILY, 'step = "1 month"', 'step = "7D"', 'step = "1h"', ""])
def test_a_mean_scale_factor_is_the_total_over_its_prior(campaign, state, frequency):
    each = f'frequency = "{frequency}"\n' if frequency else ""
    job = job_of(campaign, f'statistic = "mean"\n{each}[totals.t]\n{each}', state)
    totals = dense(job.aggregates["t"])
    assert dense(job.aggregates["a"]) == pytest.approx(totals / totals.sum(axis=1, keepdims=True))
    if frequency:
        assert list(job.aggregates["a"].rows["farms"]) == list(job.aggregates["t"].rows["emissions"].unique("time"))


def test_a_sum_has_each_step_of_the_period_once_and_whole(campaign):
    job = job_of(campaign, "")
    assert list(job.problem.prior.space["farms"].unique("time").day) == [30, 31, 1, 2]
    assert dense(job.aggregates["a"]).tolist() == [[0, 1, 1, 1]]
    assert "The table a sums whole steps, also those that lie only partly in the period." in job.built.notes
    assert dense(job_of(campaign, 'by = "time"').aggregates["a"]).tolist() == np.eye(4)[1:].tolist()
    W = job_of(campaign, 'frequency = "ME"').aggregates["a"]
    assert dense(W).tolist() == [[0, 1, 0, 0], [0, 0, 1, 1]]
    assert list(W.rows["farms"]) == list(pd.to_datetime(["2024-01-31", "2024-02-29"]))


def test_a_step_that_begins_before_the_period_gives_no_earlier_row(campaign):
    W = job_of(campaign, 'frequency = "MS"', 'step = "1 year"\nstart = 2024-02-01').aggregates["a"]
    assert list(W.rows["farms"]) == [pd.Timestamp("2024-02-01")]


def test_offsets_are_weighed_on_their_own_steps(campaign):
    background = 'value = "1.9 ppm"\n[background.offsets]\nstep = "1 month"\nby_site = false'
    W = job_of(campaign, 'statistic = "mean"', background=background).aggregates["a"]
    assert dense(W) == pytest.approx(np.array([[0, 24, 24, 6, 0, 0], [0, 0, 0, 0, 24, 30]]) / 54)


def test_offsets_have_the_units_of_the_observations(campaign):
    background = 'value = "1.9 ppm"\n[background.offsets]\nstep = "1 month"\nby_site = false'
    job = job_of(campaign, 'blocks = "offset"', background=background)
    assert job.units["a"] == job.built.obs_units != ""


@pytest.mark.parametrize("earlier", ["", "farms,2024-01-30,9\n"])
def test_a_table_of_weights_need_not_list_the_earlier_steps(campaign, earlier):
    rows = "farms,2024-01-31,1\nfarms,2024-02-01,2\nfarms,2024-02-02,4\n"
    (campaign.folder / "w.txt").write_text(f"block,time,w\n{earlier}{rows}")
    W = job_of(campaign, 'table = "w.txt"\nweights = "w"\nstatistic = "mean"\nfrequency = "YS"').aggregates["a"]
    assert dense(W) == pytest.approx(np.array([[0, 24, 48, 24]]) / 96)

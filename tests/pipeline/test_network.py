"""A run's worth, candidates, kernels, groups of countries and sums, against runs with those observations."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.countries import identify
from fipsdask.errors import InputError
from fipsdask.pipeline import stages
from fipsdask.pipeline.job import prepare
from fipsdask.study.settings.loading import load
from tests.towers import Campaign

UK = "UNITED KINGDOM OF GREAT BRITAIN AND NORTHERN IRELAND"


@pytest.fixture
def campaign(tmp_path):
    campaign = Campaign(tmp_path).write()
    mask = xr.load_dataset(tmp_path / "mask.nc").drop_vars("name")
    mask.assign(name=("ncountries", ["OCEAN", UK, "IRELAND"])).to_netcdf(tmp_path / "mask.nc")
    return campaign


def run(path):
    job = stages.ingest(prepare(load(path)))
    stages.publish(job, stages.solve(job))
    return lambda name: pd.read_csv(path.parent / "result" / f"{name}.csv")


def stds(path):
    study = fd.Study.from_file(path)
    return fd.solve(study.problem()).uncertainty(study.weights("nations"))["posterior_std"].to_numpy()


@pytest.mark.parametrize(
    "keys",
    [
        {"background": 'value = "1.9 ppm"\noffsets = { std = "5 ppb", step = "1D", timescale = "2D" }'},
        {"background": "offsets = {}", "errors": 'std = "4 ppb"\nrelative = "10%"\ntimescale = "1D"'},
        {"background": 'value = "1.9 ppm"\noffsets = { std = "5 ppb", by_site = false }'},
        {"observations": 'hours = [1, 18]\naverage = "1D"'},
    ],
)
def test_a_candidate_gives_the_stds_of_a_study_that_observes_it(campaign, keys):
    expected = stds(path := campaign.run_file(**keys))
    campaign.observations(slice(6))
    study = fd.Study.from_file(path)
    found = fd.solve(study.problem()).candidates(study.weights("nations"), **study.candidates())
    np.testing.assert_allclose(found, [expected], rtol=1e-7)


@pytest.mark.slow
def test_a_run_weighs_sites_and_sums_groups(campaign):
    more = """
    [totals.small]
    mask = "mask.nc"
    regions = ["gbr", "IE"]
    units = "Gg/yr"
    [derived.isles]
    sum = "small"
    [derived.nothing]
    difference = [{ of = "nations", country = "Isles" }, "isles"]
    [derived.twice]
    sum = ["small", "small"]
    """
    both = run(campaign.run_file(more, totals='groups = { Isles = ["UK", "Ireland"] }'))
    nations, worth, resolution, isles = map(both, ["nations", "worth", "resolution", "isles"])
    assert nations["country"].tolist() == ["OCEAN", UK, "IRELAND", "Isles"]
    assert nations[["name", "iso3"]].iloc[1].tolist() == ["United Kingdom", "GBR"]
    assert nations["posterior_mean"][3] == pytest.approx(nations["posterior_mean"][1:3].sum())
    assert isles["units"][0] == both("twice")["units"][0] == "Gg/yr"
    assert both("twice")["mean"].sum() == pytest.approx(2 * isles["mean"][0])
    assert both("nothing")["std"][0] < 1e-9 * nations["posterior_std"][3]
    pair = resolution.query("table == 'nations' and row == 'Ireland' and other == 'United Kingdom'").iloc[0]
    _, one, other, together = nations["posterior_std"]
    assert pair["correlation"] == pytest.approx((together**2 - one**2 - other**2) / (2 * one * other))
    assert both("dofs")["block"].tolist() == ["farms"]

    campaign.observations(slice(6))
    fewer = run(campaign.run_file("[worth]\ncount = 1"))
    without = worth.query("table == 'nations' and group == 'Town'")["std_without"][:3]
    np.testing.assert_allclose(without, fewer("nations")["posterior_std"], rtol=1e-7)
    np.testing.assert_allclose(fewer("design")["std_reached"], nations["posterior_std"][:3], rtol=1e-7)


def test_a_sum_over_groups_and_their_members_is_refused(campaign):
    with pytest.raises(InputError, match="twice"):
        prepare(load(campaign.run_file('[derived.all]\nsum = "nations"', totals='groups = { Isles = ["UK", "IE"] }')))


def test_only_masks_of_countries_get_codes():
    assert identify(["OCEAN", "TURKEY"])["TURKEY"].iso3 == "TUR"
    assert not identify(["NE", "NW", "SE", "SW"])
    assert not identify(["Georgia", "Alabama", "Florida"])

"""Stds from maps and from totals, against dense formulas."""

import tomllib

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.errors import InputError
from fipsdask.study import Std
from tests.towers import AREAS, HOURS, LAT, LON, NAMES, gridded

FINE = {"lat": LAT[0] - 0.0585 + 0.117 * np.arange(8), "lon": LON[0] - 0.088 + 0.176 * np.arange(12)}
FINE_AREAS = np.diff(np.sin(np.radians(LAT[0] - 0.117 + 0.117 * np.arange(9))))[:, None]
CORRELATED = {"length": "60km", "timescale": "20D"}


def study_of(campaign, totals=None, step="1 month", **sector):
    keys = tomllib.loads(campaign.run_file().read_text())
    keys["sectors"]["farms"] |= sector
    keys["totals"]["nations"] |= totals or {}
    return fd.Study(keys | {"state": {"step": step}}, campaign.folder)


def stds_of(study):
    return np.sqrt(study.problem().prior_cov.variances.values)


def blocks(values, side):
    return values.reshape(len(values) // side, side, -1, side).sum(axis=(1, 3)).ravel()


def totals_of(study):
    """Return the table's prior and its std, from the dense covariance."""
    problem, W = study.problem(), study.weights("nations").matrix.whole().dense()
    return W @ problem.prior.values + study.constant("nations").values, np.diag(
        W @ problem.prior_cov.dense() @ W.T
    ) ** 0.5


@pytest.mark.parametrize("state", ["scale", "flux"])
@pytest.mark.parametrize("units", ["nmol/m2/s", "%", "1"])
def test_the_stds_of_an_elements_cells_add_up(campaign, state, units):
    flux, given = campaign.rng.lognormal(0, 1, (2, 8, 12))
    inventory, std = gridded("flux", flux, "nmol/m2/s", **FINE), gridded("std", given, units, **FINE)
    amounts = FINE_AREAS * given * {"%": flux / 100, "1": flux}.get(units, 1)
    per = FINE_AREAS * (flux if state == "scale" else np.full(flux.shape, 1e3))
    study = study_of(campaign, step=None, files=inventory, std=std["std"], coarsen=2, state=state)
    np.testing.assert_allclose(stds_of(study), blocks(amounts, 4) / blocks(per, 4), rtol=1e-6)


def test_a_map_may_change_in_time_and_be_named_alone(campaign):
    campaign.save(gridded("flux", 0.3e-6 * campaign.flux[::6], "mol/m2/s", HOURS[::6]), "std.nc")
    np.testing.assert_allclose(stds_of(study_of(campaign, std="std.nc", coarsen=3)), 0.3)


def test_steps_before_a_map_take_its_first(campaign):
    shares = gridded("std", np.multiply.outer([10, 20], np.ones((4, 6))), "%", HOURS[[24, 48]])
    np.testing.assert_allclose(stds_of(study_of(campaign, step="1D", std=shares, coarsen=6)), [0.1, 0.1, 0.2])


def test_a_std_that_no_factor_can_carry_is_reported(campaign):
    flux = gridded("flux", np.ones((4, 1)) * [0, 1, 1, 1, 1, 1], "nmol/m2/s")
    study = study_of(campaign, files=flux, std=gridded("std", np.ones((4, 6)), "nmol/m2/s"))
    assert any("16.7% of its map of stds" in note for note in study.notes)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        CORRELATED | {"coarsen": [1, 2], "crop": [40, 41, -1, 1]},
        CORRELATED | {"basis": "auto", "regions": 8},
        CORRELATED | {"lognormal": True},
    ],
)
@pytest.mark.parametrize("frequency", [None, "1 month"])
def test_every_row_of_a_table_gets_its_share(campaign, keys, frequency):
    study = study_of(campaign, {"frequency": frequency}, std=Std(total="60%", of="nations"), **keys)
    prior, std = totals_of(study)
    np.testing.assert_allclose(std, 0.6 * prior, rtol=1e-9)


def test_the_std_of_one_total_sets_one_share_for_all_elements(campaign):
    study = study_of(campaign, std={"total": "20 Gg/yr", "of": "nations", "region": "sea"}, **CORRELATED)
    assert totals_of(study)[1][0] == pytest.approx(0.02, rel=1e-9)
    assert np.ptp(stds_of(study)) < 1e-12


def test_regions_have_their_own_stds_and_the_rest_another(campaign):
    std = {"total": {NAMES[1]: "10%", NAMES[0]: "0.02 Tg/yr"}, "of": "nations", "elsewhere": "70%"}
    prior, found = totals_of(study := study_of(campaign, std=std, **CORRELATED))
    np.testing.assert_allclose(found[:2], [0.02, 0.1 * prior[1]], rtol=1e-9)
    np.testing.assert_allclose(stds_of(study).reshape(2, 4, 6)[:, campaign.countries == 2], 0.7)


def test_a_total_scales_a_map(campaign):
    shares = campaign.rng.uniform(1, 2, (4, 6))
    study = study_of(campaign, step=None, std={"files": gridded("std", shares, "%"), "total": "30%"})
    amounts = AREAS * campaign.flux[26:72].mean(axis=0)
    expected = shares * 0.3 * amounts.sum() / np.linalg.norm(shares * amounts)
    np.testing.assert_allclose(stds_of(study), expected.ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"std": {"totl": "30%"}}, "Unknown key 'sectors.farms.std.totl'. Did you mean 'total'"),
        ({"std": {"total": "30%", "region": "Sea"}}, "needs 'of' too"),
        ({"std": {"total": {"Sea": "-3%"}, "of": "nations"}}, "'sectors.farms.std.total.Sea' must be a number"),
        ({"std": {"total": "30%", "of": "nation"}}, "Did you mean 'nations'"),
        ({"std": {"total": "30%", "of": "nations", "region": "Se"}}, "no region 'Se'"),
        ({"std": {"total": "3 ppb"}}, "a share or an amount"),
        ({"std": {"total": 30}}, 'Write "30%"'),
        ({"std": {"total": "0%"}}, "would have no std"),
        ({"std": {"total": "30%", "of": "nations"}, "coarsen": 6}, "no element of its own"),
        ({"std": {"total": {"Sea": "90%", NAMES[1]: "1%"}, "of": "nations"}, "coarsen": [1, 2]}, "so small a std"),
        ({"std": {"total": "30%", "of": "nations"}, "totals": {"frequency": "6h"}}, "holds whole steps"),
        ({"std": gridded("std", np.ones((4, 6)))}, "states no units"),
        ({"std": gridded("std", -np.ones((4, 6)), "%")}, "is negative in 24"),
        ({"std": gridded("std", np.ones((4, 3)), "%", lon=LON[:3])}, "has no value in 12"),
    ],
)
def test_faults_are_named(campaign, keys, message):
    with pytest.raises(InputError, match=message):
        study_of(campaign, **keys).problem()

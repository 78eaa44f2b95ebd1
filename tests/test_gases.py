"""Gases and units as files really spell them."""

import pytest

import fipsdask as fd
from fipsdask import gases
from fipsdask.units import FLUX, Gas


@pytest.mark.parametrize(
    ("species", "stated"),
    [
        ("ch4", "Methane"),
        ("methane", "CH4"),
        ("ch4", "['ch4', 'CH4']"),
        ("ch4", "xch4"),
        ("ch4", "inert"),
        ("ch4", None),
        ("co2", "CO2_excl_short-cycle_org_C"),
        ("co2", "CO2bio"),
        ("hfo1234zee", "HFO-1234ze(E)"),
        ("HFC-43-10mee", "hfc4310mee"),
        ("c2f6", "PFC-116"),
        ("hcfc133a", "HCFC-133a"),
    ],
)
def test_any_spelling_of_the_gas_is_accepted(species, stated):
    Gas(species).check(stated, "file.nc")


@pytest.mark.parametrize(
    "stated", ["nitrous oxide", "['n2o', 'N2O']", "HFO-1234zee", "hcfc133a", "c2h2", "ch4c13", "xco2", "Rn", "CO"]
)
def test_another_gas_is_refused(stated):
    with pytest.raises(fd.InputError, match=r"file\.nc holds"):
        Gas("ch4").check(stated, "file.nc")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tendency_of_atmosphere_mass_content_of_nitrous_oxide_due_to_emission", {"n2o"}),
        ("v6.0_CO2_org_short-cycle_C_2015_TOTALS.0.1x0.1", {"co2"}),
        ("EmisCH4_Total", {"ch4"}),
        ("emi_co", {"co"}),
        ("HFC-134a_2020", {"hfc134a"}),
        ("cfc11_2020", {"cfc11"}),
        ("emissions_1B2b_Natural_Gas_Production", set()),
        ("non-methane hydrocarbons", set()),
    ],
)
def test_the_gases_that_a_text_speaks_of(text, expected):
    assert gases.mentioned(text) == expected


@pytest.mark.parametrize(
    ("units", "moles"),
    [
        ("moleccm-2s-1", 1e4 / 6.02214076e23),
        ("molec/cm2/s", 1e4 / 6.02214076e23),
        ("molecules CH4 cm-2 s-1", 1e4 / 6.02214076e23),
        ("molm-2s-1", 1),
        ("kgm-2s-1", 1e3 / 16.043),
        ("Kg m-2 s-1", 1e3 / 16.043),
        ("gCm-2d-1", 1 / 12.011 / 86400),
        ("g carbon/m2/s", 1 / 12.011),
        ("moles CH4/m2/s", 1),
    ],
)
def test_units_as_inventories_write_them(units, moles):
    assert Gas("ch4").factor(units, FLUX, "") == pytest.approx(moles, rel=1e-4, abs=0)

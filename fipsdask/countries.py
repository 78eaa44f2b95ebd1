"""The short names and ISO 3166 codes of the countries in a mask, however it spells them."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

lazy import pycountry

SEAS = {"ocean", "sea"}
# Where the standard's own name is longer than what papers print.
SHORTER = {"COD": "DR Congo", "FSM": "Micronesia", "PSE": "Palestine", "RUS": "Russia", "VAT": "Vatican City"}
# What masks and their users write, and the standard does not.
SPELLINGS = {
    "BIH": ["Bosnia and Herz."],
    "BRN": ["Brunei"],
    "CAF": ["Central African Rep."],
    "CIV": ["Ivory Coast", "Cote d'Ivoire"],
    "COD": ["Democratic Republic of the Congo", "Dem. Rep. Congo"],
    "GBR": ["UK"],
    "GNQ": ["Eq. Guinea"],
    "HKG": ["Hong Kong S.A.R."],
    "KOR": ["Republic of Korea"],
    "MKD": ["Macedonia"],
    "SSD": ["S. Sudan"],
    "SWZ": ["Swaziland"],
    "TLS": ["East Timor"],
    "TUR": ["Turkey"],
}


class Country(NamedTuple):
    name: str  # short
    iso3: str  # empty for a region that is no country, such as the ocean


def identify(names: Iterable[object]) -> dict[str, Country]:
    """Return the short name and the code for each of a mask's names, or nothing if it is no mask of countries.

    It is one if most of its names are countries'. So "Georgia" among states, or "NE" among quadrants, stays as it is.
    """
    found = {name: _known().get(_key(name)) for name in map(str, names)}
    on_land = [country for name, country in found.items() if _key(name) not in SEAS]
    if 2 * on_land.count(None) >= len(on_land):
        return {}
    shorts = [country.name for country in found.values() if country]
    return {
        name: country if country and shorts.count(country.name) == 1 else _as_spelled(name, country)
        for name, country in found.items()
    }


def spelled_in(wanted: str, names: Iterable[object]) -> str | None:
    """Return the only one of `names` that is the country which `wanted` names, by any name or ISO code."""
    country = _known().get(_key(wanted))
    same = [name for name in map(str, names) if country and _known().get(_key(name)) == country]
    return same[0] if len(same) == 1 else None


def _as_spelled(name: str, country: Country | None) -> Country:
    return Country(name.title() if name.isupper() and len(name) > 3 else name, country.iso3 if country else "")


def _key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


@cache
def _known() -> dict[str, Country]:
    known: dict[str, Country] = {}
    for entry in pycountry.countries:
        fields, code = dict(entry), entry.alpha_3
        country = Country(SHORTER.get(code) or fields.get("common_name", entry.name), code)
        names = [country.name, entry.name, fields.get("official_name", code), code, entry.alpha_2]
        known |= dict.fromkeys(map(_key, [*names, *SPELLINGS.get(code, [])]), country)
    return known

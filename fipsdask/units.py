"""Units as UDUNITS reads them, which is what CF files follow. Units that are missing or do not fit are an error."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

lazy import numpy as np
lazy from cf_units import Unit, suppress_errors
lazy from molmass import Formula

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.gases import FORMULAS

logger = logging.getLogger(__name__)

MOLE_FRACTION = "mol/mol"
FLUX = "mol m-2 s-1"
PERCENT = ("%", "percent")
WITH_UNIT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?+)\s*([^\d\s.,].*)?")

SPELLINGS = {
    r"molec(?:ules?|s)?\.?": "molecule ",
    r"(?:(?<=g)|(?<=mol))(?=[ck]?m\^?-2)|(?<=-\d)(?=[A-Za-z])": " ",  # units run together, as in kgm-2s-1
    r"\bKg\b": "kg",
    r"\b(?:mon|mth)\b": "month",
    r"\bkt\b": "Gg",  # which UDUNITS takes for knots
    r"\b[ay]\b": "yr",  # the first is also a unit of area
    r"(?i)\bpp[mbt]v?\b": lambda found: found[0].lower(),
    r"[-⁻]([¹²³])": lambda found: f"-{'¹²³'.index(found[1]) + 1}",
}
# UDUNITS reads these as US short tons and as a thousandth of a tonne.
TONS = re.compile(r"\b(?:[A-Za-z]*[Tt]ons?|mt|MT)\b")
AMOUNT = r"(?P<unit>\s*[\d.e+ -]*[A-Za-zµμ]*?(?:g|t|mol(?:es?|ec|ecules?)?|[Tt]onnes?))"
# What a mass or an amount is of, as in "kg CO2", "gC", "Tg(CH4)" and "kg N2O-N".
ELEMENT = r"(?P<element>[CN]|carbon(?! \w*oxide)|nitrogen)"
OF = AMOUNT + r"[ _-]?(?:of )?\(?(?:(?:{gas}-)?" + ELEMENT + r"|{gas})(?:(?!\w)|(?=m-2))\)?"
ELEMENTS = {"carbon": "C", "nitrogen": "N"}
EXPRESSED = re.compile(
    r"(?i)(?:(?:expressed[ _]as|mass[ _]flux[ _]of)[ _]|(?<![a-z])(?=carbon[ _](?:mass[ _])?flux))"
    r"(carbon|nitrogen)(?![a-z]|[ _-](?:(?:di|mon)oxide|tetra|tri))"
)
EQUIVALENT = re.compile(r"(?i)(?:co2|carbon[ _]dioxide)[ _-]?e(?:q|quivalents?)?(?![a-z])|gwp[ _-]?\d")
# UDUNITS takes this for a plain number, like a mole fraction, from which it differs by the ratio of two molar masses.
MASS_RATIO = re.compile(r"\s*[kmuµn]?g\s*(?:/\s*[km]?g|[ .*][km]?g(?:\^|\*\*)?-1)\s*")


@lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    if MASS_RATIO.fullmatch(text) or TONS.search(text):
        return None
    for pattern, spelling in SPELLINGS.items():
        text = re.sub(pattern, spelling, text)  # type: ignore[call-overload]
    text = re.sub(r"\s+", " ", text).strip()
    try:
        with suppress_errors():
            unit = Unit(text)
    except ValueError:
        return None
    return unit if unit.is_udunits() else None


@lru_cache(maxsize=256)
def ratio(units: str, wanted: str) -> float | None:
    """Return how many of `wanted` make one of `units`, or None if they are of different kinds or are no units."""
    own, other = _parse(units), _parse(wanted)
    # UDUNITS also converts a unit to its reciprocal, which would pass a footprint as a flux.
    if own is None or other is None or not (own / other).is_convertible("1"):
        return None
    return float(f"{(own / other).convert(1.0, '1'):.15g}")  # so that powers of ten are exact


def factor(units: str | None, wanted: str, what: str) -> float:
    """Return what turns values of `what` from `units` into `wanted`."""
    if units is None or not units.strip():
        raise InputError(f'{what} states no units. Give them in the run file, like units = "{wanted}".')
    if tons := TONS.search(units):
        raise InputError(f"{what} is in {tons[0]!r}, which has several meanings. Give units with t, kt or Mt.")
    if (found := ratio(units, wanted)) is None:
        raise InputError(
            f"{what} is in {units!r}, which cannot be converted to {wanted!r}. "
            f'Give the right units in the run file, like units = "{wanted}".'
        )
    return found


def in_force(
    given: str | None, stated: Mapping[Any, str | None], size: Callable[[str], object] | None = None
) -> list[str | None]:
    """Return the units of each file: its own, or else the run file's, which must correct all of the files alike.

    `size` compares units, and raises for those of another kind than the files should have.
    """
    if given is None:
        return list(stated.values())

    def meaning(own: str) -> object:
        try:
            found = size(own) if size else factor(own, MOLE_FRACTION, "")
            return f"{found:.12g}" if isinstance(found, float) else found
        except InputError:
            return f"units {own}"

    meanings = {meaning(own or given): path for path, own in stated.items()}
    if len(meanings) > 1:
        path = next(path for own, path in meanings.items() if own != meaning(given))
        raise InputError(
            f"{path} states {stated[path]!r}, unlike other files that the run file gives as {given!r}. "
            "Remove 'units', or correct the file."
        )
    for path, own in list(stated.items())[:1]:
        if own and meaning(own) not in (meaning(given), f"units {own}"):
            logger.warning(
                "%s states %r, but its numbers are taken to be in %r, as 'units' says. If the file is right, remove "
                "that key.", path, own, given,
            )  # fmt: skip
    return [given] * len(stated)


def amount(text: str, wanted: str) -> float | None:
    """Return a number with its unit, such as "2 ppm", in `wanted`, or None if it is not of that kind."""
    parts = WITH_UNIT.fullmatch(text.strip())
    # A share and a mole fraction are both plain numbers to UDUNITS, but "10%" never stands for 100,000 ppm.
    if not parts or not parts[2] or (parts[2] in PERCENT) != (wanted in PERCENT):
        return None
    each = ratio(parts[2], wanted)
    return float(parts[1]) * each if each else None


def required(text: str, wanted: str, key: str) -> float:
    if (found := amount(text, wanted)) is None:
        raise InputError(f'{key!r} must be a number with a unit, like "2.5 {wanted}", not {text!r}.')
    return found


def parted(text: str, key: str) -> tuple[float, str]:
    """Return the number and the unit of an amount. A bare number has the unit ""."""
    if not (parts := WITH_UNIT.fullmatch(text.strip())):
        raise InputError(f"{key!r} must be a number, followed by its unit if it has one, not {text!r}.")
    return float(parts[1]), parts[2] or ""


def converted(values: np.ndarray, units: str, wanted: str) -> np.ndarray | None:
    """Return values in other units, whose zero may differ as a temperature's does, or None if they do not fit."""
    # NAME writes C for Celsius, which UDUNITS takes for coulombs.
    units, wanted = ("degC" if text.strip() == "C" else text for text in (units, wanted))
    if units == wanted:
        return values
    if ratio(units, wanted) is None or not _parse(units).is_convertible(_parse(wanted)):
        return None
    return np.asarray(_parse(units).convert(values, _parse(wanted)))


def has_multiples(units: str) -> bool:
    """Whether a number that is meant in these units could be taken for one in others, unlike a count or an angle."""
    return _parse(units) is not None and 1 not in (ratio(units, "1"), ratio(units, "degree"))


def element_in(described: str | None) -> str | None:
    """Return the element that a variable's CF names say its masses are of."""
    said = EXPRESSED.search(described or "")
    return ELEMENTS[said[1].lower()] if said else None


@dataclass(frozen=True)
class Gas:
    """What converts between moles and mass. `molar_mass` is in g/mol."""

    name: str | None
    molar_mass: float | None = None

    @property
    def grams(self) -> float:
        formula = FORMULAS.get(gases.key(self.name))
        known = float(Formula(formula).mass) if formula else None
        if (grams := self.molar_mass or known) is None:
            raise InputError(
                f"A mass needs the gas's molar mass, which is unknown for the species {self.name!r}. Set 'species' "
                "to a known gas, such as ch4 or hfc134a, or give 'molar_mass' in g/mol."
            )
        if known and abs(grams / known - 1) > 0.1:  # more than an isotope changes it
            raise InputError(
                f"The molar_mass of {self.name} is {known:.4g}, not {grams:g}. Remove the key, and say in "
                'the units which masses are of an element, like units = "Tg C/yr".'
            )
        return grams

    @property
    def usual_units(self) -> str:
        return {"co2": "ppm", **dict.fromkeys(["ch4", "n2o", "co", "h2"], "ppb")}.get(gases.key(self.name), "ppt")

    def check(self, stated: str | None, path: object) -> None:
        """Refuse a file that says it holds another gas, in any spelling. A word like "inert" names no gas."""
        if (found := gases.stated(stated)) and not self.is_among(found):
            raise InputError(f"{path} holds {stated}, but the species is {self.name!r}.")

    def is_among(self, found: set[str]) -> bool:
        return bool(found & {gases.key(self.name), *gases.stated(self.name)})

    def measures(self, units: str, moles: str) -> bool:
        """Whether `units` are of the kind of `moles`, or of a mass in place of the mol."""
        plain = self._plain(units)[0]
        return bool(plain) and any(ratio(plain, wanted) is not None for wanted in (moles, f"({moles}) g/mol"))

    def _plain(self, units: str) -> tuple[str, re.Match[str] | None]:
        """Return units without what they are of, and the words that say that."""
        gas = f"(?i:{re.escape(self.name or 'None')}|{FORMULAS.get(gases.key(self.name))})"
        named = re.match(OF.replace("{gas}", gas), units)
        return f"{named['unit']} {units[named.end() :]}" if named else units, named

    def factor(self, units: str | None, moles: str, what: str, described: str | None = None) -> float:
        """Return what turns `units` into `moles`, units that hold one mol of the gas. A mass may stand for the mol.

        The mass or amount is that of an element if `units` name one, as "gC" does, or else if a CF name does.
        """
        element = element_in(described)
        units, named = self._plain(units or "")
        if named:
            element = ELEMENTS.get(named["element"], named["element"])
        elif EQUIVALENT.search(described or ""):
            raise InputError(f"{what} is described as {described!r}. Give amounts of the gas itself.")
        atoms, grams = (1, None) if element is None else self._share_of(element, what)
        if units and (per_mass := ratio(units, f"({moles}) g/mol")) is not None:
            return per_mass / (grams or self.grams)
        return factor(units, moles, what) / atoms

    def _share_of(self, element: str, what: str) -> tuple[int, float]:
        """Return the moles and the grams of an element in a mole of the gas."""
        parts = Formula(FORMULAS.get(gases.key(self.name), "")).composition()
        if element not in parts:
            raise InputError(f"{what} counts the element {element}, which {self.name!r} is not known to hold.")
        return parts[element].count, parts[element].mass

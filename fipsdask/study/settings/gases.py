"""The sections on further gases, whose emissions follow those of the main gas."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fipsdask.study.settings.background import Background
from fipsdask.study.settings.measurements import Errors, Observations
from fipsdask.study.settings.values import OneFile, Positive, Section, Sections, Word, plain

MoleFraction = Word[Literal["ppm", "ppb", "ppt", "mol/mol"]]


class Ratio(Section):
    """How much of a further gas a sector emits with the main gas. An amount alone stands for its `value`.

    Parameters
    ----------
    value
        An amount such as "0.05 mol/mol" or "90 g/kg". With a `map`, it holds where that has no value.
    map, variable, units
        A file or an object with a ratio for each cell, which variable to read, and its units.
    """

    value: str | None = None
    map: OneFile | None = None
    variable: str | None = None
    units: str | None = None


def _as_section(given: Any) -> Any:
    if isinstance(given := plain(given), dict):
        if not {"value", "map"} & set(given) or ("map" not in given and {"variable", "units"} & set(given)):
            raise ValueError('needs map = "FILE.nc", or else only an amount such as "0.05 mol/mol"')
        return given
    if isinstance(given, str):
        return {"value": given}
    if isinstance(given, bool) or given != 0:
        raise ValueError('must say if it counts moles or mass, like "0.05 mol/mol" or "0.09 kg/kg", or be 0')
    return {"value": "0 mol/mol"}


class FurtherGas(Section):
    """A gas that the sectors emit with the main one, as ``[gases.NAME]`` describes it.

    Parameters
    ----------
    ratios
        For each sector, an amount such as "0.05 mol/mol" or "90 g/kg", 0, or a `Ratio`.
    observations, background, errors, mole_fraction, molar_mass
        This gas's own, with the keys that the main gas has at the top of a run file.
    """

    ratios: dict[str, Annotated[Ratio, BeforeValidator(_as_section)]]
    observations: Annotated[Sections[Observations], Field(min_length=1)]
    background: Background
    errors: Errors = Errors()
    mole_fraction: MoleFraction | None = None
    molar_mass: Positive | None = None

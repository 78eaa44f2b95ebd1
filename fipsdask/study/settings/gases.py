"""The sections on further gases, whose emissions follow those of the main gas."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fipsdask.study.settings.background import Background
from fipsdask.study.settings.measurements import Errors, Observations
from fipsdask.study.settings.values import Amount, OneFile, Positive, Section, Sections, Word, plain

MoleFraction = Word[Literal["ppm", "ppb", "ppt", "mol/mol"]]


class Ratio(Section):
    """How much of a further gas a sector emits with the main gas. An amount alone stands for its `value`.

    Examples
    --------
    >>> wells = fd.study.Ratio(map="basins.nc", units="mol/mol", value="0.05 mol/mol")
    """

    value: str | None = None
    """The further gas over the main gas, in units that say whether they count moles or mass, such as `"0.05 mol/mol"`
    or `"90 g/kg"`. With a `map`, it holds where that has no value."""
    map: OneFile | None = None
    """A file with a ratio for each cell, on any grid."""
    variable: str | None = None
    """The variable of the map to read."""
    units: str | None = None
    """The map's units, where it lacks them or has them wrong."""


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
    """A gas that the sectors emit with the main one, and whose observations help to tell them apart.

    Its name is that of the gas, as `species` would give it.

    Examples
    --------
    >>> ethane = fd.study.FurtherGas(
    ...     ratios={"farms": 0, "wells": "0.07 mol/mol"},
    ...     observations={"files": "ethane/*.csv", "units": "ppt"},
    ...     background={"value": "900 ppt"},
    ... )
    """

    ratios: dict[str, Annotated[Ratio, BeforeValidator(_as_section, Amount | Ratio)]]
    """How much of this gas each sector emits with the main gas: an amount such as `"0.05 mol/mol"`, a table with a
    `map`, or 0. Every sector needs an entry, fixed ones too."""
    observations: Annotated[Sections[Observations], Field(min_length=1)]
    """The observations of this gas."""
    background: Background
    """The background of this gas."""
    errors: Errors = Errors()
    """The model's errors for this gas. Those of different gases are independent. By default there are only the
    measurements' own."""
    mole_fraction: MoleFraction | None = None
    """The unit of this gas's observations and offsets in the results. The default follows the gas, as for the main
    one."""
    molar_mass: Positive | None = None
    """The molar mass of this gas, in g/mol, if it is not a common one."""

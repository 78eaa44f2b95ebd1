"""How many moles of a further gas each sector emits with a mole of the main gas."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.names import suggestion
from fipsdask.readers.gridded.fields import Field
from fipsdask.readers.gridded.meaning import Conversion
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.settings.gases import Ratio

QUOTIENT = re.compile(r"\s*(.+?)(?:\s*/\s*(.+?)|[ .*]+([^\s.*]+?)(?:\^|\*\*)?-1)\s*")
PARTS_PER = re.compile(r"(?i)pp[mbt]v?")


def ratios_of(
    given: Mapping[str, Ratio], sectors: Sequence[GriddedSector], gas: units.Gas, main: units.Gas
) -> dict[str, Floats]:
    """Return each sector's molar ratio in each cell."""
    names = [sector.name for sector in sectors]
    if strays := [name for name in given if name not in names]:
        raise InputError(f"There is no sector {strays[0]!r}. {suggestion(strays[0], names)}")
    if lacking := [name for name in names if name not in given]:
        raise InputError(f"The sector {lacking[0]!r} has no ratio. If it emits no {gas.name}, add {lacking[0]} = 0.")
    return {sector.name: _on_grid(given[sector.name], sector, gas, main) for sector in sectors}


def _molar(unit: str | None, gas: units.Gas, main: units.Gas, what: str) -> float:
    """Return the moles of `gas` to a mole of the `main` gas in a unit such as g/kg, mmol/mol or ppb/ppm."""
    if parts := QUOTIENT.fullmatch(unit or ""):
        over, under = parts[1], parts[2] or parts[3]
        if PARTS_PER.fullmatch(over) and PARTS_PER.fullmatch(under):
            return units.factor(over, under, what)
        if gas.measures(over, "mol") and main.measures(under, "mol"):
            return gas.factor(over, "mol", what) / main.factor(under, "mol", what)
    raise InputError(
        f"{what} has {f'the units {unit!r}' if unit else 'no units'}, so it could count moles or mass. Give units "
        f'such as "mol/mol", "ppb/ppm" or "g/kg", which count {gas.name} over {main.name}.'
    )


def _on_grid(ratio: Ratio, sector: GriddedSector, gas: units.Gas, main: units.Gas) -> Floats:
    usual = np.nan
    if ratio.value is not None:
        number, unit = units.parted(ratio.value, sector.name)
        usual = number and number * _molar(unit, gas, main, f"The ratio of {sector.name!r}")
    found = np.full(sector.grid.size, usual) if ratio.map is None else _mapped(ratio, usual, sector, gas, main)
    return np.nan_to_num(found)


def _mapped(ratio: Ratio, usual: float, sector: GriddedSector, gas: units.Gas, main: units.Gas) -> Floats:
    """Return the map's mean over the area of each cell."""
    assert ratio.map is not None
    field = Field.open([ratio.map], ratio.variable, positive="up")
    if len(field.timeline.starts) > 1:
        raise InputError(f"{ratio.map} has several times, but a ratio is fixed. Give one map.")
    molar = partial(_molar, gas=gas, main=main, what=str(ratio.map))
    factor = molar(*units.in_force(ratio.units, {ratio.map: field.meanings[0].units}, molar))
    down, across = sector.grid.shares(field.grid)
    rows, columns = map(np.arange, field.grid.shape)
    (values,) = field.read(0, slice(0, 1), rows, columns, Conversion(np.array([factor]), is_per_cell=False))
    sums, known = ((down @ own @ across.T).ravel() for own in (np.nan_to_num(values), 1.0 - np.isnan(values)))
    if not np.isnan(usual):
        return np.asarray(sums + usual * (1 - known))
    if blank := int((sector.domain & (known == 0)).sum()):
        raise InputError(
            f"{ratio.map} has no ratio in {blank:,} of the cells of {sector.name!r}. Give the one that holds there "
            'beside the map, like value = "0 mol/mol".'
        )
    return np.divide(sums, known, out=np.zeros(len(sums)), where=known > 0)

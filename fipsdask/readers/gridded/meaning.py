"""What a gridded flux says about its numbers: their gas, their sign, their units and the area that they are per."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask import gases, units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers import netcdf
from fipsdask.readers.gridded.signs import SIGNS, direction
from fipsdask.units import Gas

SPECIES = ("species", "substance", "gas", "compound", "molecule")  # the attributes that name a gas
FRACTIONS = {"land": "sftlf", "sea": "sftof"}  # CMIP's names for the share of a cell that is of each kind
SHORT = {"co", "cos", "h2", "rn", "apo"}  # gases whose names are also words, as in "co-located" and "cos(lat)"
PER_CELL = re.compile(r"(?:/| per )\s*(?:grid[ _-]?)?(?:cell|box)\b|\s(?:grid[ _-]?)?(?:cell|box)\^?-1")
MONTH = re.compile(r"\b(?:months?|mon|mth)\b")


@dataclass(frozen=True)
class Conversion:
    """What turns a file's numbers into mol m-2 s-1 into the air."""

    factors: Floats  # for each of the file's steps, or one for all
    is_per_cell: bool  # so that they are also to be divided by the cells' areas

    def applied(self, maps: Floats, which: slice, areas: Floats | float) -> Floats:
        """Return some of the file's steps, converted."""
        factors = self.factors[which] if len(self.factors) > 1 else self.factors
        return maps * (factors[:, None, None] / areas)


@dataclass(frozen=True)
class Meaning:
    path: Path
    units: str | None
    species: str | None  # as an attribute states it
    mentioned: set[str]  # the gases that its names speak of
    described: str  # which may say that a mass is of carbon
    positive: str  # the direction of positive numbers
    own_positive: str | None  # as the file has it, unless that is unsure

    @classmethod
    def of(cls, path: Path, file: Any, source: Any, positive: str | None = None) -> Meaning:
        """`positive` replaces the direction that the file states."""
        own = netcdf.attributes(source, *SPECIES)
        names = netcdf.attributes(source, "standard_name", "long_name")
        # The closer a text lies to the numbers, the more it counts. A file of several gases has one in each variable.
        mentioned = next(filter(None, map(gases.mentioned, [source.name, *names])), set())
        declared = own if own or mentioned else netcdf.attributes(file, *SPECIES)
        species = next(filter(gases.stated, declared), None)
        remarks = netcdf.attributes(source, "description") + netcdf.attributes(file, "title", "description")
        around = [gases.mentioned(text) - SHORT for text in remarks]
        mentioned = mentioned or gases.mentioned(path.stem) or set().union(*around)
        described = " ".join([*names, *own, *re.findall(r"(?i)gwp[_-]?\d+", path.stem)])
        try:
            way = direction(file, source)
        except InputError:
            if positive is None:
                raise
            way = None
        stated = netcdf.attribute(source, "units")
        return cls(path, stated, species, mentioned, described, positive or way or "up", way)

    @property
    def held(self) -> set[str]:
        """The gas that the file holds, or those that it may hold."""
        return gases.stated(self.species) or self.mentioned

    def check(self, gas: Gas) -> None:
        gas.check(self.species, self.path)
        if self.held and gases.stated(gas.name) and not gas.is_among(self.held):
            raise InputError(
                f"{self.path} holds {' and '.join(sorted(self.held))} by its names, but the species is {gas.name!r}. "
                "Give the right file, or if it is right, say so in an attribute 'species' of its variable."
            )

    def conversion(self, stated: str | None, gas: Gas, spans: np.ndarray | None) -> Conversion:
        """Convert from units that are per area or per cell, and per time or per step.

        `spans` are the start and end of each of the file's steps, if they are known.
        """
        factor, is_per_cell, is_per_step = size(stated, gas, f"The flux in {self.path}", self.described)
        factors = np.array([SIGNS[self.positive] * factor])
        if spans is None:
            if is_per_step:
                raise InputError(
                    f"The flux in {self.path} is in {stated!r}, but the file does not say over what time. "
                    f'Give that in the run file, like units = "{stated}/yr".'
                )
            return Conversion(factors, is_per_cell)
        seconds, months = np.diff(spans)[:, 0] / np.timedelta64(1, "s"), spans.astype("M8[M]")
        if is_per_step:
            factors = factors / seconds
        elif MONTH.search(stated or "") and (months == spans).all() and (np.diff(months).astype(int) == 1).all():
            factors = factors * units.factor("month", "s", "") / seconds  # February's is spread over February
        return Conversion(factors, is_per_cell)


def size(stated: str | None, gas: Gas, what: str, described: str | None = None) -> tuple[float, bool, bool]:
    """Return the moles in one of some units, by m2 and s, and whether they lack the area and the time."""
    text = PER_CELL.sub("", stated or "")
    kinds = {"mol/s": (True, False), "mol": (True, True)}
    for wanted, lacks in (kinds if text != stated else kinds | {"mol m-2": (False, True)}).items():
        if gas.measures(text, wanted):
            return gas.factor(text, wanted, what, described), *lacks
    return gas.factor(stated, units.FLUX, what, described), False, False


def fraction_of(file: Any, source: Any) -> Any:
    """Return the variable with each cell's share of land or sea, if the flux is a mean over that share only."""
    methods = netcdf.attribute(source, "cell_methods") or ""
    if not (found := re.search(r"where (land|sea)\b(?! over)", methods)):
        return None
    if (name := FRACTIONS[found[1]]) not in file.variables:
        raise InputError(
            f"{source.name!r} has the cell_methods {methods!r}, so it is per area of {found[1]} and would be too large "
            f"along coasts. Add the model's variable {name!r} to the file, or remove that attribute if the values are "
            "means over whole cells."
        )
    return file.variables[name]

"""The prior stds of a sector's elements, from one amount or from a map, and their bounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.readers.gridded.fields import Field
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.meaning import Conversion
from fipsdask.readers.paths import netcdf_files
from fipsdask.study.fluxes.inventory import Inventory
from fipsdask.study.fluxes.sectors import MICRO, STATE_FLUX, GriddedSector
from fipsdask.study.settings.fluxes import Sector, Std
from fipsdask.study.steps import Period

LEAST_PERCENT = 5  # a bare share from here on has most likely lost its sign
NO_FLUX = 1e-100  # stands for a flux of zero as a weight, so that cells without any count by their area


def share(given: str | float, key: str) -> float:
    """Return a share that is written like 0.5 or "50%"."""
    if not isinstance(given, str) and given >= LEAST_PERCENT:
        raise InputError(f'{key} = {given:g} would be {100 * given:,g}%. Write "{given:g}%" or "{100 * given:g}%".')
    return units.required(given, "%", key) / 100 if isinstance(given, str) else given


def from_amount(given: str | float, kind: str, prior: Floats, key: str = "std") -> Floats:
    """Return the stds of elements of a `kind`, from a share of their prior or from a flux."""
    if kind == "scale" or (isinstance(given, str) and units.amount(given, "%") is not None):
        return share(given, key) * np.abs(prior)
    if isinstance(given, str):
        return np.full(len(prior), units.required(given, STATE_FLUX, key))
    raise InputError(f'The {key} {given:g} of fluxes could be a share or a flux. Write "50%" or "1 {STATE_FLUX}".')


def bound_of(given: str | float | None, kind: str, key: str) -> float | None:
    """Return a bound on elements of a `kind`: a factor like 3 or "300%", or a flux."""
    if given is None or given in (0, "0"):
        return None if given is None else 0.0
    percent = units.amount(given, "%") if isinstance(given, str) else 100 * given
    if kind == "scale" and percent is not None:
        return percent / 100
    if kind == "scale":
        raise InputError(f'{key} = {given!r} must be a factor, like 3 or "300%". To bound a flux, set state = "flux".')
    if percent is not None:
        raise InputError(
            f'{key} = {given!r} must be 0 or a flux, like "1 {STATE_FLUX}". For a factor, set state = "scale".'
        )
    return units.required(str(given), STATE_FLUX, key)


@dataclass(frozen=True, eq=False)
class StdMap:
    """Gridded stds. An element moves all its cells together, so their stds add up as their fluxes do."""

    sector: GriddedSector
    values: Inventory  # in mol m-2 s-1, or as shares
    is_relative: bool
    period: Period

    @classmethod
    def open(cls, std: Std, settings: Sector, sector: GriddedSector, gas: units.Gas, period: Period) -> StdMap:
        assert std.files is not None
        field = Field.open(netcdf_files(std.files), std.variable, std.stamp, positive="up")
        stated = [std.units or own.units for own in field.meanings]
        factors = [units.ratio(own, "1") if own else None for own in stated]
        if is_relative := set(factors) <= {1.0, 0.01}:
            units.in_force(std.units, {own.path: own.units for own in field.meanings})
            conversions = [Conversion(np.array([factor]), is_per_cell=False) for factor in factors]
        elif not all(stated):
            raise InputError(
                f'{field.timeline.paths[0]} states no units. Give the std units = "%" or "1" for shares of the flux, '
                f'or those of a flux, such as "{units.FLUX}".'
            )
        else:
            conversions = field.conversions(gas, std.units)
        values = Inventory.on(sector.grid, field, conversions).extended(settings, period)
        if not (values.down.nnz and values.across.nnz):
            raise InputError(f"{field.timeline.paths[0]} has {field.grid}, outside the footprints' {sector.grid}.")
        values.require(period, "the period")
        return cls(sector, values, is_relative, period)

    def stds(self, steps: Sequence[Period]) -> Floats:
        """Return each element's std in each step. Steps before the map's first time take those of the next step."""
        found: list[Floats] = []
        for step in reversed(steps):
            # Within the period, the map and the inventory are sure to cover the same times.
            span = step.shared(self.period) if step.end > self.period.start else step
            is_known = len(self.values.timeline.within(span.start, span.end)[0]) > 0
            found.append(self._over(span, self.sector.prior(step)) if is_known else found[-1])
        return np.concatenate(found[::-1])

    def _over(self, span: Period, prior: Floats) -> Floats:
        sector, flux = self.sector, np.abs(self.sector.inventory.mean(span))
        self._check(span, flux)
        if self.is_relative:
            return self._shares(span) * np.abs(prior)
        stds, sizes = sector.means(self.values.mean(span)), sector.means(flux)
        if sector.kind == "flux":
            return stds / MICRO
        return np.divide(stds, sizes, out=np.zeros(sector.count), where=sizes > 0)

    def unused(self) -> float:
        """Return the share of the map that lies in elements without a flux, to which no factor can give a std."""
        if self.is_relative or self.sector.kind == "flux":
            return 0.0
        amounts = (self.sector.grid.areas * self.values.mean(self.period)) @ self.sector.members
        is_empty = self.sector.means(np.abs(self.sector.inventory.mean(self.period))) == 0
        return float(amounts[is_empty].sum() / (amounts.sum() or 1.0))

    def _check(self, step: Period, flux: Floats) -> None:
        sector, is_solved = self.sector, self.sector.elements >= 0
        for is_wrong, fault, remedy in (
            (self.values.mean(step) < 0, "is negative", "Give a map of stds."),
            (~self.values.domain(step) & (flux > 0), "has no value", "Give it one, or 0 to hold the flux fixed."),
        ):
            if len(cells := np.flatnonzero(is_wrong & is_solved)):
                place = ", ".join(f"{own[0]:g}" for own in sector.grid.places(cells[:1]))
                raise InputError(
                    f"The std in {self.values.timeline.paths[0]} {fault} in {len(cells):,} of the cells that are "
                    f"solved for, such as that at {place}. {remedy}"
                )

    def _shares(self, step: Period) -> Floats:
        """Return each element's mean share, weighted by the flux that each share applies to."""
        grid, elements, inventory, values = self._pieces
        weights = grid.areas * (np.abs(inventory.mean(step)) + NO_FLUX) * values.domain(step)
        shared, whole = (
            np.bincount(elements + 1, own, self.sector.count + 1)[1:] for own in (weights * values.mean(step), weights)
        )
        return np.divide(shared, whole, out=np.zeros(len(whole)), where=whole > 0)

    @cached_property
    def _pieces(self) -> tuple[Grid, Ints, Inventory, Inventory]:
        """The pieces into which the map's edges cut the cells, their elements, and the inventory and map on them."""
        grid, cells = self.sector.grid.refined(self.values.field.grid)
        return grid, self.sector.elements[cells], self.sector.inventory.moved(grid), self.values.moved(grid)

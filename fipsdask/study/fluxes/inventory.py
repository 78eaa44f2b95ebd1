"""A gridded prior on the footprints' grid and in mol m-2 s-1, read a slab of time steps at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from uuid import UUID, uuid4

import numpy as np

from fipsdask import units
from fipsdask.errors import InputError, prefixed
from fipsdask.linalg.arrays import Floats, Ints, Sparse
from fipsdask.readers.gridded.fields import Field
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.meaning import Conversion
from fipsdask.readers.gridded.timeline import Timeline
from fipsdask.readers.paths import netcdf_files
from fipsdask.runtime.sharing import shared
from fipsdask.store.arrays import digest
from fipsdask.study.fluxes import signatures
from fipsdask.study.settings.fluxes import InventoryFiles
from fipsdask.study.steps import Period

SLAB_ENTRIES = 2**21
WHOLE = 1 - 1e-6  # of a cell or a period


def _files_keys(settings: InventoryFiles) -> str:
    return repr([getattr(settings, key) for key in InventoryFiles.model_fields])


@dataclass(frozen=True, eq=False)
class Inventory:
    field: Field
    timeline: Timeline
    conversions: list[Conversion]  # for each file
    down: Sparse  # the share of each of the grid's rows in each of the field's
    across: Sparse
    token: UUID  # which the copies that tasks get share, so that a worker reads a slab or takes a mean only once

    def __hash__(self) -> int:
        return hash(self.token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inventory) and other.token == self.token

    @classmethod
    @shared(lambda _, settings, grid, gas: (_files_keys(settings), grid.key, gas))
    def open(cls, settings: InventoryFiles, grid: Grid, gas: units.Gas) -> Inventory:
        paths = netcdf_files(settings.files)
        field = Field.open(paths, settings.variable, settings.stamp, settings.positive)
        found = cls.on(grid, field, field.conversions(gas, settings.units))
        covered = float(found.down.sum(axis=1).mean() * found.across.sum(axis=1).mean())
        if covered == 0 or (covered < WHOLE and not settings.partial):
            raise InputError(
                f"{paths[0]} covers {np.floor(100 * covered):.0f}% of the footprints' grid: it has {field.grid}, and "
                f"they have {grid}. Give one that covers them, or set partial = true if the flux is zero elsewhere."
            )
        return found

    @classmethod
    def on(cls, grid: Grid, field: Field, conversions: list[Conversion]) -> Inventory:
        with prefixed(f"{field.timeline.paths[0]}: "):
            return cls(field, field.timeline, conversions, *grid.shares(field.grid), uuid4())

    @shared(lambda self, settings, period: (self, _files_keys(settings), period))
    def extended(self, settings: InventoryFiles, period: Period) -> Inventory:
        """Return this inventory with the times that its files lack filled in, if `hold` or `repeat` asks for that."""
        if settings.repeat and not self.timeline.is_timeless:
            return replace(self, timeline=self.timeline.repeated(period.start, period.end), token=uuid4())
        return replace(self, timeline=self.timeline.held(), token=uuid4()) if settings.hold else self

    def moved(self, grid: Grid) -> Inventory:
        """Return the same fluxes on another grid."""
        return replace(Inventory.on(grid, self.field, self.conversions), timeline=self.timeline)

    @cached_property
    def window(self) -> tuple[Ints, Ints]:
        """The rows and columns of the field that reach into the grid."""
        return np.unique(self.down.indices), np.unique(self.across.indices)

    def at(self, step: int) -> Floats:
        """Return each cell's mean flux in a step. It conserves the total, and takes NaN for no flux."""
        return self._step(step)[0]

    def domain(self, period: Period) -> np.ndarray:
        """Return the cells for which some step of a period has a value."""
        is_known = np.zeros(self.size, bool)
        for step in self.timeline.within(period.start, period.end)[0]:
            is_known |= self._step(step)[1]
            if is_known.all():
                break
        return is_known

    @property
    def size(self) -> int:
        return int(self.down.shape[0] * self.across.shape[0])

    def _step(self, step: int) -> tuple[Floats, np.ndarray]:
        rows, columns = self.window
        depth = max(SLAB_ENTRIES // max(len(rows) * len(columns), self.size), 1)
        number, (slab, within) = int(self.timeline.files[step]), divmod(int(self.timeline.positions[step]), depth)
        values, is_known = _slab(self, number, slab * depth, (slab + 1) * depth)
        if not is_known[within].any():
            when = f" in its step {within + slab * depth + 1}" if len(self.timeline.starts) > 1 else ""
            raise InputError(f"{self.timeline.paths[number]} holds only NaN over the footprints' grid{when}.")
        return values[within], is_known[within]

    def mean(self, period: Period) -> Floats:
        """Return each cell's mean flux over that part of a period which the files cover, or zeros."""
        return _mean(self, period)

    def require(self, period: Period, what: str) -> None:
        if self.timeline.within(period.start, period.end)[1].sum() < WHOLE * period.seconds:
            raise self.lacks(f"{what}, {period}")

    def lacks(self, what: str) -> InputError:
        known = Period(self.timeline.starts[0], self.timeline.ends[-1])
        gaps = ", with gaps" * bool((self.timeline.starts[1:] > self.timeline.ends[:-1]).any())
        return InputError(
            f"The fluxes in {self.timeline.paths[0]} run from {known}{gaps}, which does not cover {what}. Add files, "
            "narrow the period under [state], set repeat = true to take the same time of the nearest year, or set "
            "hold = true to take the nearest earlier step."
        )

    def signature(self, period: Period) -> str:
        """Return what changes if the fluxes in a period do."""
        return signatures.of_steps(self.timeline, period, _digests(self))


@lru_cache(maxsize=32)
def _digests(inventory: Inventory) -> Callable[[int], str | None]:
    """Return what gives a step's checksum. It reads each step once, however many footprints see it."""

    @cache
    def of_step(step: int) -> str | None:
        try:
            return digest(inventory.at(step))
        except InputError:  # which stops the run only if a footprint sees this step
            return None

    return of_step


@lru_cache(maxsize=8)
def _mean(inventory: Inventory, period: Period) -> Floats:
    steps, seconds = inventory.timeline.within(period.start, period.end)
    total = np.zeros(inventory.size)
    for step, share in zip(steps, seconds / seconds.sum(), strict=True):
        total += share * inventory.at(step)
    return total


@lru_cache(maxsize=4)
def _slab(inventory: Inventory, number: int, start: int, stop: int) -> tuple[Floats, np.ndarray]:
    rows, columns = inventory.window
    down, across = inventory.down[:, rows], inventory.across[:, columns]

    def regridded(maps: np.ndarray) -> Floats:
        halfway = (across @ maps.reshape(-1, len(columns)).T).reshape(-1, len(rows))  # (east, time) x north
        return np.asarray((down @ halfway.T).reshape(-1, len(maps)).T, order="C")

    maps = inventory.field.read(number, slice(start, stop), rows, columns, inventory.conversions[number])
    return regridded(np.nan_to_num(maps)), regridded(1.0 - np.isnan(maps)) > 0

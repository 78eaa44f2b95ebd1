"""What a state means in emissions: maps of fluxes, and totals over regions and periods."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fipsdask import units
from fipsdask.linalg.arrays import Ints
from fipsdask.model.labels import counted
from fipsdask.model.vector import Vector
from fipsdask.readers.gridded.grid import Grid
from fipsdask.study.fluxes.sectors import STATE_FLUX, GriddedSector
from fipsdask.study.footprints.recipe import Recipe
from fipsdask.study.steps import Period


@dataclass(frozen=True, eq=False)
class Emissions:
    recipe: Recipe
    numbers: range  # the steps of the state, which begin before the period if footprints see those
    prior: Vector
    gas: units.Gas
    interest: np.ndarray | None = None  # the cells that totals with no mask count, if not all

    @property
    def grid(self) -> Grid:
        return self.recipe.sectors[0].grid

    @property
    def sectors(self) -> dict[str, GriddedSector]:
        return {sector.name: sector for sector in self.recipe.sectors}

    def start(self, sector: GriddedSector, number: int | Ints) -> Any:
        """Return the position in the state of the first element of a step, or of each of some steps."""
        return self.prior.space.slices[sector.name].start + (number - self.numbers.start) * sector.count

    def moves(self, first: int, count: int) -> list[list[int]]:
        """Return where the columns of rows that span `count` steps go, as `Block.shifted` takes it."""
        low, high, moves, own = max(first, self.numbers.start), min(first + count, self.numbers.stop), [], 0
        for sector in self.recipe.sectors:
            if sector.count and low < high:
                moves.append([own + (low - first) * sector.count, self.start(sector, low), (high - low) * sector.count])
            own += count * sector.count
        return [list(map(int, move)) for move in moves]

    def notes(self) -> Iterator[str]:
        period = self.recipe.period
        yield f"Totals are mean rates from {period} UTC, over the grid of {self.grid}."
        if early := self.recipe.steps.over(period).start - self.numbers.start:
            yield f"The state also has {counted(early, 'earlier step')}, which the footprints see and no table has."
        for sector in self.recipe.sectors:
            inventory, meaning = sector.inventory, {"scale": "scale factors", "flux": f"fluxes in {STATE_FLUX}"}
            facts = [f"{counted(sector.count, 'element')} a step, {meaning[sector.kind]}" if sector.count else "fixed"]
            if inventory.timeline.is_timeless:
                date = inventory.field.date
                dated = "" if date is None else f", which is dated {date[0, 0].astype('M8[D]')}"
                facts.append(f"one map at all times{dated}")
            if any(own.positive == "down" for own in inventory.field.meanings):
                facts.append("its files count uptake as positive, so their sign is turned")
            own = inventory.field.timeline
            if own.starts[0] > period.start or own.ends[-1] < period.end:
                facts.append(f"its files span only {Period(own.starts[0], own.ends[-1])}")
            if blank := int((~sector.domain).sum()):
                facts.append(f"no flux in {counted(blank, 'cell')} without a value")
            if sector.zones is not None:
                facts.append("regions chosen from footprints times flux")
            if sector.cropped:
                facts.append(
                    f"the inventory's flux, with no std, in {counted(sector.cropped, 'cell')} outside the crop"
                )
            if sector.count and (kept := int((sector.domain & (sector.elements < 0)).sum()) - sector.cropped):
                facts.append(f"the inventory's flux in {counted(kept, 'cell')} of no basis region")
            yield f"Sector {sector.name}: {'; '.join(facts)}."

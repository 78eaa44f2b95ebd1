"""What a state means in emissions: maps of fluxes, and totals over regions and periods."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fipsdask import units
from fipsdask.linalg.arrays import Floats, Sparse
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

    def start(self, sector: GriddedSector, number: int) -> int:
        """Return the position in the state of a step's first element."""
        return self.prior.space.slices[sector.name].start + (number - self.numbers.start) * sector.count

    def moves(self, first: int, count: int) -> list[list[int]]:
        """Return where the columns of rows that span `count` steps go, as `Block.shifted` takes it."""
        low, high, moves, own = max(first, self.numbers.start), min(first + count, self.numbers.stop), [], 0
        for sector in self.recipe.sectors:
            if sector.count and low < high:
                moves.append([own + (low - first) * sector.count, self.start(sector, low), (high - low) * sector.count])
            own += count * sector.count
        return [list(map(int, move)) for move in moves]

    def fluxes(self, sector: GriddedSector, period: Period) -> tuple[Floats, Sparse]:
        """Return f0 and Λ such that the cells' mean flux over a period is f0 + Λ(x - x0), in mol m-2 s-1."""
        flux, parts = np.zeros(self.grid.size), [sparse.coo_array((self.grid.size, len(self.prior)))]
        cells = np.flatnonzero(sector.elements >= 0)
        for number, piece in self.recipe.steps.cut(period).items():
            own, share = sector.inventory.mean(piece), piece.seconds / period.seconds
            flux += share * own
            if sector.count:
                places = cells, self.start(sector, number) + sector.elements[cells]
                parts.append(sparse.coo_array((share * sector.leverage(own[cells]), places), parts[0].shape))
        rows, columns, data = (np.concatenate([getattr(p, name) for p in parts]) for name in ("row", "col", "data"))
        return flux, sparse.csr_array((data, (rows, columns)), parts[0].shape)

    def totals(self, shares: Sparse, sectors: Sequence[GriddedSector], period: Period) -> tuple[Floats, Sparse]:
        """Return t0 and W such that the regions' mean emission over a period is t0 + W(x - x0), in mol/s."""
        areas, found = sparse.csr_array(shares * self.grid.areas), [self.fluxes(sector, period) for sector in sectors]
        weights = [areas @ leverage for _, leverage in found]
        return areas @ sum(flux for flux, _ in found), sum(weights[1:], weights[0])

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
            if sector.count and (kept := int((sector.domain & (sector.elements < 0)).sum())):
                facts.append(f"the inventory's flux in {counted(kept, 'cell')} of no basis region")
            yield f"Sector {sector.name}: {'; '.join(facts)}."

"""The emissions that the elements of an IMI run scale."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.vector import Vector
from fipsdask.readers import netcdf
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.masks import Mask
from fipsdask.readers.imi_problem import ImiRun
from fipsdask.readers.imi_run.prior import SOIL, TOTAL
from fipsdask.readers.paths import netcdf_files
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.inventory import Inventory
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.footprints.recipe import Recipe
from fipsdask.study.settings.fluxes import InventoryFiles
from fipsdask.study.settings.schema import Settings
from fipsdask.study.steps import Period, Steps


@dataclass(frozen=True, eq=False)
class ScaledInventory(Inventory):
    """What the elements scale: an inventory without the sink that it may hold, times a Kalman filter's factors."""

    sink: Inventory | None
    scale: Floats

    def mean(self, period: Period) -> Floats:
        return self.scale * (super().mean(period) - (self.sink.mean(period) if self.sink else 0))


def emissions_of(run: ImiRun, prior: Vector, settings: Settings) -> tuple[Emissions | None, list[str]]:
    """Return what the state means in emissions, from the run file's inventory or else the run's own, and notes."""
    section, folder, config = settings.imi, run.folder, run.folder.config
    assert section is not None
    paths = [section.inventory] if section.inventory else folder.prior_emissions(*run.period)
    if not paths or run.domain.is_cubed:
        return None, [_without_inventory(run, settings)]
    mask, held = Mask.read(folder.state_vector), _variables(paths[0])

    def inventory(variable: str | None) -> Inventory:
        keys = section.model_dump(include={"units", "stamp", "positive"})
        keys |= {"files": paths, "partial": not section.inventory}
        return Inventory.open(InventoryFiles.model_construct(variable=variable, **keys), mask.grid, settings.gas)

    variable = section.variable or (TOTAL if TOTAL in held else None)
    is_sink_fixed = variable == TOTAL and SOIL in held and not (config.optimizes_soil or config.is_release_1)
    whole, sink = inventory(variable), inventory(SOIL) if is_sink_fixed else None
    period = _period(run, whole, paths[0])
    copied = {field.name: getattr(whole, field.name) for field in fields(whole)}
    scaled = ScaledInventory(**copied, sink=sink, scale=_kalman_scale(run, mask.grid))
    elements, domain = mask.codes, whole.domain(period)  # the elements count from 1 with no gap
    labels = pd.RangeIndex(1, run.domain.elements + 1, name="element")
    sectors, notes = [GriddedSector("flux", "scale", scaled, mask.grid, domain, elements, labels)], []
    # IMI counts the sink in its totals up to release 2.2, and so do we where the run file names the net flux.
    if sink and (folder.has_old_names or section.variable):
        sectors.append(GriddedSector("soil", "fixed", sink, mask.grid, domain, np.full_like(elements, -1), labels[:0]))
        notes.append("Emissions are net of the soil sink, which the elements do not scale.")
    elif sink:
        notes.append("Emissions are without the soil sink, which the elements do not scale.")
    interest = (elements >= 0) & (elements < run.domain.of_interest)
    emissions = Emissions(Recipe(sectors, Steps.of(None), period), range(1), prior, settings.gas, interest=interest)
    return emissions, [*notes, *emissions.notes()]


def _without_inventory(run: ImiRun, settings: Settings) -> str:
    """Say why there are no totals, which is an error if the run file counts on them."""
    if run.domain.is_cubed:
        reason = f"{run.folder.state_vector} is on GCHP's cubed sphere, on which only scale factors can be given"
    else:
        reason = (
            f"{run.folder.root} has no prior emissions for the period in hemco_prior_emis/OutputDir. "
            'Name them with inventory = "FILE.nc"'
        )
    section = settings.imi
    if settings.totals or (section and (section.inventory or section.variable or section.units or section.stamp)):
        raise InputError(f"The run file asks for emissions, but {reason}.")
    return f"There are no totals of emissions, since {reason}."


def _variables(path: Path) -> set[str]:
    with netcdf.opened(netcdf_files(path)[0]) as file:
        return set(file.variables)


def _period(run: ImiRun, inventory: Inventory, path: Path) -> Period:
    (start, end), line = run.period, inventory.timeline
    if line.is_timeless and None in (start, end):
        raise InputError(f"{path} does not say what period it is for. Add a start and an end under [state].")
    period = Period(np.datetime64(start or line.starts[0], "s"), np.datetime64(end or line.ends[-1], "s"))
    inventory.require(period, "the period")
    return period


def _kalman_scale(run: ImiRun, grid: Grid) -> Floats:
    scale = np.ones(grid.size)
    if (path := run.folder.kalman_scale) is not None:
        cells = run.domain.cells
        _, order = Grid.of(cells.lat.values, cells.lon.values, is_spherical=True)
        scale[order] = np.nan_to_num(run.domain.on_cells(path, "ScaleFactor").ravel(), nan=1.0)
    return scale

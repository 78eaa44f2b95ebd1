"""The true values of a run's totals, which only an invented world has."""

import numpy as np

from fipsdask.demo.folder import as_csv
from fipsdask.demo.world import World
from fipsdask.linalg.arrays import Floats
from fipsdask.pipeline.job import Job
from fipsdask.readers.paths import expand
from fipsdask.study.tables.totals import TotalsTable

NANO = 1e-9


def true_totals(job: Job, world: World) -> dict[str, Floats]:
    """Return the truth for each table of totals, or nothing if the run file was edited to be about other data."""
    settings, emissions = job.settings, job.built.emissions
    made = {as_csv(table) for table in world.observations.values()}
    read = {path.read_text("utf-8", "replace") for own in settings.observations for path in expand(own.files)}
    if emissions is None or not read or not read <= made or not set(emissions.sectors) <= set(world.truth):
        return {}
    if any(flux.size != emissions.grid.size for flux in world.truth.values()):
        return {}
    moles = {name: NANO * flux.ravel() * emissions.grid.areas for name, flux in world.truth.items()}
    found = {}
    for name, wanted in settings.totals.items():
        table = TotalsTable.open(wanted, emissions, settings.state.start)
        sums = [table.regions.shares @ sum(moles[sector] for sector in group) for group in table.groups]
        in_each_period = np.repeat(sums, len(table.periods), axis=0)  # since the true fluxes are steady
        found[name] = table.factor * in_each_period.ravel()
    return found

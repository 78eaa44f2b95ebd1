"""The problem of a run file's [imi] section."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from fipsdask.api import Independent, InputError, Problem
from fipsdask.building.built import Built
from fipsdask.building.emissions import Emissions
from fipsdask.building.inventory import Inventory
from fipsdask.building.recipe import Recipe
from fipsdask.building.sectors import Sector
from fipsdask.building.steps import Period, Steps
from fipsdask.building.unknowns import prior_of, with_unknown
from fipsdask.config import files
from fipsdask.config.assembled import Imi
from fipsdask.config.schema import RunFile
from fipsdask.readers.imi_errors import Errors
from fipsdask.readers.imi_output import Files
from fipsdask.readers.imi_problem import read_run
from fipsdask.readers.masks import Mask
from fipsdask.store.memo import FORGETFUL, Memo


def build(settings: Imi, workdir: Path | None = None, memo: Memo = FORGETFUL) -> Built:
    """A compressed K is unpacked under `workdir`. The `memo` spares opening orbit files that were seen before."""
    errors = Errors(**{field.name: getattr(settings, field.name) for field in fields(Errors)})
    run = read_run(settings.folder, errors, workdir, memo)
    arguments = dict(run.arguments)
    unknown = settings.prior_error_factor, "prior_error_factor"
    flux = prior_of(Independent(), settings.prior_error, 1.0, settings.lognormal, *unknown)
    arguments["prior_cov"] = arguments["prior_cov"] | {"flux": flux}
    arguments["obs_cov"] = with_unknown(arguments["obs_cov"], settings.obs_error_factor, "obs_error_factor")
    left_out = {("observations", reason): count for reason, count in run.left_out.items()}
    return Built(Problem(**arguments), left_out, "ppb", run.notes)


def with_emissions(built: Built, settings: RunFile) -> Built:
    """Give the elements their meaning as scale factors on an inventory, if there is one."""
    if (section := settings.imi) is None or section.inventory is None:
        return built
    mask = Mask.read(Files.find(section.folder).state_vector)
    described = files.Inventory.model_construct(
        files=[section.inventory], variable=section.variable, units=section.units, stamp=section.stamp
    )
    inventory, labels = Inventory.open(described, mask.grid, settings.gas), built.problem.prior.space["flux"]
    elements = np.append(labels.get_indexer(mask.names), -1)[mask.codes]
    line, state = inventory.timeline, settings.state
    if len(line.starts) == 1 and None in (state.start, state.end):
        raise InputError(
            f"{section.inventory} does not say what period it is for. Add a start and an end under [state]."
        )
    period = Period(np.datetime64(state.start or line.starts[0], "s"), np.datetime64(state.end or line.ends[-1], "s"))
    inventory.require(period, "the period")
    sector = Sector("flux", "scale", inventory, mask.grid, inventory.domain(period), elements, labels)
    recipe = Recipe([sector], Steps.of(None), period)
    emissions = Emissions(recipe, range(1), built.problem.prior, settings.gas)
    return replace(built, notes=[*built.notes, *emissions.notes()], emissions=emissions)

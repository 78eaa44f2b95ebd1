"""The units with which a run labels its results: the run file's, or else the problem's own."""

from fipsdask.errors import InputError
from fipsdask.model.inputs import units_by_block
from fipsdask.study.built import Built, Outline
from fipsdask.study.settings.results import Aggregate
from fipsdask.study.settings.schema import Settings
from fipsdask.study.tables.tables import Tables
from fipsdask.units import FLUX


def check(settings: Settings, outline: Outline) -> None:
    """Refuse before the solve what would fail after it."""
    units_by_block(settings.units.state, outline.state, "units.state")
    units_by_block(settings.units.observations, outline.observations, "units.observations")
    if settings.figures and (wanted := settings.figures.units):
        if outline.emissions is None:
            raise InputError("'units' under [figures] converts emissions, but this run has none. Use [units].")
        settings.gas.factor(wanted, FLUX, "The map of [figures]")


def state_units(settings: Settings, built: Built) -> dict[str, str]:
    """Return those of the state's blocks that have any."""
    space, gases = built.problem.prior.space, [] if built.rows is None else built.problem.given.obs.space.blocks
    offsets = {f"offset_{gas}" if gas in settings.gases else "offset": built.units_of(gas) for gas in gases}
    read = {block: own for block, own in offsets.items() if block in space.blocks}
    return read | built.problem.state_units | units_by_block(settings.units.state, space, "units.state")


def obs_units(settings: Settings, built: Built) -> dict[str, str]:
    space = built.problem.given.obs.space
    read = {block: own for block in space.blocks if (own := built.units_of(block))}
    return read | built.problem.obs_units | units_by_block(settings.units.observations, space, "units.observations")


def table_units(tables: Tables, built: Built) -> dict[str, str]:
    """Return those of the aggregates that have any. Weights and factors have units that nobody states."""
    found, known = {}, state_units(tables.settings, built)
    for name, W in tables.aggregates.items():
        own, shared = tables.settings.aggregates.get(name, Aggregate()), {known.get(block) for block in W.rows.blocks}
        is_plain = len(shared) == 1 and own.weights is None and own.factor == 1
        if units := own.units or (shared.pop() if is_plain else None):
            found[name] = units
    return found

"""A run is checked and planned before its cluster starts, and becomes a job once its files are read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.countries import Country
from fipsdask.errors import InputError, PlanError, within
from fipsdask.linalg.arrays import Floats
from fipsdask.model import aggregate
from fipsdask.model.names import suggestion
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.unknown import Parameters
from fipsdask.pipeline import labelling
from fipsdask.pipeline.bucket import output_for
from fipsdask.pipeline.forecast import memory
from fipsdask.pipeline.forecast.demand import Demand
from fipsdask.pipeline.forecast.plan import RunPlan
from fipsdask.pipeline.output import OWN, REPORT, Output, basis_file
from fipsdask.pipeline.placement import resources_of
from fipsdask.pipeline.products import derived, fluxie, rows
from fipsdask.pipeline.products.measures import Measure
from fipsdask.problem import Problem
from fipsdask.runtime.places import Store, free_bytes
from fipsdask.runtime.resources import Resources, in_bytes
from fipsdask.runtime.scratch import scratch_place
from fipsdask.solvers.planning.choice import LITTLE_DISK, fastest
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.planning.sizes import Sizes
from fipsdask.store.manifest import check_free, checksum
from fipsdask.study.built import Built, Outline
from fipsdask.study.fluxes.regions import Regions
from fipsdask.study.scenarios import folder_of
from fipsdask.study.settings.fluxes import AUTO
from fipsdask.study.settings.results import DrawSettings
from fipsdask.study.settings.schema import RunFile
from fipsdask.study.sources import Source, open_source
from fipsdask.study.tables import aggregates
from fipsdask.study.tables.tables import Tables

# Each of these keys gives a table of the same name.
REPORTS = ("gamma_sweep", "prediction", "checks", "cross_validation", "calibration", "worth", "resolution")


@dataclass(frozen=True)
class Prepared:
    """A run whose keys are right, and that fits its cluster and its output folder."""

    settings: RunFile
    source: Source
    tables: Tables
    held_out: list[Any]  # the groups of observations to cross-validate, as `by=` takes them
    plan: RunPlan  # from the sizes that are expected
    output: Output


@dataclass(frozen=True)
class Job:
    """A run's problem, and all that is to be computed from its posterior."""

    settings: RunFile
    source: Source
    built: Built
    aggregates: Mapping[str, Operator]
    shifts: Mapping[str, Floats]  # added to some aggregates
    units: Mapping[str, str]  # of some aggregates and derived quantities
    known: Mapping[str, Mapping[str, Country]]  # the countries in each table, by the mask's names
    is_group: Mapping[str, np.ndarray]  # whether each row of some totals is a group of regions
    countries: Regions | None  # the regions of the first totals that have a mask
    regions: Mapping[str, Regions]  # of each table of totals
    derived: Mapping[str, derived.Quantity]
    held_out: list[Any]
    plan: RunPlan
    output: Output
    truth: dict[str, Floats] = field(default_factory=dict)  # of some aggregates, to be shown. Only the demo knows it

    @property
    def problem(self) -> Problem:
        return self.built.problem

    @property
    def text(self) -> str:
        return self.settings.text


def prepare(settings: RunFile) -> Prepared:
    """Refuse whatever can be refused from labels and sizes, without reading H."""
    source, output = open_source(settings), output_for(settings)
    output.check([*settings.totals, *settings.aggregates], [])  # before a table of results is read as one of groups
    outline, resources = source.outline, resources_of(settings.cluster)
    if outline.gamma is not None:
        settings = settings.model_copy(update={"gamma": outline.gamma})
    if not outline.prior_cov.is_gaussian or outline.obs_cov.df is not None:
        settings = _for_sampling(settings)
    tables, sizes = Tables.open(settings, outline), outline.sizes(resources)
    grids = fluxie.names(settings, outline.emissions) if outline.emissions else []
    grids += [basis_file(name) for name, own in settings.sectors.items() if own.basis == AUTO]
    output.check(_table_names(settings, outline, tables), [REPORT, *grids, *["draws.nc"] * bool(settings.draws)])
    labelling.check(settings, outline)
    if source.store is not None:
        check_free(output.problem, "problem", overwrite=True)
    quantities = derived.build(settings.derived, tables.rows, _unknowns(outline.parameters), _measures(tables))
    _check_network(settings, outline, tables.rows)
    _check_simulations(settings, outline, sizes, tables.rows)
    _check_room(settings, sizes, [*tables.rows.values(), *(quantity.space for quantity in quantities.values())])
    plan, held_out = _planned(settings, sizes, resources), _held_out(settings, outline.observations)
    demand = Demand.of(outline, tables, quantities, held_out, source.unread(output.problem))
    memory.check_fits(memory.needs(settings, sizes, demand))
    return Prepared(settings, source, tables, held_out, RunPlan.of(plan, settings, demand), output)


def job_for(prepared: Prepared, built: Built, resumed: str = "auto") -> Job:
    """A run that is `resumed` keeps the method that it had, since another would give other draws."""
    settings, tables, resources = prepared.settings, prepared.tables, prepared.plan.resources
    plan = _planned(settings, sizes := Sizes.of(built.problem, resources), resources)
    if resumed not in ("auto", plan.method):
        plan = _planned(settings := settings.model_copy(update={"method": resumed}), sizes, resources)
    weights = {name: tables.weights(name, built) for name in tables.rows}
    spaces = {name: W.rows for name, (W, _) in weights.items()}
    measures = _measures(tables) | {name: Measure(own) for name, own in labelling.table_units(tables, built).items()}
    quantities = derived.build(settings.derived, spaces, _unknowns(built.problem.parameters), measures)
    known = {name: table.regions.known for name, table in tables.totals.items()}
    for name, quantity in quantities.items():
        measures[name] = quantity.measure
        known[name] = next((known[of] for of, _ in quantity.operands if known.get(of)), {})
    return Job(
        settings,
        prepared.source,
        replace(built, notes=tables.notes(built)),
        aggregates={name: W for name, (W, _) in weights.items()},
        shifts={name: shift for name, (_, shift) in weights.items() if shift is not None},
        units={name: measure.units for name, measure in measures.items() if measure.units},
        known=known,
        is_group={name: table.is_group for name, table in tables.totals.items()},
        countries=tables.countries,
        regions={name: table.regions for name, table in tables.totals.items()},
        derived=quantities,
        held_out=prepared.held_out,
        plan=RunPlan.of(plan, settings, prepared.plan.demand),
        output=prepared.output,
    )


def workdir_of(settings: RunFile) -> Store:
    """Return the folder of the checkpoints. Several outputs may share a workdir, so each has its own there."""
    if settings.workdir is None:
        return settings.output / OWN
    return settings.workdir / f"fipsdask-{checksum(str(settings.output))}"


def checkpoints_of(settings: RunFile) -> Store:
    return folder_of(settings.scenario, workdir_of(settings)) / "checkpoints"


def _measures(tables: Tables) -> dict[str, Measure]:
    return {
        name: Measure(own.settings.units, 1 / own.factor, str(own.regions.names.name) if own.settings.groups else None)
        for name, own in tables.totals.items()
    }


def _check_network(settings: RunFile, outline: Outline, known: Collection[str]) -> None:
    """Refuse now what [worth] and [resolution] could only fail on after the solve."""
    for key, section in {"worth": settings.worth, "resolution": settings.resolution}.items():
        for name in (section and section.tables) or []:
            if name not in known:
                raise InputError(f"In [{key}]: There is no table {name!r}. {suggestion(name, known)}")
    if settings.worth is not None:
        with within("worth"):
            space = outline.observations
            aggregates.read_groups(settings.worth, space, list(space.blocks))
            if settings.worth.count and (outline.parameters or not settings.footprints):
                raise InputError("'count' needs [[footprints]], and errors and priors without an 'unknown'. Remove it.")


def _planned(settings: RunFile, sizes: Sizes, resources: Resources) -> Plan:
    scratch = scratch_place(settings.workdir or settings.output)
    return fastest(sizes, settings.method, resources, scratch, checkpoints_of(settings))


def _for_sampling(settings: RunFile) -> RunFile:
    """A sampled posterior may be skewed, so its tables always have quantiles."""
    for key in ("gamma_sweep", "worth"):
        if getattr(settings, key) is not None:
            raise InputError(
                f"Only a Gaussian posterior gives {key!r}, and with a lognormal or bounded prior or Student-t errors "
                "this one is sampled. Remove the key."
            )
    return settings.model_copy(update={"draws": settings.draws or DrawSettings()})


def _table_names(settings: RunFile, outline: Outline, wanted: Tables) -> list[str]:
    """Return the name of every table. They must differ in more than case, which Windows and macOS ignore."""
    tables = [
        *((name, f"[totals.{name}]") for name in wanted.totals),
        *((name, f"[aggregates.{name}]") for name in wanted.aggregates),
        *((name, f"[derived.{name}]") for name in settings.derived),
        *((name, f"the key {name!r}") for name in REPORTS if getattr(settings, name) is not None),
        *((name, "the validation") for name in ("validation", "validation_scores") if settings.has_validation),
        *((name, "[worth]") for name in ("candidates", "design") if settings.worth),
        *([("dofs", "[resolution]")] if settings.resolution else []),
        *([("scenarios", "the comparison of the scenarios")] if settings.scenarios else []),
        *([("outliers", "the Student-t errors")] if outline.obs_cov.df is not None else []),
        *([("unknowns", "the problem's Unknowns")] if outline.parameters else []),
    ]
    owners: dict[str, str] = {}
    for name, owner in tables:
        if (first := owners.setdefault(name.casefold(), owner)) != owner:
            raise InputError(f"Both {first} and {owner} would write {name}.csv. Rename {first}.")
    return [name for name, _ in tables]


def _unknowns(parameters: Parameters) -> dict[str, Space]:
    """Return the labels of each Unknown's numbers."""
    spaces = {}
    for name, unknown in parameters.unknowns.items():
        labels = [parameters[k].label for k in parameters.positions(name)]
        spaces[name] = Space({name: rows.SINGLE if unknown.by is None else pd.Index(labels, name=unknown.by)})
    return spaces


def _held_out(settings: RunFile, space: Space) -> list[Any]:
    if settings.cross_validation is None:
        return []
    with within("cross_validation"):
        keys, _ = aggregates.read_groups(settings.cross_validation, space, list(space.blocks))
        aggregate.sum(space, keys)  # which fails if a table lacks labels
    return keys


def _check_room(settings: RunFile, sizes: Sizes, tables: Iterable[Space]) -> None:
    """Every draw of every row of the tables goes through the scratch folder, on its way to a quantile."""
    if settings.draws is None:
        return
    predicted = sizes.observations * len(settings.prediction.noise) if settings.prediction else 0
    count, size = settings.draws.count, predicted + sum(map(len, tables))
    free = free_bytes(place := settings.workdir or settings.output)
    if 8 * count * size > max(free, LITTLE_DISK):
        raise PlanError(
            f"{count:,} draws of {size:,} rows need {in_bytes(8 * count * size)}, but {place} has {in_bytes(free)} "
            "free. Lower 'count' under [draws], ask for smaller tables, or give another 'workdir'."
        )


def _check_simulations(settings: RunFile, outline: Outline, sizes: Sizes, known: Collection[str]) -> None:
    """Refuse now what could only fail after the solve."""
    if sizes.indefinite and (settings.draws or settings.calibration):
        raise InputError(
            f"The {sizes.indefinite[0]} is not positive semidefinite, so nothing can be drawn. "
            "Repair it, or remove [draws] and the sections that need draws."
        )
    flat = [name for name, unknown in outline.parameters.unknowns.items() if unknown.is_flat]
    improper = [*outline.prior_cov.blocks_of("flat", outline.state), *flat]
    for key, draws_prior in {
        "[calibration]": settings.calibration is not None,
        "'prior' in checks.against": settings.checks is not None and "prior" in settings.checks.against,
    }.items():
        if improper and draws_prior:
            raise InputError(
                f"The prior of {improper[0]!r} is Flat(), so it cannot be drawn from. "
                f"Give it a proper prior, or remove {key}."
            )
    if settings.calibration is not None:
        for name in settings.calibration.aggregates or []:
            if name not in known:
                raise InputError(f"In [calibration]: There is no aggregate {name!r}. {suggestion(name, known)}")

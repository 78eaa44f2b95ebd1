"""Everything that can be checked before a cluster starts."""

import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from fipsdask.api import InputError, Operator, Plan, PlanError, Problem, Space, aggregate, plan
from fipsdask.linalg.arrays import Floats
from fipsdask.model.names import suggestion
from fipsdask.pipeline import derived, rows
from fipsdask.pipeline.output import REPORT, Output
from fipsdask.pipeline.placement import resources_of
from fipsdask.runtime.resources import Resources, in_bytes
from fipsdask.runtime.scratch import nearest_existing
from fipsdask.solvers.planning.choice import LITTLE_DISK
from fipsdask.store.manifest import check_free
from fipsdask.study.built import Built
from fipsdask.study.settings.files import Totals
from fipsdask.study.settings.schema import Aggregate, Draws, RunFile
from fipsdask.study.settings.text import within
from fipsdask.study.sources import Source, open_source
from fipsdask.study.tables import aggregates, totals
from fipsdask.study.tables.periods import Calendar

# Each of these keys gives a table of the same name.
REPORTS = ("gamma_sweep", "prediction", "checks", "cross_validation", "calibration")


@dataclass(frozen=True)
class Job:
    settings: RunFile
    source: Source
    built: Built
    aggregates: Mapping[str, Operator]
    shifts: Mapping[str, Floats]  # added to some aggregates
    units: Mapping[str, str]  # of some aggregates
    countries: totals.Regions | None  # the regions of the first totals that have a mask
    derived: Mapping[str, derived.Quantity]
    held_out: list[Any]  # the groups of observations to cross-validate, as `by=` takes them
    plan: Plan
    output: Output

    @property
    def problem(self) -> Problem:
        return self.built.problem

    @property
    def text(self) -> str:
        return self.settings.text


def prepare(settings: RunFile) -> Job:
    """Return a job that fits its cluster and its output folder. H is not read, so the problem may be a draft."""
    source = open_source(settings)
    return job_for(settings, source, source.draft, resources_of(settings.cluster))


def job_for(settings: RunFile, source: Source, built: Built, size: Resources) -> Job:
    problem, emissions, output = built.problem, built.emissions, Output(settings.output, settings.inputs)
    if built.gamma is not None:
        settings = settings.model_copy(update={"gamma": built.gamma})
    if len(problem.prior_cov.lognormal):
        settings = _for_lognormal(settings)
    wanted, plain = settings.totals, settings.aggregates
    if emissions is not None and not wanted and "total" not in plain:
        wanted = {"total": Totals()}
    is_default = not wanted and not plain
    plain = {"total": Aggregate()} if is_default else plain
    grids = ["fluxes.nc", *["mole_fractions.nc"] * bool(settings.footprints)] if emissions else []
    output.check(_table_names(settings, problem, wanted, plain), [REPORT, *grids, *["draws.nc"] * bool(settings.draws)])
    if source.store is not None:
        check_free(output.problem, "problem", overwrite=True)
    operators, shifts, countries, notes = {}, {}, None, list(built.notes)
    for name, one in wanted.items():
        assert emissions is not None
        with within(f"totals.{name}"):
            regions = totals.regions_of(one, emissions)
            operators[name], shifts[name] = totals.build(one, regions, emissions, settings.state.start)
        countries = countries or (regions if one.mask else None)
        if regions.partial:
            notes.append(f"The table {name} counts only what lies on the grid, which by area is {regions.partial}.")
        for part in totals.partial_periods(one, emissions.recipe.period, settings.state.start):
            notes.append(f"In the table {name}, one period is a mean over only {part}.")
    calendar = Calendar.of(settings, built)
    for name, other in plain.items():
        with within(f"aggregates.{name}"):
            operators[name] = aggregates.build(other, problem.prior.space, calendar)
        if calendar and other.statistic == "sum" and any(map(calendar.overhangs, operators[name].rows.blocks)):
            notes.append(f"The table {name} sums whole steps, also those that lie only partly in the period.")
    built = replace(built, notes=list(dict.fromkeys(notes)))
    if is_default and built.interest is not None:
        region = Space({"flux": pd.Index(["region of interest"], name="region")})
        operators["total"] = Operator(1.0 * built.interest[None], region, problem.prior.space)
    quantities = derived.build(settings.derived, {name: W.rows for name, W in operators.items()}, _unknowns(problem))
    _check_simulations(settings, problem, operators)
    _check_room(settings, problem, [*(W.rows for W in operators.values()), *(q.space for q in quantities.values())])
    chosen = plan(
        problem,
        settings.method,
        workers=size.workers,
        memory=size.memory,
        threads=size.threads,
        workdir=settings.workdir or settings.output,
    )
    units, held_out = {name: one.units for name, one in wanted.items()}, _held_out(settings, problem)
    return Job(settings, source, built, operators, shifts, units, countries, quantities, held_out, chosen, output)


def _for_lognormal(settings: RunFile) -> RunFile:
    """Its intervals are skewed, so its tables always have quantiles."""
    for key in ("gamma_sweep", "cross_validation"):
        if getattr(settings, key) is not None:
            raise InputError(f"Only a Gaussian posterior gives {key!r}, and the prior is lognormal. Remove the key.")
    return settings.model_copy(update={"draws": settings.draws or Draws()})


def _table_names(settings: RunFile, problem: Problem, wanted: Iterable[str], plain: Iterable[str]) -> list[str]:
    """Return the name of every table. They must differ in more than case, which Windows and macOS ignore."""
    tables = [
        *((name, f"[totals.{name}]") for name in wanted),
        *((name, f"[aggregates.{name}]") for name in plain),
        *((name, f"[derived.{name}]") for name in settings.derived),
        *((name, f"the key {name!r}") for name in REPORTS if getattr(settings, name) is not None),
        *([("unknowns", "the problem's Unknowns")] if problem.parameters else []),
    ]
    owners: dict[str, str] = {}
    for name, owner in tables:
        if (first := owners.setdefault(name.casefold(), owner)) != owner:
            raise InputError(f"Both {first} and {owner} would write {name}.csv. Rename {first}.")
    return [name for name, _ in tables]


def _unknowns(problem: Problem) -> dict[str, Space]:
    """Return the labels of each Unknown's numbers."""
    parameters, spaces = problem.parameters, {}
    for name, unknown in parameters.unknowns.items():
        labels = [parameters[k].label for k in parameters.positions(name)]
        spaces[name] = Space({name: rows.SINGLE if unknown.by is None else pd.Index(labels, name=unknown.by)})
    return spaces


def _held_out(settings: RunFile, problem: Problem) -> list[Any]:
    if settings.cross_validation is None:
        return []
    space = problem.given.obs.space
    with within("cross_validation"):
        keys, _ = aggregates.read_groups(settings.cross_validation, space, list(space.blocks))
        aggregate.sum(space, keys)  # which fails if a table lacks labels
    return keys


def _check_room(settings: RunFile, problem: Problem, tables: Iterable[Space]) -> None:
    """Every draw of every row of the tables goes through the scratch folder, on its way to a quantile."""
    if settings.draws is None:
        return
    predicted = len(problem.obs) * len(settings.prediction.noise) if settings.prediction else 0
    count, size = settings.draws.count, predicted + sum(map(len, tables))
    free = shutil.disk_usage(place := nearest_existing(settings.workdir or settings.output)).free
    if 8 * count * size > max(free, LITTLE_DISK):
        raise PlanError(
            f"{count:,} draws of {size:,} rows need {in_bytes(8 * count * size)}, but {place} has {in_bytes(free)} "
            "free. Lower 'count' under [draws], ask for smaller tables, or give another 'workdir'."
        )


def _check_simulations(settings: RunFile, problem: Problem, known: Collection[str]) -> None:
    """Refuse now what could only fail after the solve."""
    if problem.indefinite and (settings.draws or settings.calibration):
        raise InputError(
            f"The {problem.indefinite[0]} is not positive semidefinite, so nothing can be drawn. "
            "Repair it, or remove [draws] and the sections that need draws."
        )
    for key, draws_prior in {
        "[calibration]": settings.calibration is not None,
        "'prior' in checks.against": settings.checks is not None and "prior" in settings.checks.against,
    }.items():
        if problem.improper and draws_prior:
            raise InputError(
                f"The prior of {problem.improper[0]!r} is Flat(), so it cannot be drawn from. "
                f"Give it a proper prior, or remove {key}."
            )
    if settings.calibration is not None:
        for name in settings.calibration.aggregates or []:
            if name not in known:
                raise InputError(f"In [calibration]: There is no aggregate {name!r}. {suggestion(name, known)}")

"""Put a problem together from a survey and the facts of its footprints."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Sparse
from fipsdask.model.covariances.blockwise import as_model
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.labels import counted
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.readers.footprint_files.catalog import places
from fipsdask.readers.footprint_files.edges import EDGES
from fipsdask.study import sizes
from fipsdask.study.built import Built, Outline
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints import covariances
from fipsdask.study.footprints.baselines import completed
from fipsdask.study.footprints.ingest import ingest, sampled
from fipsdask.study.footprints.signals import with_regions
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.settings.output import OWN
from fipsdask.study.settings.text import within
from fipsdask.study.steps import Period, Steps

logger = logging.getLogger(__name__)

EDGE_NAMES = ("north", "east", "south", "west")
SHORT_LIVED = ("rn", "ch3i", "hfo", "hcfo")


@dataclass(frozen=True)
class Elements:
    """A block of the state. One of the background has, for each observation, some columns and their entries."""

    labels: pd.Index
    prior: Floats
    spread: Any = None
    columns: Ints | None = None
    entries: Floats | None = None
    notes: Sequence[str] = ()


def outline(survey: Survey) -> Outline:
    """Return the labels and the sizes to expect, if every footprint turns out like the few that are sampled."""
    reach, row_entries = sampled(survey)
    rows = _observed(survey).assign(signal=1.0, **dict.fromkeys(EDGES, 0.0))
    _explain_emptiness(survey, rows, survey.left_out)
    times = rows["time"].to_numpy("M8[s]")
    blocks, emissions = _state(survey, rows, np.append(times, times - reach))
    observed, errors = _errors(survey, rows)
    prior_cov = as_model({name: block.spread for name, block in blocks.items()}, "prior_cov")
    return Outline.expected(emissions, prior_cov.build(emissions.prior.space), errors.build(observed), row_entries)


def assemble(survey: Survey, store: Path, is_shared: bool) -> Built:
    """Read the footprints into a store, and return the problem. Posteriors may refer to a store that `is_shared`."""
    survey = with_regions(survey, store.parent / OWN / "signals")
    ingested = ingest(survey, store)
    rows, left_out = _usable(survey, _observed(survey).join(ingested.facts))
    notes = _explain_emptiness(survey, rows, left_out) or list(_notes(survey, rows, left_out))
    times = rows[["earliest", "latest"]].dropna().to_numpy(np.int64).ravel().astype("M8[s]")
    (blocks, emissions), (observed, errors) = _state(survey, rows, times), _errors(survey, rows)
    added = sparse.hstack([_entries(block, len(rows)) for block in blocks.values()], format="csr")
    forward = ingested.forward(rows["row"].to_numpy(), emissions, added, is_shared)
    offset = rows["rest"] + rows["background"] + (0.0 if "boundary" in blocks else rows[list(EDGES)].sum(axis=1))
    problem = Problem(
        emissions.prior,
        {name: block.spread for name, block in blocks.items()},
        Vector(rows["value"].to_numpy(), observed),
        errors,
        Operator(forward, observed, emissions.prior.space),
        offset.to_numpy(),
    )
    if not len(rows):
        logger.warning("%s", survey.settings.worded(notes[0]))
    notes += [*emissions.notes(), *(note for block in blocks.values() for note in block.notes)]
    return Built(problem, +left_out, survey.settings.obs_units, notes, emissions)


def _state(survey: Survey, rows: pd.DataFrame, seen: np.ndarray) -> tuple[dict[str, Elements], Emissions]:
    """Return the state's blocks, in the steps of the period and of the times that footprints have `seen`."""
    recipe = survey.recipe
    sizes.check_state(recipe, seen)
    steps, reported = recipe.steps.at(seen), recipe.steps.over(survey.period)
    numbers = range(steps.min(initial=reported.start), steps.max(initial=reported[-1]) + 1)
    blocks = dict(_sectors(survey, numbers)) | dict(_backgrounds(survey, rows))
    if not blocks:
        raise InputError("There is nothing to solve for: every sector is fixed, and the background has no elements.")
    space = Space({name: block.labels for name, block in blocks.items()})
    prior = Vector(np.concatenate([block.prior for block in blocks.values()]), space)
    emissions = Emissions(recipe, numbers, prior, survey.settings.gas)
    for sector in recipe.sectors:
        if sector.count:  # whose stds can depend on its totals
            with within(f"sectors.{sector.name}"):
                spread, notes = covariances.of_sector(survey.settings, sector, emissions)
            blocks[sector.name] = replace(blocks[sector.name], spread=spread, notes=notes)
    return blocks, emissions


def _errors(survey: Survey, rows: pd.DataFrame) -> tuple[Space, CovarianceModel]:
    settings = survey.settings
    levels = ["site", "time", *(["lat", "lon"] if rows.duplicated(["site", "time"]).any() else [])]
    with within("errors"):
        errors = covariances.of_observations(settings.errors, rows, settings.obs_units)
    return Space({str(settings.species): pd.MultiIndex.from_frame(rows[levels])}), errors


def _explain_emptiness(survey: Survey, rows: pd.DataFrame, left_out: Counter[tuple[str, str]]) -> list[str]:
    if len(rows):
        return []
    paths = [survey.files[number].path for number in survey.receptors["file"].unique()]
    return [survey.offered.explain(survey.settings, survey.period, paths or [survey.files[0].path], left_out)]


def _notes(survey: Survey, rows: pd.DataFrame, left_out: Counter[tuple[str, str]]) -> Iterator[str]:
    yield f"{counted(int(rows['count'].sum()), 'observation')} averaged to {counted(len(rows), 'footprint')}."
    if any(survey.files[number].is_resolved for number in rows["file"].unique()):
        yield "The time-resolved footprints are used. For the integrated ones, set time_resolved = false."
        if lost := left_out["footprints", "holds only fills"]:
            yield (
                f"The time-resolved values are only fills in {counted(lost, 'footprint')}, which the run leaves out. "
                "The integrated ones would serve all receptors, but cannot see the daily cycle of the fluxes."
            )
    if rows["lifetime"].isna().all() and gases.key(survey.settings.species).startswith(SHORT_LIVED):
        logger.warning(
            "%s is short-lived, but the footprints state no decay, so its emissions come out too low. "
            "Give footprints that were made for it.",
            survey.settings.species,
        )
    if "prior_terms" in rows and rows["prior_terms"].any():
        terms = f"{rows['prior_terms'].mean():.4g} {survey.settings.obs_units}"
        yield f"Columns are shown as retrieved. Their background holds the retrieval's prior terms, {terms} on average."
    if rows["lifetime"].notna().any() and survey.baselines is None:
        yield "The gas is short-lived. Its background is taken as it arrives at the site, with no further loss."


def _observed(survey: Survey) -> pd.DataFrame:
    """Return all that the survey knows of each receptor that has observations, in the order of their labels."""
    rows = survey.observed.join(survey.receptors.drop(columns="site"))
    # Heights go into the names of towers with several inlets, and not into those of aircraft.
    is_tower = rows.groupby("site")["lat"].transform("nunique") <= 1
    rows["site"] = places(rows.assign(height=rows["height"].where(is_tower)))
    if survey.baselines is not None:
        with within("background.boundary"):
            survey.baselines.require(rows["time"].to_numpy())
    return rows.sort_values(["site", "time", "lat", "lon"])


def _usable(survey: Survey, rows: pd.DataFrame) -> tuple[pd.DataFrame, Counter[tuple[str, str]]]:
    """Leave out the receptors whose footprints turned out to be of no use."""
    left_out = survey.left_out.copy()
    if survey.baselines is not None:
        with within("background.boundary"):
            rows[list(EDGES)] = completed(rows, survey.files)
    for reason, is_lost in {
        "holds only fills": rows["is_missing"] > 0,
        "has no boundary values": rows[list(EDGES)].isna().any(axis=1),
    }.items():
        lost = rows[is_lost[rows.index]]
        left_out["footprints", reason] += len(lost)
        left_out["observations", f"its footprint {reason}"] += int(lost["count"].sum())
        rows = rows.drop(lost.index)
    if len(beyond := rows[rows["uncovered"] > 0]):
        row = beyond.iloc[0]
        sector, span = survey.recipe.sectors[int(row["uncovered"]) - 1], row[["earliest", "latest"]].to_numpy(np.int64)
        with within(f"sectors.{sector.name}"):
            raise sector.inventory.lacks(
                f"{Period(*span.astype('M8[s]'))}, which {survey.files[row['file']].path} sees"
            )
    return rows, left_out


def _sectors(survey: Survey, numbers: range) -> Iterator[tuple[str, Elements]]:
    steps, period = survey.recipe.steps, survey.period
    times = pd.DatetimeIndex(steps.starts(np.array(numbers), period), name="time")
    for sector in survey.recipe.sectors:
        if sector.count:
            prior = np.concatenate([sector.prior(steps.period(number, period)) for number in numbers])
            yield sector.name, Elements(_each_time(times, sector.labels), prior)


def _each_time(times: pd.Index, labels: pd.Index) -> pd.MultiIndex:
    own = labels if isinstance(labels, pd.MultiIndex) else pd.MultiIndex.from_arrays([labels])
    codes = [np.repeat(np.arange(len(times)), len(own)), *(np.tile(codes, len(times)) for codes in own.codes)]
    return pd.MultiIndex([times, *own.levels], codes, names=["time", *own.names])


def _backgrounds(survey: Survey, rows: pd.DataFrame) -> Iterator[tuple[str, Elements]]:
    """Yield the background's elements, for the steps and sites that have observations."""
    section, start = survey.settings.background, survey.settings.state.start
    assert section is not None

    def starts(step: Any) -> np.ndarray:
        steps = Steps.of(step, start)
        return steps.starts(steps.at(rows["time"].to_numpy()), survey.period)

    if len(rows) and section.boundary is not None and section.boundary.std is not None:
        codes, times = pd.factorize(pd.DatetimeIndex(starts(section.boundary.step)), sort=True)
        labels = _each_time(times, pd.Index(EDGE_NAMES, name="edge"))
        with within("background.boundary"):
            spread = covariances.of_background(section.boundary, "boundary", None)
        columns = len(EDGES) * codes[:, None] + np.arange(len(EDGES))
        yield "boundary", Elements(labels, np.ones(len(labels)), spread, columns, rows[list(EDGES)].to_numpy())
    if len(rows) and section.offsets is not None:
        keys = {"time": starts(section.offsets.step)} | ({"site": rows["site"]} if section.offsets.by_site else {})
        groups = pd.DataFrame(keys).groupby(list(keys))
        with within("background.offsets"):
            spread = covariances.of_background(section.offsets, "offset", survey.settings.obs_units)
        columns, entries = groups.ngroup().to_numpy()[:, None], rows[["kernel_sum"]].fillna(1.0).to_numpy()
        yield "offset", Elements(groups.size().index, np.zeros(groups.ngroups), spread, columns, entries)


def _entries(block: Elements, height: int) -> Sparse:
    if block.columns is None or block.entries is None:
        return sparse.csr_array((height, len(block.labels)))
    starts = np.arange(height + 1) * block.columns.shape[1]
    return sparse.csr_array((block.entries.ravel(), block.columns.ravel(), starts), (height, len(block.labels)))

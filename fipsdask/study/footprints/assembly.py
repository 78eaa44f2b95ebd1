"""Put a problem together from a survey and the facts of its footprints."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.api import InputError, Operator, Problem, Space, Vector
from fipsdask.linalg.arrays import Floats, Ints, Sparse, even_edges, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.labels import counted
from fipsdask.model.matrices import BLOCK_BYTES, Matrix, MatrixSize, arrange
from fipsdask.model.row_pass import Checked
from fipsdask.readers.footprint_files.catalog import places
from fipsdask.readers.footprint_files.edges import EDGES
from fipsdask.store.forward import StoredForward
from fipsdask.study import sizes
from fipsdask.study.built import Built
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.footprints import covariances
from fipsdask.study.footprints.baselines import completed
from fipsdask.study.footprints.ingest import Ingested, sampled
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.settings.text import within
from fipsdask.study.steps import Period, Steps

logger = logging.getLogger(__name__)

EDGE_NAMES = ("north", "east", "south", "west")


@dataclass(frozen=True)
class Elements:
    """A block of the state. One of the background has, for each observation, some columns and their entries."""

    labels: pd.Index
    prior: Floats
    spread: Any
    columns: Ints | None = None
    entries: Floats | None = None


@dataclass(frozen=True, eq=False)
class Unread(Checked):
    """Stands in for an H of which only the size is known."""

    height: int
    width: int
    row_entries: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def weight(self) -> MatrixSize:
        entries = self.height * self.row_entries
        return MatrixSize(entries, 12 * entries, min(12 * entries, BLOCK_BYTES))

    @property
    def bands(self) -> Ints:
        return np.array(even_edges(self.height, self.block_height))

    def load_band(self, band: int) -> Block:
        raise InputError("The footprints have not been read yet.")


def draft(survey: Survey) -> Built:
    """Return a problem of about the right size, on which a run can be checked and planned."""
    facts, entries = sampled(survey)
    facts["exited"] = survey.observed["kernel_sum"].fillna(1.0)
    return _assemble(survey, facts, lambda rows, emissions, added: Unread(len(rows), added.shape[1], entries))


def assemble(survey: Survey, ingested: Ingested, store: Path) -> Built:
    def forward(rows: Ints, emissions: Emissions, added: Sparse) -> Matrix:
        edges = offsets([block["rows"] for block in ingested.blocks])
        used, ranks = np.unique(np.searchsorted(edges, rows, "right") - 1, return_inverse=True)
        blocks = [dict(ingested.blocks[k]) for k in used]
        for block in blocks:
            block["moves"] = emissions.moves(*block.pop("steps"))
        starts = offsets([block["rows"] for block in blocks])
        rows = rows - edges[used][ranks] + starts[ranks]
        places = added.tocoo()
        added = sparse.csr_array((places.data, (rows[places.row], places.col)), (starts[-1], added.shape[1]))
        return arrange(StoredForward(store, blocks, added.shape[1], True, added if added.nnz else None), rows)

    built = _assemble(survey, ingested.facts, forward)
    if not len(built.problem.obs):
        logger.warning(built.notes[0])
    return built


def _assemble(survey: Survey, facts: pd.DataFrame, forward: Callable[[Ints, Emissions, Sparse], Matrix]) -> Built:
    settings, recipe = survey.settings, survey.recipe
    rows, left_out = _rows(survey, facts)
    notes = list(_notes(survey, rows, left_out))
    times = rows[["earliest", "latest"]].dropna().to_numpy(np.int64).ravel().astype("M8[s]")
    sizes.check_state(recipe, times)
    seen, reported = recipe.steps.at(times), recipe.steps.over(survey.period)
    numbers = range(seen.min(initial=reported.start), seen.max(initial=reported[-1]) + 1)
    blocks = dict(_sectors(survey, numbers)) | dict(_backgrounds(survey, rows))
    if not blocks:
        raise InputError("There is nothing to solve for: every sector is fixed, and the background has no elements.")
    space = Space({name: block.labels for name, block in blocks.items()})
    prior = Vector(np.concatenate([block.prior for block in blocks.values()]), space)
    added = sparse.hstack([_entries(block, len(rows)) for block in blocks.values()], format="csr")
    emissions = Emissions(recipe, numbers, prior, settings.gas)
    levels = ["site", "time", *(["lat", "lon"] if rows.duplicated(["site", "time"]).any() else [])]
    observed = Space({str(settings.species): pd.MultiIndex.from_frame(rows[levels])})
    with within("errors"):
        errors = covariances.of_observations(settings.errors, rows, settings.obs_units)
    offset = rows["rest"] + rows["background"] + (0.0 if "boundary" in blocks else rows[list(EDGES)].sum(axis=1))
    problem = Problem(
        prior,
        {name: block.spread for name, block in blocks.items()},
        Vector(rows["value"].to_numpy(), observed),
        errors,
        Operator(forward(rows["row"].to_numpy(), emissions, added), observed, space),
        offset.to_numpy(),
    )
    return Built(problem, +left_out, settings.obs_units, [*notes, *emissions.notes()], emissions)


def _notes(survey: Survey, rows: pd.DataFrame, left_out: Counter[tuple[str, str]]) -> Iterator[str]:
    if not len(rows):
        paths = [survey.files[number].path for number in survey.receptors["file"].unique()]
        yield survey.offered.explain(survey.settings, survey.period, paths or [survey.files[0].path], left_out)
        return
    yield f"{counted(int(rows['count'].sum()), 'observation')} averaged to {counted(len(rows), 'footprint')}."
    if any(survey.files[number].is_resolved for number in rows["file"].unique()):
        yield "The time-resolved footprints are used. For the integrated ones, set time_resolved = false."
    if "prior_terms" in rows and rows["prior_terms"].any():
        terms = f"{rows['prior_terms'].mean():.4g} {survey.settings.obs_units}"
        yield f"Columns are shown as retrieved. Their background holds the retrieval's prior terms, {terms} on average."
    if rows["lifetime"].notna().any() and survey.baselines is None:
        yield "The gas is short-lived. Its background is taken as it arrives at the site, with no further loss."


def _rows(survey: Survey, facts: pd.DataFrame) -> tuple[pd.DataFrame, Counter[tuple[str, str]]]:
    """Return all that is known of each receptor that is used, in the order of their labels."""
    rows = survey.observed.join(survey.receptors.drop(columns="site")).join(facts)
    # Heights go into the names of towers with several inlets, and not into those of aircraft.
    is_tower = rows.groupby("site")["lat"].transform("nunique") <= 1
    rows["site"] = places(rows.assign(height=rows["height"].where(is_tower)))
    left_out = survey.left_out.copy()
    if survey.baselines is not None:
        with within("background.boundary"):
            survey.baselines.require(rows["time"].to_numpy())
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
    return rows.sort_values(["site", "time", "lat", "lon"]), left_out


def _sectors(survey: Survey, numbers: range) -> Iterator[tuple[str, Elements]]:
    steps, period = survey.recipe.steps, survey.period
    times = pd.DatetimeIndex(steps.starts(np.array(numbers), period), name="time")
    for sector in survey.recipe.sectors:
        if sector.count:
            prior = np.concatenate([sector.prior(steps.period(number, period)) for number in numbers])
            with within(f"sectors.{sector.name}"):
                spread = covariances.of_sector(survey.settings.sectors[sector.name], sector, prior)
            yield sector.name, Elements(_each_time(times, sector.labels), prior, spread)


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

"""The background's elements of the state: factors on the boundary's edges, and offsets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import within
from fipsdask.linalg.arrays import Floats, Sparse
from fipsdask.readers.footprint_files.edges import EDGES
from fipsdask.study.footprints import covariances
from fipsdask.study.footprints.survey import Survey
from fipsdask.study.observations.filters import LeftOut, without
from fipsdask.study.settings.background import Offsets
from fipsdask.study.steps import Steps

EDGE_NAMES = ("north", "east", "south", "west")
BORROWED = (
    "The offsets have a flat prior, so a site that is held out takes the mean of the fitted sites' offsets in each "
    "step. Its prior series has those fitted offsets too."
)


@dataclass(frozen=True)
class Elements:
    """A block of the state. One of the background has its columns of H as `entries`, for the rows of its gas."""

    labels: pd.Index
    prior: Floats
    spread: Any = None
    entries: Sparse | None = None
    notes: Sequence[str] = ()


def each_time(times: pd.Index, labels: pd.Index) -> pd.MultiIndex:
    own = labels if isinstance(labels, pd.MultiIndex) else pd.MultiIndex.from_arrays([labels])
    codes = [np.repeat(np.arange(len(times)), len(own)), *(np.tile(codes, len(times)) for codes in own.codes)]
    return pd.MultiIndex([times, *own.levels], codes, names=["time", *own.names])


def backgrounds(survey: Survey, rows: pd.DataFrame) -> Iterator[tuple[str, Elements]]:
    """Yield the elements of one gas, for the steps and sites that have observations.

    Those that only held-out rows see leave the fit as it is, and follow their prior given the others.
    """
    section = survey.settings.background
    assert section is not None
    if len(rows) and section.boundary is not None and section.boundary.std is not None:
        codes, times = pd.factorize(_starts(survey, rows, section.boundary.step), sort=True)
        name, labels = survey.settings.named("boundary"), each_time(times, pd.Index(EDGE_NAMES, name="edge"))
        with within(survey.settings.section("background.boundary")):
            spread = covariances.of_background(section.boundary, name, None)
        columns = len(EDGES) * codes[:, None] + np.arange(len(EDGES))
        parts = rows[list(EDGES)].to_numpy().ravel(), columns.ravel(), len(EDGES) * np.arange(len(rows) + 1)
        entries = sparse.csr_array(parts, (len(rows), len(labels)))
        yield name, Elements(labels, np.ones(len(labels)), spread, entries)
    if len(rows) and section.offsets is not None:
        yield survey.settings.named("offset"), _offsets(survey, section.offsets, rows)


def with_offsets(survey: Survey, rows: pd.DataFrame, left_out: LeftOut) -> pd.DataFrame:
    """Leave out the held-out rows of steps in which nothing is fitted, if the offsets' prior says nothing either."""
    offsets = survey.settings.background.offsets if survey.settings.background else None
    if offsets is None or offsets.std is not None or not rows["is_held"].any():
        return rows
    starts = pd.Series(_starts(survey, rows, offsets.step), rows.index)
    return without(rows, ~starts.isin(starts[~rows["is_held"]]), "held out, and no offset is fitted then", left_out)


def _offsets(survey: Survey, section: Offsets, rows: pd.DataFrame) -> Elements:
    with within(survey.settings.section("background.offsets")):
        spread = covariances.of_background(section, survey.settings.named("offset"), survey.settings.obs_units)
    keys = pd.DataFrame({"time": _starts(survey, rows, section.step), "site": rows["site"].to_numpy()})
    keys = keys if section.by_site else keys[["time"]]
    solved = keys if section.std is not None else keys[~rows["is_held"].to_numpy()]
    labels = solved.groupby(list(keys)).size().index
    elements = labels.to_frame(index=False).reset_index(names="column")
    pairs = keys.reset_index(names="row").merge(elements, how="left", on=list(keys))
    # A flat prior says nothing of a site that is not fitted.
    borrowed = pairs.loc[pairs["column"].isna(), ["row", "time"]].merge(elements, on="time")
    pairs = pd.concat([pairs.dropna(subset="column"), borrowed])
    down, across = (pairs[name].to_numpy(np.int64) for name in ("row", "column"))
    values = rows["kernel_sum"].fillna(1.0).to_numpy()[down] / np.bincount(down)[down]
    entries = sparse.csr_array((values, (down, across)), (len(rows), len(labels)))
    return Elements(labels, np.zeros(len(labels)), spread, entries, [BORROWED] if len(borrowed) else [])


def _starts(survey: Survey, rows: pd.DataFrame, step: Any) -> pd.DatetimeIndex:
    steps = Steps.of(step, survey.settings.state.start)
    return pd.DatetimeIndex(steps.starts(steps.at(rows["time"].to_numpy()), survey.period))

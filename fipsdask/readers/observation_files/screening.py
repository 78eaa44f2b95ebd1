"""What the readers of observations share once they have their columns: fills, flags, intervals and the count."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.durations import STAMPS
from fipsdask.errors import InputError
from fipsdask.model.names import MOST_CHOICES
from fipsdask.readers.fills import are_near, without_fills
from fipsdask.readers.observation_files.conventions import metres
from fipsdask.readers.observation_files.records import Extras, Layout, Records, listed
from fipsdask.units import ratio

RANGES = {"height": (0, np.inf), "lat": (-90, 90), "lon": (-180, 360)}


@dataclass
class Tally:
    """The rows that remain, and the count of the others under the first reason that each met."""

    rows: pd.Index
    left_out: dict[str, int] = field(default_factory=dict)
    unmatched: str | None = None  # as in `Records`

    def keep(self, good: pd.Series, reason: str) -> None:
        kept = good.reindex(self.rows).to_numpy(dtype=bool)
        if not kept.all():
            self.left_out[reason] = self.left_out.get(reason, 0) + int((~kept).sum())
            self.rows = self.rows[kept]

    def select(self, name: str, cells: pd.Series, wanted: Any) -> None:
        before = self.rows
        self.keep(among(cells, wanted), f"other {name}")
        if len(before) and not len(self.rows):
            there = [f"{cell:g}" if isinstance(cell, float) else str(cell) for cell in cells.loc[before].unique()]
            shown = ", ".join(map(repr, there[:MOST_CHOICES])) + (", .." if len(there) > MOST_CHOICES else "")
            self.unmatched = f"has no row whose {name!r} is {' or '.join(map(repr, listed(wanted)))}, only {shown}"

    def screen(
        self, path: Path, flags: pd.Series | None, layout: Layout, is_good: Callable[[str], bool] | None
    ) -> None:
        """Leave out flagged rows, by the layout's `good_flags` or else by the format's own rule."""
        if flags is None:
            if listed(layout.good_flags):
                raise InputError(
                    f"{path} has no flags for 'good_flags'. Name their column, like columns.flag = \"qc\"."
                )
        elif listed(layout.good_flags):
            self.keep(among(flags, layout.good_flags), "flagged")
        elif is_good:
            self.keep(flags.isin([flag for flag in flags.unique() if is_good(str(flag))]), "flagged")
        elif (flags != "").any():
            raise InputError(
                f"{path} has the flags {sorted(flags.unique())[:10]} in column {flags.name!r}. "
                "List those of good rows in 'good_flags'."
            )


def among(cells: pd.Series, wanted: Any) -> pd.Series:
    """Return which cells equal one of `wanted`, as text or as numbers, so that 100 is 100.0."""
    texts = listed(wanted)
    distinct = pd.Series(cells.unique())
    return cells.isin(distinct[distinct.isin(texts) | are_near(pd.to_numeric(distinct, errors="coerce"), texts)])


def heights(inlets: pd.Series) -> pd.Series:
    """Return the heights in the names of inlets, and NaN where a name has none."""
    return inlets.map({inlet: metres(inlet) for inlet in inlets.unique()}).astype(np.float64)


def unfilled(numbers: pd.Series, layout: Layout) -> pd.Series:
    """Return NaN in place of fill values and infinities."""
    values = without_fills(numbers.to_numpy(np.float64), listed(layout.missing))
    found = pd.Series(values, numbers.index, name=numbers.name, copy=False)
    return found.mask(is_infinite) if (is_infinite := np.isinf(values)).any() else found


def deviations(path: Path, stds: Iterable[tuple[pd.Series, str | None]], units: str | None, layout: Layout) -> Any:
    """Return each row's first standard deviation that is given, in the values' units."""
    found = None
    for numbers, own in stds:
        scale = ratio(own, units) if own and units and own != units else 1.0
        if scale is None or (own == "%" and units != "%"):
            raise InputError(f"{path} has {numbers.name!r} in {own!r} and values in {units!r}. Give both in one unit.")
        std = unfilled(numbers, layout).where(numbers >= 0) * scale
        found = std if found is None else found.fillna(std)
    return np.nan if found is None else found


def records(path: Path, tally: Tally, fields: Mapping[str, Any], layout: Layout) -> Records:
    """Return the rows that remain, from columns or single values by role. `duration` is in seconds."""
    rows = tally.rows

    def within(role: str, least: float, most: float) -> Any:
        given = np.asarray(own.reindex(rows) if isinstance(own := fields.get(role), pd.Series) else own, np.float64)
        return np.where((given >= least) & (given <= most), given, np.nan)[()]

    stamp, seconds = fields.get("stamp") or layout.stamp or "start", within("duration", 0, 1e9)
    if layout.duration is not None:
        seconds = np.nan_to_num(seconds, nan=layout.duration.total_seconds())
    if stamp == "end" and len(rows) and np.isnan(seconds).any():
        raise InputError(f'{path} is stamped at the ends of intervals. Give their length, like duration = "1h".')
    duration = np.rint(np.nan_to_num(seconds) * 1e9).astype(np.int64).astype("m8[ns]")
    if layout.site and len(named := pd.Series(fields.get("site"), rows).dropna().unique()) > 1:
        raise InputError(
            f"{path} has the sites {list(named[:5])}, which 'site' would merge. "
            f'Choose one by its column, like keep = {{site = "{named[0]}"}}.'
        )
    columns = {
        "site": pd.Series(layout.site or fields.get("site", path.stem), rows, dtype=str),
        "time": fields["time"].reindex(rows).to_numpy("M8[ns]") - duration * STAMPS[stamp],
        "duration": duration,
        "value": fields["value"],
        "std": fields["std"],
    }
    places = {role: within(role, *limits) for role, limits in RANGES.items()}
    frame = pd.DataFrame(columns | places, rows, copy=False).reset_index(drop=True)
    units, species, scale = map(fields.get, ("units", "species", "scale"))
    extras = fields.get("extras") or Extras()
    found = {name: (unfilled(own.reindex(rows), layout).to_numpy(), unit) for name, (own, unit) in extras.found.items()}
    return Records(frame, units, species, tally.left_out, scale, tally.unmatched, extras=Extras(found, extras.names))

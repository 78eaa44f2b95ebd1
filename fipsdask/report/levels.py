"""Which of a block's levels hold times, sites and places."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Ints, members
from fipsdask.model import labels
from fipsdask.model.space import Space

SITES = ("site", "station")


def frame_of(index: pd.Index) -> pd.DataFrame:
    """Return a column for each level, with periods as their starts and times in UTC."""
    return pd.DataFrame({name: _plain(index.get_level_values(k)) for k, name in enumerate(index.names)})


def _plain(values: pd.Index) -> pd.Index:
    values = labels.instants(labels.plain(values))
    return values.tz_convert(None) if getattr(values, "tz", None) else values


def named(names: Collection[str], wanted: Collection[str]) -> str | None:
    return next((name for name in names if str(name).casefold() in wanted), None)


def time_of(levels: pd.DataFrame) -> str | None:
    return next((name for name in levels if levels[name].dtype.kind == "M"), None)


def site_of(levels: pd.DataFrame) -> str | None:
    """Return the level that is named for sites, or else the first of text whose labels each recur."""
    texts = (n for n in levels if levels[n].dtype.kind == "O" and levels[n].nunique() <= len(levels) / 3)
    return named(levels.columns, SITES) or next(texts, None)


def groups(space: Space) -> Iterator[tuple[str, str, Ints, pd.DataFrame]]:
    """Yield the block, name, rows and other labels of each site, or of each block that has no sites."""
    for block, own in space.slices.items():
        if not len(frame := frame_of(space[block])):
            continue
        if (site := site_of(frame)) is None or frame[site].is_unique:
            yield block, block, np.arange(own.start, own.stop), frame
            continue
        codes, sites = pd.factorize(frame[site])
        for name, rows in zip(sites, members(codes), strict=True):
            name = f"{block}, {name}" if len(space.blocks) > 1 else str(name)
            yield block, name, own.start + rows, frame.iloc[rows].drop(columns=site)


def joined(levels: pd.DataFrame) -> list[str]:
    """Return each row's labels as one text."""
    return [", ".join(row) for row in levels.astype(str).to_numpy()]

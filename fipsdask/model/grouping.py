"""Sort a block's labels into groups: what `by=` and `within=` mean."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask import limits
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, combine, representatives
from fipsdask.model import grids, labels
from fipsdask.model.space import BLOCK, Space
from fipsdask.model.vector import look_up

type Key = str | pd.Grouper | pd.IntervalIndex | pd.Series


@dataclass(frozen=True)
class Groups:
    codes: Ints  # each label's group, or -1 for none
    index: pd.Index  # each group's label


def as_keys(by: Any, space: Space | None = None) -> tuple[Key, ...]:
    """Return `by` as a tuple of keys. A bare array is in the order of `space`."""
    if isinstance(by, list | tuple) and by and all(isinstance(item, pd.Interval) for item in by):
        by = pd.IntervalIndex(by)
    keys = []
    for key in by if isinstance(by, list | tuple) else [] if by is None else [by]:
        if isinstance(key, xr.DataArray):
            key = grids.flatten(key)
        if isinstance(key, np.ndarray) and space is not None:
            if key.shape != (space.size,):
                raise InputError(f"The mask has shape {key.shape}, but the space has {space.size:,} labels.")
            key = pd.Series(key, space.index)
        if not isinstance(key, Key.__value__):
            raise TypeError(
                f"Cannot group by {type(key).__name__}. Give level names, a pd.Grouper, a pd.IntervalIndex, "
                "or a Series or DataArray that maps labels to groups."
            )
        if not (isinstance(key, str) and key == BLOCK):
            keys.append(key.copy() if isinstance(key, pd.Series) else key)
    return tuple(keys)


def applies(keys: tuple[Key, ...], block: str, index: pd.Index) -> bool:
    """Return whether a block has every level that the keys need."""
    return levels_of(keys, block, index) <= set(index.names)


def levels_of(keys: tuple[Key, ...], block: str, index: pd.Index) -> set[str | None]:
    """Return the levels that the keys need of a block, with None for one that has no name there."""
    needed: set[str | None] = set()
    for key in keys:
        if isinstance(key, pd.Series) and BLOCK in key.index.names:
            needed |= set(index.names) if block in key.index.unique(BLOCK) else {None}
        elif isinstance(key, pd.Series):
            needed |= set(Space({"by": key.index[:0]})["by"].names)
        else:
            needed.add(_level_of(key, index))
    return needed


def describe(keys: tuple[Key, ...]) -> str:
    """Return the keys for a message."""
    return ", ".join(
        f"a table on {list(key.index.names)}" if isinstance(key, pd.Series) else repr(key).split("\n")[0]
        for key in keys
    )


def group(keys: tuple[Key, ...], block: str, index: pd.Index) -> Groups:
    """Return the groups that occur, in sorted order. Without keys, the whole block is one."""
    if not applies(keys, block, index):
        raise InputError(f"Cannot group block {block!r} by {describe(keys)}: its levels are {list(index.names)}.")
    if not keys:
        return Groups(np.zeros(len(index), np.int64), pd.Index(["total"][: len(index)], name="aggregate"))
    each = [_group_by(key, block, index) for key in keys]
    inside = np.flatnonzero(np.all([groups.codes >= 0 for groups in each], axis=0))
    joint, count = combine([groups.codes[inside] for groups in each])
    codes, first = np.full(len(index), -1), inside[representatives(joint, count)]
    codes[inside] = joint
    names = [groups.index[groups.codes[first]] for groups in each]
    for k, values in enumerate(names):  # two tables without names, or one level at two frequencies
        if values.name in [other.name for other in names[:k]]:
            names[k] = values.rename(f"{values.name}_{k}")
    return Groups(codes, names[0] if len(names) == 1 else pd.MultiIndex.from_arrays(names))


def tied(index: pd.Index, named: set[str | None]) -> tuple[list[int], list[str]] | None:
    """Return the positions of two labels that agree in every named level, and the levels in which such differ."""
    if not (others := [name for name in index.names if name not in named]):
        return None
    codes = {name: labels.level(index, name)[0] for name in index.names}
    groups, count = combine([np.zeros(len(index), np.int64), *(codes[name] for name in codes if name in named)])
    if count == len(index):
        return None
    first = representatives(groups, count)[groups]
    second = int(np.argmax(first != np.arange(len(index))))
    return [int(first[second]), second], [name for name in others if (codes[name] != codes[name][first]).any()]


def _level_of(key: Key, index: pd.Index) -> str | None:
    """Return the level that a key names, or else the only one that it fits."""
    if isinstance(key, str):
        return key
    if isinstance(key, pd.Grouper):
        name, kinds = key.key if key.level is None else key.level, "M"
    else:
        name, kinds = key.name, key.left.dtype.kind if key.left.dtype.kind in "Mm" else "fiu"
    if name is not None:
        return str(name)
    fitting = [level for level in index.names if _kind(labels.level(index, level)[1]) in kinds]
    if len(fitting) > 1:
        raise InputError(f"{describe((key,))} could mean any of the levels {fitting}. Name one in it.")
    return fitting[0] if fitting else None


def _kind(values: pd.Index) -> str:
    return "M" if isinstance(values, pd.PeriodIndex) else str(values.dtype.kind)


def _group_by(key: Key, block: str, index: pd.Index) -> Groups:
    if isinstance(key, pd.Series):
        return _group_by_table(key, block, index)
    name = _level_of(key, index)
    assert name is not None
    codes, values = labels.sorted_level(index, name)
    if isinstance(key, pd.IntervalIndex):
        if key.is_overlapping:
            raise InputError(f"The intervals for {name!r} overlap, so a label could fall in two.")
        return Groups(_bin(values, key)[codes], key.rename(name))
    if isinstance(key, pd.Grouper) and key.freq is not None:
        if _kind(values) not in "Mm":
            raise InputError(f"A frequency needs times, but the level {name!r} holds {values.dtype}.")
        values = labels.instants(values)
        _check_bins(values, key.freq)
        sizes = pd.DataFrame({name: values}, values).groupby(copy(key)).size()
        return Groups(np.repeat(np.arange(len(sizes)), sizes)[codes], sizes.index.rename(name))
    return Groups(codes, values)


def _check_bins(times: pd.Index, frequency: pd.DateOffset) -> None:
    """pandas makes every bin from the first time to the last, however few of them hold a label."""
    if isinstance(frequency, pd.offsets.Tick) and len(times):
        count = (times[-1] - times[0]).total_seconds() * 1e9 / frequency.nanos
        what = f"The count of periods of {frequency.freqstr!r} from {times[0]} to {times[-1]}"
        limits.check(count, limits.BINS, what, "Give a longer frequency.")


def _bin(values: pd.Index, intervals: pd.IntervalIndex) -> Ints:
    """Return the interval that holds each value, or -1. pandas' own look-up needs both in one unit of time."""
    values, order = labels.instants(values), intervals.argsort()
    left, right = intervals.left[order], intervals.right[order]
    if values.dtype.kind in "Mm" and values.dtype.kind == left.dtype.kind:
        unit = max(values.unit, left.unit, key=["s", "ms", "us", "ns"].index)
        values, left, right = (times.as_unit(unit) for times in (values, left, right))
    try:
        begun = left.searchsorted(values, "right" if intervals.closed_left else "left")
        ended = right.searchsorted(values, "left" if intervals.closed_right else "right")
    except TypeError:
        raise InputError(
            f"The level {values.name!r} holds {values.dtype}, so it cannot fall in intervals of {left.dtype}."
        ) from None
    return np.append(order, -1)[np.where(begun > ended, ended, -1)]


def _group_by_table(table: pd.Series, block: str, index: pd.Index) -> Groups:
    """Group by a table's values, of which NaN is no group. A boolean table is one group, where it is true."""
    if BLOCK in table.index.names:
        table = table[table.index.get_level_values(BLOCK) == block]
        table = table.set_axis(Space.from_index(table.index, block)[0][block])
    rows = look_up(index, table.index, "the table of groups", block)
    if pd.api.types.infer_dtype(table) == "boolean":  # also a mask that reindexing has left with NaN
        inside = table.to_numpy(bool, na_value=False)[rows]
        return Groups(inside.astype(np.int64) - 1, pd.Index([table.name or "mask"], name="aggregate"))
    codes, names = pd.factorize(table, sort=True)
    return Groups(codes[rows], labels.plain(names).rename(table.name or "group"))

"""Build the groups that a run file describes, and an aggregate's operator W."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask import durations
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model import aggregate, grouping
from fipsdask.model.labels import level
from fipsdask.model.names import match, suggestion
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import BLOCK, Space
from fipsdask.model.vector import Vector, per_label
from fipsdask.study.settings.results import Aggregate, Grouping
from fipsdask.study.settings.values import Frequency
from fipsdask.study.tables.groups import Table
from fipsdask.study.tables.periods import PERIOD, TIME, Calendar

STATISTICS = {"sum": aggregate.sum, "mean": aggregate.mean}


def build(settings: Aggregate, space: Space, calendar: Calendar | None = None) -> Operator:
    """With a `calendar`, the aggregate covers the run's period. Otherwise it covers the whole state."""
    blocks = settings.blocks or list(space.blocks)
    keys, table = read_groups(settings, space, blocks, settings.weights)
    weights = None
    if table is not None:
        weights = None if settings.weights is None else table.weights(settings.weights)
        blocks = settings.blocks or [block for block in blocks if _covers(table, block, space)] or blocks
    if calendar is None:
        W = STATISTICS[settings.statistic](space, keys, weights, blocks)
    else:
        W = _over_period(settings, space, calendar, keys, weights, blocks)
    if lost := [block for block in settings.blocks or [] if block not in W.rows.blocks]:
        raise InputError(f"No label of block {lost[0]!r} falls in a group. Remove it from 'blocks', or change 'by'.")
    return Operator(settings.factor * W.matrix.whole().csr(), W.rows, W.cols)


def _over_period(
    settings: Aggregate, space: Space, calendar: Calendar, keys: list[Any], table: pd.Series | None, blocks: list[str]
) -> Operator:
    blocks = [block for block in blocks if grouping.applies(grouping.as_keys(keys), block, space[block])] or blocks
    pieces = calendar.pieces(space, blocks, settings.frequency, settings.statistic == "mean")
    weights = pieces.weights if table is None else pieces.weights * _looked_up(table, pieces.space)
    by = [PERIOD if isinstance(key, pd.Grouper) else key for key in keys]
    W = STATISTICS[settings.statistic](pieces.space, by, weights)
    entries = W.matrix.whole().csr().tocoo()
    matrix = sparse.csr_array((entries.data, (entries.row, pieces.elements[entries.col])), (W.rows.size, space.size))
    rows = {
        block: index.set_names([TIME if name == PERIOD else name for name in index.names])
        for block, index in W.rows.blocks.items()
    }
    return Operator(matrix, Space(rows), space)


def _looked_up(table: pd.Series, space: Space) -> Floats:
    """Return each label's weight. The table may have other labels too, such as those of earlier steps."""
    if BLOCK not in table.index.names:
        return per_label(table, space, "the table of weights")
    weights = Vector.from_series(table)
    return np.concatenate([per_label(weights[b], space.only(b), "the table of weights") for b in space.blocks])


def read_groups(
    settings: Grouping, space: Space, blocks: Sequence[str], weights: str | None = None
) -> tuple[list[Any], Table | None]:
    """Return the groups as `by=` takes them, and the table if there is one."""
    levels = {name: level(space[block], name)[1] for block in reversed(blocks) for name in space[block].names}
    levels[BLOCK] = pd.Index(list(space.blocks))
    table = None if settings.table is None else Table.read(settings.table, levels)
    keys = [_key(name, levels, table) for name in settings.by]
    if table is not None and weights is None and all(isinstance(key, str) for key in keys):
        raise InputError(f"{table.path} is not used. Name one of {list(table.columns)} in 'by' or 'weights'.")
    return keys if settings.frequency is None else _binned(keys, settings.frequency, levels), table


def _key(name: str, levels: Mapping[str, pd.Index], table: Table | None) -> str | pd.Series:
    if found := match(name, levels):
        return found
    columns = {} if table is None else table.columns
    if table is not None and match(name, columns):
        return table.groups(name)
    known = "no level" + ("" if table is None else f" and no column of {table.path}")
    raise InputError(f"'by' names {name!r}, which is {known}. {suggestion(name, [*levels, *columns])}")


def _covers(table: Table, block: str, space: Space) -> bool:
    if BLOCK in table.index.names:
        return block in table.index.unique(BLOCK)
    return set(table.index.names) <= set(space[block].names)


def _binned(keys: list[Any], frequency: Frequency, levels: Mapping[str, pd.Index]) -> list[Any]:
    """Return the keys with periods in place of the time level, which is added if they lack it."""
    offset = durations.offset(frequency) if isinstance(frequency, timedelta | durations.Months) else frequency
    times = [name for name, values in levels.items() if isinstance(values, pd.DatetimeIndex)]
    named = [key for key in keys if isinstance(key, str) and key in times]
    if len(named or times) != 1:
        raise InputError(f"A frequency needs one level of times, but there are {named or times or 'none'}. See 'by'.")
    periods = pd.Grouper(level=(named or times)[0], freq=offset)
    return [periods if key is named[0] else key for key in keys] if named else [*keys, periods]

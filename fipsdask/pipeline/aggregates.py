"""Build the groups that a run file describes, and an aggregate's operator W."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from pandas.tseries.frequencies import to_offset

from fipsdask.api import InputError, Operator, Space, aggregate
from fipsdask.config.schema import Aggregate, Grouping
from fipsdask.model.labels import level
from fipsdask.model.names import match, suggestion
from fipsdask.model.space import BLOCK
from fipsdask.pipeline.tables import Table


def build(settings: Aggregate, space: Space) -> Operator:
    blocks = settings.blocks or list(space.blocks)
    keys, table = read_groups(settings, space, blocks, settings.weights)
    weights = None
    if table is not None:
        weights = None if settings.weights is None else table.weights(settings.weights)
        blocks = settings.blocks or [block for block in blocks if _covers(table, block, space)] or blocks
    statistic = aggregate.sum if settings.statistic == "sum" else aggregate.mean
    W = statistic(space, keys, weights, blocks)
    if lost := [block for block in settings.blocks or [] if block not in W.rows.blocks]:
        raise InputError(f"No label of block {lost[0]!r} falls in a group. Remove it from 'blocks', or change 'by'.")
    return Operator(settings.factor * W.matrix.whole().csr(), W.rows, W.cols)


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


def _binned(keys: list[Any], frequency: str, levels: Mapping[str, pd.Index]) -> list[Any]:
    """Return the keys with periods in place of the time level, which is added if they lack it."""
    try:
        is_valid = to_offset(frequency).n > 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"The frequency must be one of pandas', such as '7D', 'MS', 'QS' or 'YS', not {frequency!r}.")
    times = [name for name, values in levels.items() if isinstance(values, pd.DatetimeIndex)]
    named = [key for key in keys if isinstance(key, str) and key in times]
    if len(named or times) != 1:
        raise InputError(f"A frequency needs one level of times, but there are {named or times or 'none'}. See 'by'.")
    periods = pd.Grouper(level=(named or times)[0], freq=frequency)
    return [periods if key is named[0] else key for key in keys] if named else [*keys, periods]

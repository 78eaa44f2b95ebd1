"""Build the operator W that a run file's aggregate describes."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from pandas.tseries.frequencies import to_offset

from fipsdask.api import InputError, Operator, Space, aggregate
from fipsdask.config.schema import Aggregate
from fipsdask.config.text import suggestion
from fipsdask.model.labels import level
from fipsdask.model.space import BLOCK
from fipsdask.pipeline.tables import Table, match


def build(name: str, settings: Aggregate, space: Space) -> Operator:
    try:
        return _build(settings, space)
    except InputError as error:
        raise InputError(f"In [aggregates.{name}]: {error}") from None


def _build(settings: Aggregate, space: Space) -> Operator:
    blocks = settings.blocks or list(space.blocks)
    levels = {name: level(space[block], name)[1] for block in reversed(blocks) for name in space[block].names}
    levels[BLOCK] = pd.Index(list(space.blocks))
    table = None if settings.table is None else Table.read(settings.table, levels)
    keys = [_key(name, levels, table) for name in settings.by]
    weights = None
    if table is not None:
        if settings.weights is not None:
            weights = table.weights(settings.weights)
        elif all(isinstance(key, str) for key in keys):
            raise InputError(f"{table.path} is not used. Name one of {list(table.columns)} in 'by' or 'weights'.")
        blocks = settings.blocks or [block for block in blocks if _covers(table, block, space)] or blocks
    if settings.frequency is not None:
        keys = _binned(keys, settings.frequency, levels)
    statistic = aggregate.sum if settings.statistic == "sum" else aggregate.mean
    W = statistic(space, keys, weights, blocks)
    if lost := [block for block in settings.blocks or [] if block not in W.rows.blocks]:
        raise InputError(f"No label of block {lost[0]!r} falls in a group. Remove it from 'blocks', or change 'by'.")
    return Operator(settings.factor * W.matrix.whole().csr(), W.rows, W.cols)


def _key(name: str, levels: Mapping[str, pd.Index], table: Table | None) -> str | pd.Series:
    if found := match(name, levels):
        return found
    columns = {} if table is None else table.columns
    if table is not None and match(name, columns):
        return table.groups(name)
    known = "no level of the state" + ("" if table is None else f" and no column of {table.path}")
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

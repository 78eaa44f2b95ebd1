"""Sparse operators W that total or average the state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model import grouping
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector, per_label, require, within_blocks

__all__ = ["mean", "sum"]


def sum(space: Space, by: Any = None, weights: Any = None, blocks: str | Sequence[str] | None = None) -> Operator:
    r"""Return the operator W that adds up the state, such as into totals by country or by month.

    Each block is summed by itself. For a group g and the weights w:

    .. math:: (Wx)_g = \sum_{i \in g} w_i x_i

    Parameters
    ----------
    space : Space
        The labels of the state.
    by : optional
        The groups, in one of the forms below. By default each block is one group. Empty groups, labels in no group and
        blocks that lack the level are left out.
    weights : float, array, Series, DataArray or Vector, optional
        A weight for each label, such as the area of its cell, in any form that `Vector` takes. By default it is 1.
    blocks : str or list of str, optional
        The blocks to take, by default all.

    Returns
    -------
    Operator
        A sparse W with a row for each group.

    Notes
    -----
    Here and wherever else groups are asked for, by ``by=`` or ``within=``, they come in these forms:

    - The name of a level gives a group for each of its values.
    - ``pd.Grouper(key="time", freq="MS")`` gives bins of time. Without a key, it bins the block's only level of times.
      A period counts at its start.
    - A ``pd.IntervalIndex``, or a list of intervals, bins the level that it is named after, or the only one that fits.
    - A Series or a DataArray gives each label's group, which is looked up by label. NaN is no group.
    - A boolean Series or DataArray gives one group, where it is true. ``by=`` also takes a bare array of booleans in
      the order of the space.
    - A list of these gives their combinations.

    Examples
    --------
    >>> state = fd.Space({"flux": pd.Index(["Kent", "Fife", "Essex"], name="county")})
    >>> nation = pd.Series(["England", "Scotland", "England"], state["flux"], name="nation")
    >>> W = fd.aggregate.sum(state, by=nation)
    >>> (W @ fd.Vector([1.0, 2.0, 4.0], state))["flux"].to_dict()
    {'England': 5.0, 'Scotland': 2.0}
    """
    return Operator(*_totals(space, by, weights, blocks), space)


def mean(space: Space, by: Any = None, weights: Any = None, blocks: str | Sequence[str] | None = None) -> Operator:
    r"""Return the operator W that averages the state within groups.

    For a group g and the weights w:

    .. math:: (Wx)_g = \frac{\sum_{i \in g} w_i x_i}{\sum_{i \in g} w_i}

    Parameters
    ----------
    space : Space
        The labels of the state.
    by, weights, blocks : optional
        The groups, the weights and the blocks, as `aggregate.sum` takes them.

    Returns
    -------
    Operator
        A sparse W with a row for each group.

    Examples
    --------
    >>> fd.aggregate.mean(fd.Space({"flux": ["north", "south"]}), weights=[3.0, 1.0]).dense()
    array([[0.75, 0.25]])
    """
    matrix, rows = _totals(space, by, weights, blocks)
    totals = matrix.sum(axis=1)
    require(totals != 0, totals, rows, "the sum of a mean's weights", "other than zero")
    return Operator(sparse.diags_array(1 / totals) @ matrix, rows, space)


def _totals(space: Space, by: Any, weights: Any, blocks: str | Sequence[str] | None) -> tuple[Any, Space]:
    if not isinstance(space, Space):
        raise TypeError(f"Aggregate over a Space, such as prior.space, not {type(space).__name__}.")
    keys = grouping.as_keys(by, space)
    names = list(space.blocks) if blocks is None else [blocks] if isinstance(blocks, str) else blocks
    found = {b: grouping.group(keys, b, space[b]) for b in names if grouping.applies(keys, b, space[b])}
    if not found:
        raise InputError(f"Cannot group by {grouping.describe(keys)}: no block has such levels in {space}.")
    found = {block: groups for block, groups in found.items() if len(groups.index)}
    if not found:
        raise InputError(f"No label of {space} falls in any group of {grouping.describe(keys)}.")
    parts = []
    for block, groups in found.items():
        values, inside = _weights_of(block, weights, space), groups.codes >= 0
        require(np.isfinite(values) | ~inside, values, space.only(block), "each weight", "finite")
        places = groups.codes[inside], np.flatnonzero(inside) + space.slices[block].start
        parts.append(sparse.csr_array((values[inside], places), (len(groups.index), space.size)))
    return sparse.vstack(parts, format="csr"), Space({block: groups.index for block, groups in found.items()})


def _weights_of(block: str, weights: Any, space: Space) -> Floats:
    weights = within_blocks(weights, space.only(block))
    if isinstance(weights, Vector) and block not in weights.space.blocks:
        raise InputError(f"The weights have no block {block!r}. Add it, or choose others with blocks=.")
    if isinstance(weights, np.ndarray | list | tuple):
        return per_label(weights, space, "the array of weights", "the space")[space.slices[block]]
    return per_label(1.0 if weights is None else weights, space.only(block), "the table of weights", "the space")

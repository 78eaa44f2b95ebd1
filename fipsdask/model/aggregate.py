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
    """Return the W whose rows are the weighted totals of groups, within each block.

    `by` is a level name, a pd.Grouper, a pd.IntervalIndex, a Series or DataArray that maps labels to groups,
    a boolean mask, or a list of these; None gives one total. Blocks that lack its levels are left out, as are
    those not in `blocks`. `weights` is a scalar, an array, a Vector, or a Series or DataArray on some levels.
    """
    return Operator(*_totals(space, by, weights, blocks), space)


def mean(space: Space, by: Any = None, weights: Any = None, blocks: str | Sequence[str] | None = None) -> Operator:
    """Return the W whose rows are the weighted means of groups. The arguments are those of `sum`."""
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

"""Apply a covariance in space to each step of some rows of H."""

from collections.abc import Callable
from functools import partial
from operator import matmul
from typing import Any

import numpy as np

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Buffers, Floats, Positions, as_run, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.gridded import GridKernel
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Kernel
from fipsdask.linalg.locality import similar_rows

DENSE_ABOVE = 0.12  # the share of non-zeros from which BLAS beats a sparse product
GATHER_COST = 12  # of picking a row of K for a packed group, in sparse entries


def spread(rows: Block, cells: CovarianceMatrix, buffer: Buffers) -> Floats:
    """Return K applied to each step of each row, as a step x (cell, row) array."""
    height, count = rows.height, cells.size
    steps = rows.width // count
    fibres = rows.values.reshape(height * steps, count)  # one for each step of each row
    out = buffer("spread", (steps, count, height))
    if not (isinstance(cells, Kernel) and cells.uses_strips):
        _spread_densely(Block.of(fibres), cells, out, buffer)
        return out.reshape(steps, -1)
    used: Positions = slice(None)
    if not cells.strips:  # then only the entries that the rows need are computed
        used = as_run(Block.of(fibres).compact().occupied())
        fibres = fibres[:, used]
    groups = [(members, group, multiplier(group)) for members, group in _packed_fibres(Block.of(fibres))]
    product = np.zeros((height * steps, cells.strip_columns[-1].stop - cells.strip_columns[-1].start + 1))
    for k, columns in enumerate(cells.strip_columns):
        strip, part = cells.strip(k, used), product[:, : columns.stop - columns.start]
        for members, group, times in groups:
            if isinstance(members, slice) and not group.is_sparse:
                blas.add_product(part[members], group.values, strip[group.columns], keep=0.0)
            else:
                part[members] = times(strip)
        out[:, columns] = part.reshape(height, steps, -1).transpose(1, 2, 0)
    return out.reshape(steps, -1)


def _spread_densely(fibres: Block, cells: CovarianceMatrix, out: Floats, buffer: Buffers) -> None:
    """Set out[step, :, row] to K times the fibre of that row and step. Empty fibres cost nothing."""
    steps, _, height = out.shape
    is_filled = np.diff(fibres.values.indptr) > 0 if fibres.is_sparse else fibres.values.any(axis=1)
    step, row = np.nonzero(is_filled.reshape(height, steps).T)
    filled = fibres.values[as_run(row * steps + step)].T
    if not isinstance(cells, GridKernel):
        product = cells.times(filled.toarray(order="C") if fibres.is_sparse else filled)
    elif steps == 1 and is_filled.all():
        cells.multiply(filled, out[0], buffer)
        return
    else:
        cells.multiply(filled, product := buffer("product", filled.shape), buffer)
    for own, columns in zip(out, spans(np.searchsorted(step, np.arange(steps + 1))), strict=True):
        if columns.stop - columns.start < height:
            own[:] = 0.0
        own[:, as_run(row[columns])] = product[:, columns]


def _packs_well(group: Block) -> bool:
    return group.entries > len(group.occupied()) * (DENSE_ABOVE * group.height + GATHER_COST)


def _packed_fibres(fibres: Block) -> list[tuple[Any, Block]]:
    """Return groups of the non-empty fibres, each dense over its own cells if that is faster."""
    if fibres.is_sparse:
        groups = [(as_run(members), fibres.take(members)) for members in similar_rows(fibres.values)]
        return [(members, group.packed() if _packs_well(group) else group) for members, group in groups]
    filled = as_run(np.flatnonzero(fibres.values.any(axis=1)))
    return [(filled, fibres.take(filled))]


def multiplier(rows: Block) -> Callable[[Floats], Floats]:
    """Return `rows.times` for a panel that outgrows the cache. By columns, a sparse product reads it only once."""
    return partial(matmul, rows.values.tocsc()) if rows.is_sparse and rows.entries > rows.width else rows.times

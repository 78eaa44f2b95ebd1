"""Forward models in a form that one task can apply at every step of a chain."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from fipsdask.linalg.arrays import Floats, Positions, ValueOrRef, as_indices, as_run, fetch
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.free import AsLinearOperator
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream
from fipsdask.solvers.statistics.passes import Pass

DENSE_ENTRIES = 2**16  # up to here a block multiplies fastest as a dense array

type Jacobian = Any
"""An array, a sparse array or a LinearOperator: use `jacobian @ panel` and `jacobian.T @ panel`."""


class Forward(Protocol):
    """From all the elements to the observations, both in the order of the aligned inputs. Fit for tasks."""

    def at(self, state: Floats) -> tuple[Floats, Jacobian]:
        """Return the modelled observations, without any offset, and their derivatives."""


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Jacobian

    def at(self, state: Floats) -> tuple[Floats, Jacobian]:
        return self.matrix @ state, self.matrix


def forward_of(data: Pass) -> Forward:
    """Return a problem's forward model. A matrix is read once, into files that tasks then map."""
    if data.plan.products is not None and not data.plan.products.is_formed:
        return Linear(AsLinearOperator(data.inputs.forward.matrix))
    shares = data.by_shares("hold rows", _hold, data.scratch)
    return Linear(HeldRows([block for share in shares for block in share], data.inputs.shape))


type Placed = tuple[Positions, Positions, Any]
"""Some rows, the columns that they touch, and their entries there."""


class HeldRows(LinearOperator):
    """H as blocks in scratch files."""

    def __init__(self, blocks: Sequence[ValueOrRef[Placed]], shape: tuple[int, int]) -> None:
        super().__init__(np.float64, shape)
        self.blocks = blocks

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldRows, (self.blocks, self.shape)  # without the mapped numbers

    @cached_property
    def _mapped(self) -> list[tuple[Positions, Positions, Any, Any]]:
        return [(rows, columns, values, values.T) for rows, columns, values in map(fetch, self.blocks)]

    def _matmat(self, panel: Floats) -> Floats:
        out, panel = np.empty((self.shape[0], *panel.shape[1:])), np.ascontiguousarray(panel)
        for rows, columns, values, _ in self._mapped:
            out[rows] = values @ panel[columns]
        return out

    def _rmatmat(self, panel: Floats) -> Floats:
        out = np.zeros((self.shape[1], *panel.shape[1:]))
        for rows, columns, _, transposed in self._mapped:
            out[columns] += transposed @ panel[rows]
        return out

    _matvec, _rmatvec = _matmat, _rmatmat

    def gram(self, scales: Floats) -> Floats:
        """Return Hᵀ diag(scales²) H."""
        out = np.zeros((self.shape[1], self.shape[1]))
        for rows, columns, values, _ in self._mapped:
            used = np.flatnonzero(scales[rows])
            scaled = values[as_run(used)] * scales[rows][used, None]
            own, product = as_indices(columns), scaled.T @ scaled
            out[np.ix_(own, own)] += product.toarray() if sparse.issparse(product) else product
        return out


def _hold(share: slice, row_pass: RowPass, scratch: Scratch) -> list[ValueOrRef[Placed]]:
    held = []
    for rows, read in stream(row_pass, share):
        block = Block.of(read.dense()) if read.height * read.width <= DENSE_ENTRIES else read
        values = block.values.astype(np.float64) if block.is_sparse else np.ascontiguousarray(block.values, np.float64)
        held.append(scratch.put((as_run(row_pass.order[rows]), block.columns, values)))
    return held

"""The prior covariance in the forms that the methods use, each made once for all the solvers that share it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef
from fipsdask.linalg.covariances.circulant import Spectrum
from fipsdask.linalg.covariances.composites import map_leaves
from fipsdask.linalg.covariances.gridded import GridKernel
from fipsdask.linalg.covariances.roots import DenseRoot, Root, dense_root, side_by_side
from fipsdask.linalg.covariances.structures import STRIP_WIDTH, CovarianceMatrix, Diagonal, Kernel
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.planning.plan import WIDEST_ROOT
from fipsdask.solvers.statistics.passes import Pass

DENSE_PRIOR = 200  # up to here the entries of B are cheaper than its structure


@dataclass(frozen=True, eq=False)
class Prior:
    covariance: Covariance
    scratch: Scratch

    @classmethod
    def of(cls, data: Pass) -> Prior:
        return cls(data.inputs.prior_cov, data.scratch)

    @cached_property
    def root(self) -> Root:
        """L with B = LLᵀ. A large grid makes it several times as wide as it is high."""
        return root_of(self.covariance.matrix, self.scratch)

    @cached_property
    def narrow_root(self) -> tuple[Root, Floats]:
        """L and D as `with_flat` gives them, where L is not much wider than high."""
        matrix, flat = self.covariance.matrix, self.covariance.flat
        if isinstance(matrix, Diagonal):
            std, proper = _diagonal_root(matrix.variances, flat)
            return sparse.diags_array(std, format="csr"), proper
        return with_flat(root_of(matrix, self.scratch, WIDEST_ROOT * matrix.size), flat)

    @cached_property
    def matrix(self) -> CovarianceMatrix:
        """B, with the columns or spectra of its kernels computed once for all tasks."""

        def computed(part: CovarianceMatrix) -> CovarianceMatrix:
            if isinstance(part, GridKernel):
                spectrum = self.scratch.call("compute kernel", _kernel_spectrum, part, self.scratch)
                return replace(part, spectrum=spectrum)
            if not isinstance(part, Kernel) or part.size <= STRIP_WIDTH or not part.kept_entries:
                return part
            strips = range(len(part.strip_columns))
            return part.with_strips(self.scratch.map("compute kernel", _kernel_strip, strips, part, self.scratch))

        return map_leaves(self.covariance.matrix, computed)


def _kernel_strip(k: int, kernel: Kernel, scratch: Scratch) -> ValueOrRef[Floats]:
    return scratch.put(kernel.strip(k))


def _kernel_spectrum(kernel: GridKernel, scratch: Scratch) -> ValueOrRef[Spectrum]:
    return scratch.put(kernel.new_spectrum())


def with_flat(root: Root, flat: Ints, flat_root: Root | None = None) -> tuple[Root, Floats]:
    """Return a prior's root with a column added for each flat element, and D: 1 for the old columns, 0 for those.

    The precision of the whitened state is then D + LᵀGL.
    """
    if not len(flat):
        return root, np.ones(root.shape[1])
    added = sparse.eye_array(len(flat), format="csr") if flat_root is None else flat_root
    whole = side_by_side([(slice(0, root.shape[0]), root), (flat, added)], root.shape[0])
    return whole, np.repeat([1.0, 0.0], [root.shape[1], len(flat)])


def _diagonal_root(variances: Floats, flat: Ints) -> tuple[Floats, Floats]:
    """Return the diagonals of L and D for independent elements, where a flat one keeps its own column."""
    std, proper = np.sqrt(variances), np.ones(len(variances))
    std[flat], proper[flat] = 1.0, 0.0
    return std, proper


def small_root(prior: CovarianceMatrix, flat: Ints) -> tuple[Root, Floats]:
    """Return L and D as `with_flat` does, by the means that are fastest at this size."""

    def dense(structure: CovarianceMatrix, rows: Ints) -> Floats:
        return dense_root(structure.entries(rows, rows))

    if isinstance(prior, Diagonal):
        std, proper = _diagonal_root(prior.variances, flat)
        return np.diag(std) if prior.size <= DENSE_PRIOR else sparse.diags_array(std), proper
    if prior.size > DENSE_PRIOR and prior.root_width <= WIDEST_ROOT * prior.size:
        return with_flat(prior.root(lambda part, rows: DenseRoot(dense(part, rows), len(rows))), flat)
    root, proper = dense(prior, np.arange(prior.size)), np.ones(prior.size)
    # A flat element's row and column of the root are zero, so its own column can take the 1.
    root[flat, flat], proper[flat] = 1.0, 0.0
    return root, proper

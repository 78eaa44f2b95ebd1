"""The few numbers about a problem that its plan depends on. Finding them reads no data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fipsdask.linalg.arrays import Ints
from fipsdask.linalg.blocks import SPARSE_BELOW
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.dependence import is_correlation_fixed
from fipsdask.linalg.covariances.gridded import GridKernel
from fipsdask.linalg.covariances.inverses import is_inverted_directly
from fipsdask.linalg.covariances.markov import LONG_CHAIN
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal, Kernel
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.inputs import Aligned
from fipsdask.model.operators.lazy import Lazy
from fipsdask.model.operators.matrices import MatrixSize
from fipsdask.model.row_pass import Checked
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.staging import band_limit, sources_to_stage
from fipsdask.solvers.gaussian.sequential.record import Record
from fipsdask.solvers.statistics.classes import classes_of


@dataclass(frozen=True)
class GridSize:
    cells: int
    spectrum_bytes: float
    root_bytes: float  # at the most padding

    @classmethod
    def of(cls, kernel: GridKernel) -> GridSize:
        return cls(kernel.size, 8.0 * kernel.kept_entries, 8.0 * kernel.root_entries)


@dataclass(frozen=True)
class Sizes:
    observations: int
    elements: int
    entries: float  # of H, as its source holds them
    forward_bytes: float
    reading_bytes: float  # the memory that streaming H takes
    whitening_bytes: float  # the memory that making its errors independent takes
    staged_bytes: float  # of H that must first be copied to scratch
    largest_group: int  # of correlated observations
    largest_factored: int  # of those groups, as a dense matrix
    root_width: int  # the columns of the prior's own root
    panel_height: int  # the rows of a panel on its way through the prior
    prior_flops: float  # of B times one column
    dense_sides: tuple[int, ...]  # of the dense matrices that the prior is made of, but for `grids`
    grids: tuple[GridSize, ...]  # its kernels that go through the Fourier transform
    kept_bytes: float  # of its kernels' columns and spectra, if they are computed ahead
    is_prior_diagonal: bool
    is_prior_correlation_fixed: bool  # whatever the Unknowns, which matters only if the state is sampled
    indefinite: tuple[str, ...]  # the covariances that are not positive semidefinite
    is_stored: bool  # in blocks that need no checking or rearranging
    flat: int  # elements with a flat prior
    constrained: int  # lognormal or bounded elements
    bounded_solve: Literal["none", "direct", "iterated"]  # how the correlation of the bounded ones is inverted
    student: int  # observations with Student-t errors
    unknowns: int  # numbers to integrate over
    classes: int | None  # of observations whose statistics serve for any Unknowns, or None if none do
    record: Record  # the state as steps in time
    runs_function: bool = False  # whether chains run a nonlinear model

    @property
    def longest(self) -> int:
        """The most rows of a panel that passes through both the prior and H."""
        return max(self.panel_height, self.observations)

    @property
    def is_dense(self) -> bool:
        return self.entries > SPARSE_BELOW * self.observations * self.elements

    @property
    def is_ready_to_iterate(self) -> bool:
        """Whether H needs no copy with its errors made independent, or with its sparse rows sorted."""
        return self.is_stored and self.is_dense and self.largest_group == 1

    @property
    def needs_rows(self) -> bool:
        """Whether the statistics of one pass over H leave out something of the likelihood."""
        return bool(self.student) or self.runs_function

    @property
    def is_sampled(self) -> bool:
        """Whether chains sample the state."""
        return bool(self.constrained) or self.needs_rows

    @property
    def is_indefinite(self) -> bool:
        return bool(self.indefinite)

    @classmethod
    def of(cls, inputs: Aligned, resources: Resources) -> Sizes:
        row_pass = inputs.row_pass
        weight, copied = row_pass.matrix.weight, sources_to_stage(row_pass, band_limit(resources))
        band = weight.band_bytes
        for source in copied:
            if isinstance(source, Lazy):  # then a chunk, not a band, is the most that loads at once
                band += np.prod(source.array.chunksize) * source.array.dtype.itemsize - source.weight.band_bytes
        sizes = cls.expected(
            inputs.prior_cov,
            inputs.obs_cov,
            replace(weight, band_bytes=band),
            height=int(np.diff(row_pass.edges).max(initial=0)),
            group=row_pass.largest_group,
            is_stored=isinstance(row_pass.matrix, Checked),
        )
        staged = sum(source.weight.nbytes for source in copied)
        return replace(sizes, staged_bytes=staged, indefinite=tuple(inputs.indefinite))

    @classmethod
    def expected(
        cls, prior_cov: Covariance, obs_cov: Covariance, weight: MatrixSize, height: int, group: int, is_stored: bool
    ) -> Sizes:
        """Return the sizes of a problem whose H need not exist yet.

        H is read in blocks of `height` rows, and up to `group` observations have correlated errors.
        """
        prior, noise, m, n = prior_cov.matrix, obs_cov.matrix, len(obs_cov.space), len(prior_cov.space)
        is_fixed = is_correlation_fixed(prior)
        classes: int | None = 1
        if ones := dict.fromkeys([*varying.keys_of(prior), *varying.keys_of(noise)], 1.0):
            found = classes_of(noise)
            # The values decide no shape, and only shapes are read below.
            prior, noise, classes = varying.at(prior, ones), varying.at(noise, ones), found and len(found[1].counts)
        block, band = height * weight.nbytes / max(m, 1), weight.band_bytes
        factored = group if group <= LONG_CHAIN else max(noise.dense_sizes(), default=LONG_CHAIN)
        leaves = list(_correlated_leaves(prior))
        return cls(
            observations=m,
            elements=n,
            entries=weight.entries,
            forward_bytes=weight.nbytes,
            reading_bytes=(2 * band if is_stored else 2.5 * band + 4 * block) + 100 * height + 64 * n,
            whitening_bytes=0 if group == 1 else _whitening_bytes(group, factored, n, weight.entries / m, block),
            staged_bytes=0,
            largest_group=group,
            largest_factored=factored,
            root_width=prior.root_width,
            panel_height=max(prior.panel_height, prior.root_width),
            prior_flops=prior.flops,
            dense_sides=tuple(
                side for part in leaves if not isinstance(part, GridKernel) for side in part.dense_sizes()
            ),
            grids=tuple(GridSize.of(part) for part in leaves if isinstance(part, GridKernel)),
            kept_bytes=8.0 * sum(part.kept_entries for part in leaves if isinstance(part, Kernel)),
            is_prior_diagonal=isinstance(prior, Diagonal),
            is_prior_correlation_fixed=is_fixed,
            indefinite=(),
            is_stored=is_stored,
            flat=len(prior_cov.flat),
            constrained=len(prior_cov.lognormal) + len(prior_cov.bounded),
            bounded_solve=_solve_on(prior, prior_cov.bounded),
            student=0 if obs_cov.df is None else int(np.isfinite(obs_cov.df).sum()),
            unknowns=len(ones),
            classes=classes,
            record=Record.of(prior, prior_cov.flat, prior_cov.space),
        )


def _correlated_leaves(structure: CovarianceMatrix) -> Iterator[CovarianceMatrix]:
    for child in structure.children:
        yield from _correlated_leaves(child)
    if not structure.children and not isinstance(structure, Diagonal):
        yield structure


def _solve_on(structure: CovarianceMatrix, rows: Ints) -> Literal["none", "direct", "iterated"]:
    rows = rows[structure.diagonal()[rows] > 0] if len(rows) else rows
    if not len(rows) or isinstance(own := composites.submatrix(structure, rows), Diagonal):
        return "none"
    return "direct" if is_inverted_directly(own) else "iterated"


def _whitening_bytes(group: int, factored: int, elements: int, row_entries: float, block_bytes: float) -> float:
    """A group's factor, its rows made dense over the columns they touch, and working copies of a block."""
    return 8 * factored**2 + 20 * group * min(elements, group * row_entries) + 4 * block_bytes + 64e6

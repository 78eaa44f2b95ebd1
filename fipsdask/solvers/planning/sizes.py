"""The few numbers about a problem that its plan depends on. Finding them reads no data."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.blocks import SPARSE_BELOW
from fipsdask.linalg.markov import LONG_CHAIN
from fipsdask.linalg.structures import CovarianceMatrix, Diagonal
from fipsdask.model.inputs import Inputs
from fipsdask.model.lazy import Lazy
from fipsdask.model.row_pass import Checked
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.staging import band_limit, sources_to_stage
from fipsdask.solvers.unknowns.classes import classes_of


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
    dense_sides: tuple[int, ...]  # of the dense matrices that the prior is made of
    is_prior_diagonal: bool
    is_indefinite: bool
    is_stored: bool  # in blocks that need no checking or rearranging
    flat: int  # elements with a flat prior
    lognormal: int  # elements
    unknowns: int  # numbers to integrate over
    classes: int | None  # of observations whose statistics serve for any Unknowns, or None if none do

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

    @classmethod
    def of(cls, inputs: Inputs, resources: Resources) -> Sizes:
        count = len(inputs.parameters)
        classes: int | None = 1
        if count:
            found = classes_of(inputs.obs_cov.matrix)
            # The values decide no shape, and only shapes are read below.
            inputs, classes = inputs.at(np.ones(count)), found and len(found[1].counts)
        (m, n), row_pass, prior = inputs.shape, inputs.row_pass, inputs.prior_cov.matrix
        weight = row_pass.matrix.weight
        height = int(np.diff(row_pass.edges).max(initial=0))
        block = height * weight.nbytes / max(m, 1)
        copied = sources_to_stage(row_pass, band_limit(resources))
        band = weight.band_bytes
        for source in copied:
            if isinstance(source, Lazy):  # then a chunk, not a band, is the most that loads at once
                band += np.prod(source.array.chunksize) * source.array.dtype.itemsize - source.weight.band_bytes
        is_ready = isinstance(row_pass.matrix, Checked)
        group = row_pass.largest_group
        factored = group if group <= LONG_CHAIN else max(row_pass.noise.dense_sizes(), default=LONG_CHAIN)
        return cls(
            observations=m,
            elements=n,
            entries=weight.entries,
            forward_bytes=weight.nbytes,
            reading_bytes=(2 * band if is_ready else 2.5 * band + 4 * block) + 100 * height + 64 * n,
            whitening_bytes=0 if group == 1 else _whitening_bytes(group, factored, n, weight.entries / m, block),
            staged_bytes=sum(source.weight.nbytes for source in copied),
            largest_group=group,
            largest_factored=factored,
            root_width=prior.root_width,
            panel_height=max(prior.panel_height, prior.root_width),
            prior_flops=prior.flops,
            dense_sides=tuple(_dense_sides(prior)),
            is_prior_diagonal=isinstance(prior, Diagonal),
            is_indefinite=bool(inputs.indefinite),
            is_stored=is_ready,
            flat=len(inputs.prior_cov.flat),
            lognormal=len(inputs.prior_cov.lognormal),
            unknowns=count,
            classes=classes,
        )


def _dense_sides(structure: CovarianceMatrix) -> Iterator[int]:
    for child in structure.children:
        yield from _dense_sides(child)
    if not structure.children and not isinstance(structure, Diagonal):
        yield from structure.dense_sizes()


def _whitening_bytes(group: int, factored: int, elements: int, row_entries: float, block_bytes: float) -> float:
    """A group's factor, its rows made dense over the columns they touch, and working copies of a block."""
    return 8 * factored**2 + 20 * group * min(elements, group * row_entries) + 4 * block_bytes + 64e6

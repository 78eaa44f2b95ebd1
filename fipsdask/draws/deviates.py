"""Deviates from N(0, B), where B may depend on Unknowns that differ from draw to draw.

An Unknown std only rescales deviates, so roots are taken once. Only an Unknown scale costs a root per draw.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from distributed.system import MEMORY_LIMIT

from fipsdask.draws.chunks import Sample
from fipsdask.errors import InputError, PlanError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Sum
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.gridded import GridKernel
from fipsdask.linalg.covariances.roots import DenseRoot, Root, dense_root
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.covariances.varying import VaryingStd
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.unknown import Parameters
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.gaussian.prior import small_root

DENSE_COPIES = 4  # of a matrix, while its root is taken


@dataclass(frozen=True, eq=False)
class Stds:
    """The factors on a covariance's stds: a fixed one for each row, times some of the draw's Unknowns."""

    fixed: Floats
    columns: Sequence[Ints]  # for each Unknown, every row's column of `RandomStreams.unknowns`

    def __call__(self, noise: RandomStreams) -> Floats:
        factors = self.fixed[:, None]
        for columns in self.columns:
            factors = factors * noise.unknowns.T[columns]
        return factors


def peel(structure: CovarianceMatrix, parameters: Parameters) -> tuple[Stds, CovarianceMatrix]:
    """Return D and C such that the structure is D C D."""
    fixed, columns, place = np.ones(structure.size), [], {key: k for k, key in enumerate(parameters)}
    while isinstance(structure, Scaled | VaryingStd):
        if isinstance(structure, Scaled):
            fixed = fixed * structure.std
        else:
            columns.append(np.array([place[key] for key in structure.keys])[structure.which])
        structure = structure.parts[0]
    return Stds(fixed, columns), structure


def for_each_draw(
    structure: CovarianceMatrix, parameters: Parameters, noise: RandomStreams
) -> Iterator[tuple[slice, CovarianceMatrix]]:
    """Yield runs of the draws, each with the matrix at its Unknowns: a single run, if the matrix has none."""
    if not varying.keys_of(structure):
        yield slice(None), structure
        return
    for k, numbers in enumerate(noise.unknowns):
        yield slice(k, k + 1), varying.at(structure, parameters.values(numbers))


def require_semidefinite(structure: CovarianceMatrix, name: str) -> None:
    if any(isinstance(part, Explicit) and not part.is_semidefinite for part in composites.walk(structure)):
        raise InputError(f"{name} is indefinite, so nothing can be drawn from it. Give a positive semidefinite one.")


def deviates(structure: CovarianceMatrix, parameters: Parameters, purpose: str, scratch: Scratch | None) -> Sample:
    """Return a sampler of N(0, structure), for streams that hold `parameters`. Without `scratch` it runs no graph."""
    if not varying.keys_of(structure):
        return partial(_from_root, _root_here(structure) if scratch is None else root_of(structure, scratch), purpose)
    if isinstance(structure, Scaled | VaryingStd):
        stds, core = peel(structure, parameters)
        return partial(_rescaled, stds, deviates(core, parameters, purpose, scratch))
    if isinstance(structure, Sum | BlockDiagonal):
        parts = [deviates(part, parameters, f"{purpose}, part {k}", scratch) for k, part in enumerate(structure.parts)]
        return partial(_added if isinstance(structure, Sum) else _stacked, parts)
    return partial(_from_own_roots, structure, parameters, purpose)


def _root_here(structure: CovarianceMatrix) -> Root:
    if any(isinstance(part, GridKernel) for part in composites.walk(structure)):
        return structure.root(_part_root_here)
    return small_root(structure, np.zeros(0, int))[0]


def _part_root_here(part: CovarianceMatrix, rows: Ints) -> Root:
    if isinstance(part, GridKernel) and (root := part.wide_root()) is not None:
        return root
    if (needed := DENSE_COPIES * 8.0 * len(rows) ** 2) > MEMORY_LIMIT:
        raise PlanError(
            f"A draw needs the dense root of {len(rows):,} correlated elements, which takes {in_bytes(needed)} of "
            "memory. Bound the prior of the unknown length to shorter ones, or coarsen the grid."
        )
    return DenseRoot(dense_root(part.entries(rows, rows)), len(rows))


def _from_root(root: Root, purpose: str, noise: RandomStreams) -> Floats:
    return np.asarray(root @ noise.normal(purpose, root.shape[1]))


def _rescaled(stds: Stds, sample: Sample, noise: RandomStreams) -> Floats:
    return stds(noise) * sample(noise)


def _added(parts: Sequence[Sample], noise: RandomStreams) -> Floats:
    first, *rest = (part(noise) for part in parts)
    return sum(rest, first)


def _stacked(parts: Sequence[Sample], noise: RandomStreams) -> Floats:
    return np.concatenate([part(noise) for part in parts])


def _from_own_roots(structure: CovarianceMatrix, parameters: Parameters, purpose: str, noise: RandomStreams) -> Floats:
    out, normals = np.empty((structure.size, noise.count)), cache(partial(noise.normal, purpose))
    for draws, own in for_each_draw(structure, parameters, noise):
        root = _root_here(own)
        out[:, draws] = root @ normals(root.shape[1])[:, draws]
    return out

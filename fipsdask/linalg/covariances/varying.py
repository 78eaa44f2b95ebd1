"""Covariance matrices that depend on a few numbers. `at` fixes those, and `dependence` says what they do.

Until then each stands at 1. That is only a reference for exact factors: in the problem's units it may be absurd.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Ints
from fipsdask.linalg.covariances import composites
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, Sum
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Kernel

Values = Mapping[Any, float]


@dataclass(frozen=True, eq=False)
class VaryingStd(Sum):
    """Its one part, with the std of row i multiplied by the number `keys[which[i]]`."""

    keys: Sequence[Any]
    which: Ints

    def groups(self) -> Ints:
        return self.parts[0].groups()

    def on_rows(self, rows: Ints) -> CovarianceMatrix:
        return VaryingStd([composites.submatrix(self.parts[0], rows)], self.keys, self.which[rows])


@dataclass(frozen=True, eq=False)
class VaryingScale(Kernel):
    """The kernel `unit`, with its scale multiplied by the number `key`."""

    _: KW_ONLY
    unit: Kernel
    key: Any


def keys_of(structure: CovarianceMatrix) -> list[Any]:
    """Return the numbers that a structure depends on, with repeats."""
    found: list[Any] = []
    for part in composites.walk(structure):
        found += part.keys if isinstance(part, VaryingStd) else [part.key] if isinstance(part, VaryingScale) else []
    return found


def scales_of(structure: CovarianceMatrix) -> list[Any]:
    """Return those of the numbers that are correlation scales, each once."""
    return list(dict.fromkeys(part.key for part in composites.walk(structure) if isinstance(part, VaryingScale)))


def at(structure: CovarianceMatrix, values: Values) -> CovarianceMatrix:
    """Return the matrix for some values of its numbers."""
    if isinstance(structure, VaryingScale):
        return structure.unit.stretched(values[structure.key])
    if not isinstance(structure, Scaled | Sum | BlockDiagonal | Separable):
        return structure
    parts = [at(part, values) for part in structure.parts]
    if isinstance(structure, VaryingStd):
        return composites.scaled(parts[0], np.array([values[key] for key in structure.keys])[structure.which])
    if all(new is old for new, old in zip(parts, structure.parts, strict=True)):
        return structure
    match structure:
        case Scaled():
            return composites.scaled(parts[0], structure.std)
        case Sum():
            return composites.summed(parts)
        case BlockDiagonal():
            return composites.block_diagonal(parts)
    if len(parts) == 1 and isinstance(structure.parts[0], Sum | Scaled | BlockDiagonal):  # some rows of it
        return composites.submatrix(parts[0], structure.codes[0])
    return replace(structure, parts=parts)

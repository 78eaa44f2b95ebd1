"""How a covariance depends on its numbers, read from the way that it was built.

Nothing here tries values. Beside a known std of 1e-9, or a distance of 1,000, any trial value hides a term in rounding.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, combine, representatives
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, Sum
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.covariances.varying import Values, VaryingStd, keys_of, scales_of

SAME_SHARE = 1e-12  # two shares of a variance that differ by less, relative to their size, differ by rounding

Product = tuple[Any, ...]
"""The numbers that multiply a std."""


@dataclass(frozen=True, eq=False)
class Variances:
    """Each row's variance as a sum of terms, each a known variance times the square of a product of numbers."""

    known: Floats  # term x row
    which: Ints  # term x row: the product, or -1 where the row has no such term
    products: list[Product]

    @classmethod
    def of(cls, structure: CovarianceMatrix) -> Variances:
        """Return the terms in a fixed order, with those of one product merged."""
        terms, places = _terms(structure), dict[frozenset[tuple[Any, int]], int]()
        known, which = np.array([term.known for term in terms]), np.zeros((len(terms), structure.size), np.int64)
        for row, term in zip(which, terms, strict=True):
            own = [places.setdefault(frozenset(Counter(each).items()), len(places)) for each in term.products]
            row[:] = np.array(own, np.int64)[term.which]
        for first, second in combinations(range(len(terms)), 2):
            moved = known[second] * (which[first] == which[second])
            known[first] += moved
            known[second] -= moved
        which[known == 0] = -1
        order = np.argsort(-which, axis=0, kind="stable")
        products = [tuple(Counter(dict(powers)).elements()) for powers in places]
        return cls(np.take_along_axis(known, order, 0), np.take_along_axis(which, order, 0), products)

    @property
    def is_mixed(self) -> np.ndarray:
        """Whether each row has more than one term, so that its variance is no plain power of the numbers."""
        return np.asarray((self.which[1:] >= 0).any(axis=0))

    def classes(self) -> Ints:
        """Number the sets of rows whose variances change alike, in order of appearance. A row without any has -1."""
        used = np.flatnonzero(self.which[0] >= 0)
        columns = list(self.which[:, used] + 1)
        if self.is_mixed.any():
            columns += [_ranks(share) for share in self.known[:, used] / self.known[:, used].sum(axis=0)]
        codes, count = combine(columns)
        classes = np.full(self.which.shape[1], -1)
        classes[used] = np.argsort(np.argsort(representatives(codes, count)))[codes]
        return classes

    def due_to(self, key: Any, values: Values) -> Floats:
        """Return the part of each variance that a number multiplies."""
        factors = [prod(values[each] ** 2 for each in product) * (key in product) for product in self.products]
        return np.asarray((self.known * np.array([*factors, 0.0])[self.which]).sum(axis=0))


def is_correlation_fixed(structure: CovarianceMatrix) -> bool:
    """Return whether the numbers change only the stds."""
    if not keys_of(structure):
        return True
    if scales_of(structure):
        return False
    groups = structure.groups()
    return not (Variances.of(structure).is_mixed & (np.bincount(groups)[groups] > 1)).any()


def is_varying(structure: CovarianceMatrix) -> np.ndarray:
    """Return whether the numbers change each row's variance."""
    variances = Variances.of(structure)
    has_numbers = np.array([*map(bool, variances.products), False])
    return np.asarray(has_numbers[variances.which].any(axis=0))


def _ranks(shares: Floats) -> Ints:
    distinct, places = np.unique(shares, return_inverse=True)
    return np.cumsum(np.diff(distinct, prepend=0.0) > SAME_SHARE * distinct)[places]


@dataclass(frozen=True, eq=False)
class _Term:
    known: Floats
    which: Ints
    products: list[Product]

    def __mul__(self, other: _Term) -> _Term:
        which, count = combine([self.which, other.which])
        first = representatives(which, count)
        pairs = zip(self.which[first], other.which[first], strict=True)
        return _Term(self.known * other.known, which, [self.products[a] + other.products[b] for a, b in pairs])

    def on_rows(self, rows: Ints) -> _Term:
        return _Term(self.known[rows], self.which[rows], self.products)

    def padded(self, before: int, after: int) -> _Term:
        return _Term(np.pad(self.known, (before, after)), np.pad(self.which, (before, after)), self.products)


def _terms(structure: CovarianceMatrix) -> list[_Term]:
    size = structure.size
    if keys_of(structure) and size:
        match structure:
            case VaryingStd():
                factor = _Term(np.ones(size), structure.which, [(key,) for key in structure.keys])
                return [term * factor for term in _terms(structure.parts[0])]
            case Scaled():
                return [replace(term, known=term.known * structure.std**2) for term in _terms(structure.parts[0])]
            case Sum():
                return [term for part in structure.parts for term in _terms(part)]
            case BlockDiagonal():
                placed = structure.placed
                return [term.padded(own.start, size - own.stop) for own, part in placed for term in _terms(part)]
            case Separable():
                pairs = zip(structure.parts, structure.codes, strict=True)
                factors = [[term.on_rows(codes) for term in _terms(part)] for part, codes in pairs]
                return reduce(lambda left, right: [a * b for a in left for b in right], factors)
    return [_Term(structure.diagonal(), np.zeros(size, np.int64), [()])]
